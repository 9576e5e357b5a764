"""Writes an engine segment as the ONNX model that its backend is given."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx
from onnx import helper

from trtsub.backends.protocol import Outcome, Points
from trtsub.converters.driver import without_repeats
from trtsub.feeds import Port
from trtsub.graph.cutting import cut
from trtsub.graph.index import Graph, free_tensors, live_nodes
from trtsub.graph.polynomials import unknown
from trtsub.graph.ranges import Ranges
from trtsub.graph.symbolic import Dims
from trtsub.graph.tensors import Tensor
from trtsub.partition.segments import Segment


class Unbuildable(Exception):
    """The nodes cannot even be handed to the backend."""


@dataclass(frozen=True)
class EngineSource:
    model: onnx.ModelProto
    # The range of each input, and of the values of each that might be a shape tensor.
    shapes: dict[str, Points]
    values: dict[str, Points]
    # The groups of input dimensions that are declared equal.
    equal: list[list[tuple[str, int]]]


@dataclass(frozen=True)
class Engine:
    lowered: Graph
    source: EngineSource
    outcome: Outcome
    plan: Path | None


def plain_graph(segment: Segment) -> Graph:
    nodes = without_repeats(node for unit in segment.members for node in unit.mark.lowered)
    live = live_nodes(nodes, segment.outputs, set(segment.inputs))
    used = {*free_tensors(live), *segment.outputs}
    return segment.graph.part(live, filter(used.__contains__, segment.inputs), segment.outputs)


def engine_source(part: Graph, ranges: Ranges, ports: Sequence[Port]) -> EngineSource:
    shapes = _input_ranges(part, ranges)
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
    equal = _equal_dimensions(shapes, ports)
    for label, places in equal.items():
        for name, axis in places:
            dims[name][axis].dim_param = label
    values = {name: points for name in shapes if (points := ranges.values(name))}
    return EngineSource(model, shapes, values, list(equal.values()))


def input_sizes(part: Graph, ranges: Ranges, ports: Sequence[Port]) -> dict[str, Dims]:
    """What holds of the inputs of each request that the runtime lets into the engine."""
    shapes = _input_ranges(part, ranges)
    labels = {at: label for label, all_ in _equal_dimensions(shapes, ports).items() for at in all_}
    return {
        name: tuple(
            unknown(labels.get((name, axis), f"{name}:{axis}"), low, high)
            for axis, (low, _, high) in enumerate(zip(*points, strict=True))
        )
        for name, points in shapes.items()
    }


def _input_ranges(part: Graph, ranges: Ranges) -> dict[str, Points]:
    shapes = {}
    for name in part.inputs:
        points = ranges.shape(name)
        if points is None:
            raise Unbuildable(ranges.causes.get(name, f"'{name}' has no range"))
        shapes[name] = points
    return shapes


def _equal_dimensions(
    shapes: Mapping[str, Points], ports: Sequence[Port]
) -> dict[str, list[tuple[str, int]]]:
    """TensorRT takes equal names for equal sizes, which helps it fuse, but some names are lies."""
    uses = defaultdict(list)
    for port in ports:
        for axis, label in enumerate(port.shape or () if port.name in shapes else ()):
            if isinstance(label, str) and re.match(r"(?!none|unk|dyn)[a-z]", label, re.IGNORECASE):
                uses[label].append((port.name, axis))
    groups = {}
    for label, places in uses.items():
        (low, _, high), *others = {tuple(p[axis] for p in shapes[name]) for name, axis in places}
        if low < high and not others and len({name for name, _ in places}) == len(places) > 1:
            groups[label] = places
    return groups
