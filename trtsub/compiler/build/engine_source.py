"""Writes an engine segment as the ONNX model that its backend is given."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx
from onnx import helper

from trtsub.backends.protocol import OptimizationProfile, Outcome, Points
from trtsub.compiler.build.value_checks import Checks
from trtsub.feeds import Port
from trtsub.graph.cutting import cut
from trtsub.graph.index import NO_TF32, WIDTH, Graph, walk
from trtsub.graph.tensors import Tensor
from trtsub.shapes.profiles import engine_shapes, equal_inputs
from trtsub.shapes.ranges import Ranges


@dataclass(frozen=True)
class EngineSource:
    model: onnx.ModelProto
    # The range of each input, and of the values of each that might be a shape tensor.
    shapes: dict[str, Points]
    values: dict[str, Points]
    # The groups of input dimensions that are declared equal.
    equal: list[list[tuple[str, int]]]
    # Those that the user named. The ranges above span them.
    profiles: dict[str, OptimizationProfile]
    allows_tf32: bool
    # See value_checks.
    index_ranges: dict[str, tuple[int, int]]
    unsafe_count: str | None


@dataclass(frozen=True, eq=False)
class Built:
    """An engine that the backend took. It has no plan if it was only parsed."""

    graph: Graph
    source: EngineSource
    outcome: Outcome
    plan: Path | None


def engine_source(checks: Checks, ranges: Ranges, ports: Sequence[Port]) -> EngineSource:
    part = checks.graph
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
    equal = equal_inputs(part, ranges, ports)
    for label, places in equal.items():
        for name, axis in places:
            dims[name][axis].dim_param = label
    values = {name: points for name in shapes if (points := ranges.values(name))}
    profiles = _profiles(part, ranges, values)
    # TensorRT has one switch for a whole engine.
    allows_tf32 = not any(node.annotations.get(WIDTH) == NO_TF32 for node in walk(part.nodes))
    return EngineSource(
        model,
        shapes,
        values,
        [*equal.values()],
        profiles,
        allows_tf32,
        checks.index_ranges,
        checks.unsafe_count,
    )


def _profiles(
    part: Graph, ranges: Ranges, with_values: Collection[str]
) -> dict[str, OptimizationProfile]:
    profiles: dict[str, OptimizationProfile] = {}
    for label, each in ranges.profiles.items():
        values = {name: points for name in with_values if (points := each.values(name))}
        profile = OptimizationProfile(engine_shapes(part, each), values)
        # A request takes the first that holds it, so a repeat would only cost time and space.
        if label and profile not in profiles.values():
            profiles[label] = profile
    return profiles
