"""Writes an engine's graph as the ONNX model, and the ranges, that its backend is given."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx
from onnx import helper

from trtsub.backends.protocol import Job, OptimizationProfile
from trtsub.bundle.manifest import EngineEntry, ProfileEntry
from trtsub.compiler.prepared import Prepared
from trtsub.decoder.host_split import HostSplit
from trtsub.ir.cutting import cut
from trtsub.ir.index import Graph, walk
from trtsub.ir.tensors import Tensor
from trtsub.passes.runtime_guards.guards import Guards
from trtsub.shapes.ranges.derive import Ranges
from trtsub.shapes.ranges.engine_inputs import engine_shapes, equal_inputs


@dataclass(frozen=True)
class EngineSource:
    model: onnx.ModelProto
    # The ranges of its inputs, and what the runtime must check before it lets a request in.
    entry: EngineEntry
    # For each output, the types and ranks that ONNX gives it. The parser must agree with them.
    output_types: Mapping[str, Collection[tuple[str, int]]] = field(default_factory=dict)
    # For an engine with a cache: the models that its entry calls `host` and `whole`.
    host: onnx.ModelProto | None = None
    whole: onnx.ModelProto | None = None

    def job(self, weights: Path, plan: Path | None) -> Job:
        """Without a path for the `plan`, the backend only parses the model."""
        entry, model = self.entry, self.model.SerializeToString()
        profiles = [OptimizationProfile(e.shapes, e.values) for e in entry.profiles.values()]
        states = entry.cache.caches if entry.cache and not entry.cache.room else {}
        ranges = entry.shapes, entry.values
        return Job(model, weights, *ranges, plan, profiles, entry.allows_tf32, states)


def engine_source(
    part: Graph, guards: Guards, prepared: Prepared, with_types: bool
) -> EngineSource:
    """Raises NoRange if an input of the engine has none."""
    ranges = prepared.ranges
    shapes = engine_shapes(part, ranges)
    # Only the parser knows which inputs are shape tensors, so it gets every range of values.
    values = {name: points for name in shapes if (points := ranges.values(name))}
    # A merged decoder's first step is its own engine, which needs no profile for later tokens.
    is_merged = prepared.decoder and prepared.decoder.choice
    profiles = {} if is_merged else _profiles(part, ranges, values)
    entry = EngineEntry(shapes=shapes, values=values, profiles=profiles)
    source = _source(part, guards, entry, equal_inputs(part, ranges, prepared.inputs))
    outputs = part.outputs if with_types else ()
    return replace(source, output_types={name: _types_of(name, prepared) for name in outputs})


def decoder_source(part: Graph, guards: Guards, split: HostSplit) -> EngineSource:
    """For an engine that keeps its cache in place. `part` is `split.engine`, with its guards."""
    source = _source(part, guards, split.ranges(), split.equal_dimensions())
    for function in split.functions:
        (own := source.model.functions.add()).CopyFrom(function)
        own.opset_import[0].version = source.model.opset_import[0].version
    host, whole = (cut(each, overridable=False) for each in (split.host, split.whole))
    return replace(source, host=host, whole=whole)


def _source(
    part: Graph, guards: Guards, ranges: EngineEntry, equal: Mapping[str, list[tuple[str, int]]]
) -> EngineSource:
    declared = {
        name: Tensor(
            part.tensor(name).dtype,
            tuple(low if low == high else None for low, _, high in zip(*points, strict=True)),
        )
        for name, points in ranges.shapes.items()
    }
    model = cut(part, declared, overridable=False)
    # An input that only a rewrite has made idle stays, because the rewrite relied on its range.
    del model.graph.input[:]
    model.graph.input.extend(helper.make_value_info(n, t.to_type()) for n, t in declared.items())
    dims = {info.name: info.type.tensor_type.shape.dim for info in model.graph.input}
    for label, dimensions in equal.items():
        for name, axis in dimensions:
            dims[name][axis].dim_param = label
    rest = {
        "equal": [*equal.values()],
        # TensorRT has one switch for a whole engine.
        "allows_tf32": all(node.allows_tf32 for node in walk(part.nodes)),
        **vars(guards),
    }
    return EngineSource(model, ranges.model_copy(update=rest))


def _profiles(part: Graph, ranges: Ranges, with_values: Collection[str]) -> dict[str, ProfileEntry]:
    profiles: dict[str, ProfileEntry] = {}
    for label, each in ranges.profiles.items():
        values = {name: points for name in with_values if (points := each.values(name))}
        profile = ProfileEntry(shapes=engine_shapes(part, each), values=values)
        # A request takes the first that holds it, so a repeat would only cost time and space.
        if label and profile not in profiles.values():
            profiles[label] = profile
    return profiles


def _types_of(name: str, prepared: Prepared) -> list[tuple[str, int]]:
    """The tensor's type and rank at each min, opt and max where its shape is known."""
    shapes = (probe[name].dims for probe in prepared.ranges.probes if name in probe)
    dtype = prepared.graph.tensor(name).dtype
    return [(dtype, len(dims)) for dims in shapes if dims is not None]
