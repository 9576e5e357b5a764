"""A bundle's manifest as the config.pbtxt of a model for Triton's Python backend."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from trtsub.bundle.manifest import Manifest
from trtsub.errors import OptionError, printable
from trtsub.requests.feeds import Port
from trtsub.runtime.engines import needs_gpu
from trtsub.serving.batching import port_without_a_batch_axis

BUNDLE_FOLDER = "model.trtsub"
LOAD_OPTIONS = "load_options"

# Those that pass between the Python backend and NumPy by DLPack.
_TYPES = {
    "bool": "BOOL",
    **{f"float{bits}": f"FP{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"INT{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"UINT{bits}" for bits in (8, 16, 32, 64)},
}


def config_text(
    manifest: Manifest, batch: bool, instances: int, load_options: Mapping[str, Any]
) -> str:
    """The text of config.pbtxt. It names no model, so that the folder may be renamed."""
    outputs = {port.name: port for port in manifest.outputs}.values()
    kind = "GPU" if needs_gpu(manifest) else "CPU"
    # Triton would want a batch axis on a default too.
    defaults = [] if batch else [port for port in manifest.defaults if port.dtype in _TYPES]
    lines = [
        'backend: "python"',
        f"max_batch_size: {_most_rows(manifest) if batch else 0}",
        *(f"input {{ {_fields(manifest, port, batch)} }}" for port in manifest.inputs),
        *(f"input {{ {_fields(manifest, port, batch)} optional: true }}" for port in defaults),
        *(f"output {{ {_fields(manifest, port, batch)} }}" for port in outputs),
        *(["dynamic_batching { }"] if batch else []),
        f"instance_group {{ kind: KIND_{kind} count: {instances} }}",
        f'parameters {{ key: "{LOAD_OPTIONS}" '
        f"value {{ string_value: {_quoted(json.dumps(load_options))} }} }}",
    ]
    return "".join(f"{line}\n" for line in lines)


def known_shape(manifest: Manifest, port: Port) -> Sequence[int | str | None] | None:
    """Where the model declares no rank, the compiled range may have one."""
    if port.shape is None and (points := _range(manifest, port)):
        return [None] * len(points[0])
    return port.shape


def _fields(manifest: Manifest, port: Port, batch: bool) -> str:
    about = f"Triton cannot serve '{printable(port.name)}'"
    if port.dtype not in _TYPES:
        raise OptionError(
            f"{about}, which is a {port.type}. The types that it can serve are tensors of: "
            f"{', '.join(_TYPES)}."
        )
    if "\0" in port.name:
        raise OptionError(f"{about}, whose name has a NUL. Rename it in the model.")
    if (shape := known_shape(manifest, port)) is None:
        raise OptionError(f"{about}, whose rank is unknown. Declare its shape in the model.")
    # Triton has no dimension of 0, and needs at least one besides the batch axis.
    dims = [size if isinstance(size, int) and size > 0 else -1 for size in shape[batch:]] or [1]
    return f"name: {_quoted(port.name)} data_type: TYPE_{_TYPES[port.dtype]} dims: {dims}"


def _most_rows(manifest: Manifest) -> int:
    def refusal(why: str) -> OptionError:
        return OptionError(f"This bundle cannot batch: {printable(why)}, or leave out --batch.")

    if port := port_without_a_batch_axis(manifest):
        raise refusal(f"'{port.name}' has no dynamic first axis. Give it one in the model")
    spans = {
        port.name: (points[0][0], points[2][0])
        for port in (*manifest.inputs, *manifest.outputs)
        if (points := _range(manifest, port))
    }
    if not manifest.inputs or any(port.name not in spans for port in manifest.inputs):
        raise refusal("its first axis has no range. Compile with one for every input")
    first = manifest.inputs[0].name
    for name, span in spans.items():
        if span != spans[first]:
            told = (f"{spans[each][0]} to {spans[each][1]} in '{each}'" for each in (first, name))
            raise refusal(f"the first axis is {', and '.join(told)}. Make them one axis")
    # Whichever profile holds some requests must hold them when they are joined, too.
    in_profiles = [
        points[2][0]
        for segment in manifest.program.walk()
        for profile in (segment.engine.profiles.values() if segment.engine else ())
        for name, points in profile.shapes.items()
        if name in spans
    ]
    most = int(min([spans[first][1], *in_profiles]))
    if most < 2:
        raise refusal(f"it was compiled for at most {most} row of '{first}'. Compile for more")
    return most


def _range(manifest: Manifest, port: Port) -> Sequence[Sequence[float]] | None:
    """The tensor's min, opt and max shapes: those that the user gave, or else the derived ones."""
    given = (r.points for r in manifest.ranges if (r.name, r.kind) == (port.name, "shape"))
    tensor = manifest.tensors.get(port.name)
    return next(given, tensor.shape if tensor else None)


def _quoted(text: str) -> str:
    """A string of protobuf's text format, in ASCII."""
    escaped = (
        chr(byte) if 32 <= byte < 127 else f"\\{byte:03o}"
        for byte in text.replace("\\", "\\\\").replace('"', '\\"').encode()
    )
    return f'"{"".join(escaped)}"'
