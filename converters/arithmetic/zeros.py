from collections.abc import Sequence

import onnx_graphsurgeon as gs

from trtsub.converters.base import Converter
from trtsub.converters.surgery import Results, Rewrite
from trtsub.ir.index import Graph, Node


class AddZeros(Converter):
    """Drops `x + zeros_like(x)`. TensorRT-RTX 1.7 fails in the builder when x is a 1-D Conv's."""

    ops = ("Add",)

    def claim(self, node: Node, graph: Graph) -> Sequence[Node] | None:
        for other, zeros in (node.inputs, node.inputs[::-1]):
            fill = graph.producer(zeros, "ConstantOfShape")
            if fill is None or ("value" in fill.attrs and fill.attrs["value"].any()):
                continue
            shape = graph.producer(fill.inputs[0], "Shape")
            if shape is not None and not shape.attrs and shape.inputs[0] == other:
                return [shape, fill]
        return None

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        return graph.nodes[0].inputs[0]
