"""Other spellings of the nodes that OpenVINO gets wrong."""

from collections.abc import Sequence
from typing import Any

from trtsub.converters import Converter, Rewrite
from trtsub.graph.index import Graph, Node


class UnevenSplit(Converter):
    """Its Split fails on a size that `num_outputs` does not divide."""

    ops = ("Split",)

    def claim(self, node: Node, graph: Graph) -> Sequence[Node] | None:
        shape, parts = graph.tensor(node.inputs[0]).shape, node.attrs.get("num_outputs")
        size = shape and shape[node.attrs.get("axis", 0)]
        return () if parts and not (size and size % parts == 0) else None

    def convert(self, node: Any, graph: Rewrite) -> Any:
        x, axis, parts = node.inputs[0], node.attrs.get("axis", 0), node.attrs["num_outputs"]
        size = graph.op("Gather", graph.op("Shape", x), [axis])
        step = graph.op("Div", graph.op("Add", size, parts - 1), parts)
        ends = [graph.op("Mul", step, n) for n in range(parts + 1)]
        return [graph.op("Slice", x, *ends[n : n + 2], [axis]) for n in range(parts)]
