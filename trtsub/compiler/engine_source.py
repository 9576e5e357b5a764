"""Writes an engine's graph as the ONNX model, and the ranges, that its backend is given."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import onnx
from onnx import helper

from trtsub.backends.protocol import Job, OptimizationProfile
from trtsub.bundle.manifest import EngineEntry, ProfileEntry
from trtsub.compiler.value_checks import CheckedGraph
from trtsub.graph.cutting import cut
from trtsub.graph.index import NO_TF32, WIDTH, Graph, walk
from trtsub.graph.tensors import Tensor
from trtsub.shapes.prepared import Prepared
from trtsub.shapes.profiles import engine_shapes, equal_inputs
from trtsub.shapes.ranges import Ranges


@dataclass(frozen=True)
class EngineSource:
    model: onnx.ModelProto
    # The ranges of its inputs, and what the runtime must check before it lets a request in.
    entry: EngineEntry
    # For each output, the types and ranks that ONNX gives it. The parser must agree with them.
    output_types: Mapping[str, Collection[tuple[str, int]]] = field(default_factory=dict)

    def job(self, weights: Path, plan: Path | None) -> Job:
        """Without a path for the `plan`, the backend only parses the model."""
        entry, model = self.entry, self.model.SerializeToString()
        profiles = [OptimizationProfile(e.shapes, e.values) for e in entry.profiles.values()]
        return Job(model, weights, entry.shapes, entry.values, plan, profiles, entry.allows_tf32)


def engine_source(checked: CheckedGraph, prepared: Prepared, with_types: bool) -> EngineSource:
    """Raises NoRange if an input of the engine has none."""
    part, ranges = checked.graph, prepared.ranges
    shapes = engine_shapes(part, ranges)
    declared = {
        name: Tensor(
            part.tensor(name).dtype,
            tuple(low if low == high else None for low, _, high in zip(*points, strict=True)),
        )
        for name, points in shapes.items()
    }
    model = cut(part, declared, overridable=False)
    # An input that only a rewrite has made idle stays, because the rewrite relied on its range.
    del model.graph.input[:]
    model.graph.input.extend(helper.make_value_info(n, t.to_type()) for n, t in declared.items())
    dims = {info.name: info.type.tensor_type.shape.dim for info in model.graph.input}
    equal = equal_inputs(part, ranges, prepared.inputs)
    for label, places in equal.items():
        for name, axis in places:
            dims[name][axis].dim_param = label
    # Only the parser knows which inputs are shape tensors, so it gets every range of values.
    values = {name: points for name in shapes if (points := ranges.values(name))}
    entry = EngineEntry(
        shapes=shapes,
        values=values,
        profiles=_profiles(part, ranges, values),
        equal=[*equal.values()],
        # TensorRT has one switch for a whole engine.
        allows_tf32=not any(node.annotations.get(WIDTH) == NO_TF32 for node in walk(part.nodes)),
        index_ranges=checked.index_ranges,
        unsafe_count=checked.unsafe_count,
    )
    outputs = part.outputs if with_types else ()
    return EngineSource(model, entry, {name: _types_of(name, prepared) for name in outputs})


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
