from collections.abc import Sequence

import onnx_graphsurgeon as gs

from trtsub.converters.base import Converter
from trtsub.converters.surgery import Results, Rewrite, optional
from trtsub.graph.index import Graph, Node


class MatMulIntegerToFloat(Converter):
    """Undoes ONNX Runtime's fusion, so that the converters of dynamic quantization apply."""

    ops = ("com.microsoft::MatMulIntegerToFloat",)

    def claim(self, node: Node, graph: Graph) -> Sequence[Node] | None:
        quantizer = graph.producer(node.inputs[0], "DynamicQuantizeLinear")
        return [quantizer] if quantizer else []

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        a, b, a_scale, b_scale = node.inputs[:4]
        a_zero, b_zero, bias = (optional(node.inputs, n) for n in range(4, 7))
        sums = graph.cast(graph.op("MatMulInteger", a, b, a_zero, b_zero), a_scale.dtype)
        y = graph.op("Mul", sums, graph.op("Mul", a_scale, b_scale))
        return y if bias is None else graph.op("Add", y, bias)
