from collections.abc import Sequence

import onnx_graphsurgeon as gs

from trtsub.converters.base import Converter
from trtsub.converters.surgery import Results, Rewrite
from trtsub.ir.index import Graph, Node

# TensorRT's limit.
_LARGEST_K = 3840


class ShortSort(Converter):
    """A long sort of which only the first few are read, as a TopK of those few."""

    ops = "Gather", "Slice"

    def claim(self, node: Node, graph: Graph) -> Sequence[Node] | None:
        sort = graph.producer(node.inputs[0], "TopK")
        if sort is None or node.domain or node.opset < 10 or not sort.attrs.get("sorted", 1):
            return None
        length, rank = graph.constant(sort.input(1)), graph.tensor(node.inputs[0]).rank
        given = [graph.constant(name) for name in node.inputs[1:] if name]
        values = [each.ravel().tolist() for each in given if each is not None]
        if not rank or len(values) < len(given) or (length is not None and length <= _LARGEST_K):
            return None
        if node.op == "Gather":
            axes, positions = [node.attrs.get("axis", 0)], values[0]
        else:
            axes = values[2] if node.input(3) else list(range(len(values[0])))
            positions = [*values[0], *values[1]] if not node.input(4) or values[-1][0] > 0 else []
        is_along = [axis % rank for axis in axes] == [sort.attrs.get("axis", -1) % rank]
        return (
            [sort]
            if is_along and positions and 0 <= min(positions) <= max(positions) < _LARGEST_K
            else None
        )

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        graph.opset, sort = max(graph.source_opset, 12), graph.nodes[0]
        count = int(
            node.inputs[1].values.max() + 1 if node.op == "Gather" else node.inputs[2].values[0]
        )
        few = graph.op("Min", sort.inputs[1], [max(1, count)])
        results = graph.node("TopK", sort.inputs[0], few, outputs=2, **sort.attrs)
        first = results[node.inputs[0] is not sort.outputs[0]]
        return graph.op(node.op, first, *node.inputs[1:], **node.attrs)
