from collections.abc import Sequence

import onnx_graphsurgeon as gs

from trtsub.converters.base import Converter
from trtsub.converters.surgery import Results, Rewrite
from trtsub.ir.index import Graph, Node
from trtsub.shapes.ranges.derive import Ranges


class EmptyMean(Converter):
    """The mean of no values is 0 in ONNX Runtime, and NaN in TensorRT."""

    ops = ("ReduceMean",)

    def __init__(self, ranges: Ranges) -> None:
        self._ranges = ranges

    def claim(self, node: Node, graph: Graph) -> Sequence[Node] | None:
        data, result = (self._ranges.shape(name) for name in (node.inputs[0], node.outputs[0]))
        has_empty_axis = data and result and data[0].count(0) > result[0].count(0)
        return () if has_empty_axis and not node.domain else None

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        graph.opset, x = max(graph.source_opset, 11), node.inputs[0]
        mean = graph.op("ReduceMean", *node.inputs, **node.attrs)
        return graph.op("Where", graph.op("Equal", graph.op("Size", x), 0), x.dtype.type(0), mean)
