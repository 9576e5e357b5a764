"""What holds of the inputs of each request that the runtime lets into an engine."""

from collections.abc import Sequence

from trtsub.feeds import Port
from trtsub.graph.index import Graph
from trtsub.shapes.input_ranges import equal_dimensions
from trtsub.shapes.polynomials import unknown
from trtsub.shapes.ranges import Points, Ranges
from trtsub.shapes.symbolic import Dims


class NoRange(Exception):
    """An input has none, so the nodes cannot even be handed to the backend."""


def input_sizes(part: Graph, ranges: Ranges, ports: Sequence[Port]) -> dict[str, Dims]:
    shapes = engine_shapes(part, ranges)
    labels = {at: label for label, all_ in equal_dimensions(shapes, ports).items() for at in all_}
    return {
        name: tuple(
            unknown(labels.get((name, axis), f"{name}:{axis}"), low, high)
            for axis, (low, _, high) in enumerate(zip(*points, strict=True))
        )
        for name, points in shapes.items()
    }


def engine_shapes(part: Graph, ranges: Ranges) -> dict[str, Points]:
    shapes = {}
    for name in part.inputs:
        points = ranges.shape(name)
        if points is None:
            raise NoRange(ranges.causes.get(name, f"'{name}' has no range"))
        shapes[name] = points
    return shapes
