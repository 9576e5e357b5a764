"""What holds of the inputs of each request that the runtime lets into an engine."""

from collections.abc import Sequence

from trtsub.backends.protocol import Points
from trtsub.ir.index import Graph
from trtsub.requests.feeds import Port
from trtsub.shapes.ranges.derive import ProfileRanges, Ranges
from trtsub.shapes.ranges.input_ranges import equal_dimensions
from trtsub.shapes.symbolic.expressions import unknown
from trtsub.shapes.symbolic.shapes import SymbolicShape


class NoRange(Exception):
    """An engine's input has no range, so the engine cannot be handed to the backend."""


def input_sizes(part: Graph, ranges: Ranges, ports: Sequence[Port]) -> dict[str, SymbolicShape]:
    shapes = engine_shapes(part, ranges)
    groups = equal_inputs(part, ranges, ports)
    labels = {dimension: label for label, dimensions in groups.items() for dimension in dimensions}
    return {
        name: tuple(
            unknown(labels.get((name, axis), f"{name}:{axis}"), low, high)
            for axis, (low, _, high) in enumerate(zip(*points, strict=True))
        )
        for name, points in shapes.items()
    }


def equal_inputs(
    part: Graph, ranges: Ranges, ports: Sequence[Port]
) -> dict[str, list[tuple[str, int]]]:
    return equal_dimensions([engine_shapes(part, e) for e in ranges.profiles.values()], ports)


def engine_shapes(part: Graph, ranges: Ranges | ProfileRanges) -> dict[str, Points]:
    shapes = {}
    for name in part.inputs:
        points = ranges.shape(name)
        if points is None:
            raise NoRange(ranges.causes.get(name, f"'{name}' has no range"))
        shapes[name] = points
    return shapes
