"""A cache of keys or values in which each sequence of a batch has its own length."""

import onnx_graphsurgeon as gs

from trtsub.converters.surgery import Operand, Rewrite


def appended(
    graph: Rewrite, past: gs.Tensor, new: gs.Tensor, earlier: Operand, slots: gs.Tensor
) -> gs.Tensor:
    """The first `earlier` rows of `past`, then `new`, then zeros.

    Both are [batch, heads, length, depth], and `earlier` is [batch, 1, 1, 1]. `slots` counts the
    rows of the result, from 0.
    """
    rows = graph.op("Concat", past, new, axis=2)
    count, slots = graph.size(rows, 2), graph.op("Unsqueeze", slots, [1])
    shifted = graph.op("Add", graph.op("Sub", slots, earlier), graph.size(past, 2))
    sources = graph.op("Where", graph.op("Less", slots, earlier), slots, shifted)
    taken = _rows_at(graph, rows, graph.op("Min", sources, graph.op("Sub", count, 1)))
    return graph.op("Where", graph.op("Less", sources, count), taken, past.dtype.type(0))


def _rows_at(graph: Rewrite, rows: gs.Tensor, sources: gs.Tensor) -> gs.Tensor:
    """A Gather from one flat table copies whole rows, where GatherElements indexes each entry."""
    heads = graph.op("Concat", graph.op("Shape", rows, end=2), [1, 1], axis=0)
    numbers = graph.op("Range", 0, graph.op("Mul", graph.size(rows, 0), graph.size(rows, 1)), 1)
    starts = graph.op("Mul", graph.op("Reshape", numbers, heads), graph.size(rows, 2))
    indices = graph.op("Squeeze", graph.op("Add", starts, sources), [3])
    return graph.op("Gather", graph.op("Flatten", rows, axis=3), indices)
