import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from trtsub.converters.base import Converter
from trtsub.converters.surgery import Decline, Operand, Results, Rewrite
from trtsub.ir.index import Graph, Node

_OPS = {
    "add": ("ReduceSum", "Add"),
    "max": ("ReduceMax", "Max"),
    "min": ("ReduceMin", "Min"),
    "mul": ("ReduceProd", "Mul"),
}
# Each update is compared with each position, so the work is this many times the op's own.
_MOST_POSITIONS = 256


class ReducingScatter(Converter):
    """A scatter into a few positions, such as experts or bins, as a masked reduction for each."""

    ops = "ScatterElements", "ScatterND"
    opset = 18
    last_resort = True

    def claim(self, node: Node, graph: Graph) -> Sequence[Node] | None:
        return () if node.attrs.get("reduction") in _OPS else None

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        data, indices, updates = node.inputs
        how, rank = node.attrs["reduction"], graph.rank(data)
        if data.dtype == np.bool_:
            raise Decline("it does not cover bool")
        neutral, (reduce, combine) = _neutral(how, data.dtype), _OPS[how]

        def reduced(
            positions: gs.Tensor, values: gs.Tensor, count: int, axis: int, trailing: int
        ) -> gs.Tensor:
            if count > _MOST_POSITIONS:
                raise Decline(
                    f"it scatters into {count} positions, and up to {_MOST_POSITIONS} pass"
                )
            every = np.arange(count).reshape(count, *[1] * trailing)
            positions, values = (
                graph.op("Unsqueeze", each, [axis + 1]) for each in (positions, values)
            )
            chosen = graph.op("Where", graph.op("Equal", positions, every), values, neutral)
            return graph.op(reduce, chosen, [axis], keepdims=0)

        if node.op == "ScatterND":
            sizes = [graph.fixed(data, axis) for axis in range(graph.fixed(indices, -1))]
            strides = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
            rows, values = (
                graph.op("Flatten", each, axis=graph.rank(indices) - 1)
                for each in (indices, updates)
            )
            positions = graph.op(
                "ReduceSum", graph.op("Mul", _wrapped(graph, rows, sizes), strides), [1]
            )
            totals = reduced(positions, values, math.prod(sizes), 0, 1)
            totals = graph.op("Reshape", totals, graph.op("Shape", data), allowzero=1)
            return graph.op(combine, data, totals)
        axis = node.attrs.get("axis", 0) % rank
        count = graph.fixed(data, axis)
        totals = reduced(_wrapped(graph, indices, [count]), updates, count, axis, rank - axis - 1)
        # Along the other axes, the updates may cover only the start of the data.
        short = graph.op("Sub", graph.op("Shape", data), graph.op("Shape", totals))
        pads = graph.op("Concat", [0] * rank, short, axis=0)
        return graph.op(combine, data, graph.op("Pad", totals, pads, neutral))


def _wrapped(graph: Rewrite, indices: gs.Tensor, sizes: list[int]) -> gs.Tensor:
    indices = graph.cast(indices, np.int64)
    return graph.op("Where", graph.op("Less", indices, 0), graph.op("Add", indices, sizes), indices)


def _neutral(how: str, dtype: np.dtype[Any]) -> Operand:
    low, high = (
        (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else (-np.inf, np.inf)
    )
    return np.array({"add": 0, "max": low, "min": high, "mul": 1}[how], dtype)
