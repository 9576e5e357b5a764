from collections.abc import Sequence

import numpy as np
import onnx_graphsurgeon as gs

from trtsub.converters.base import Converter
from trtsub.converters.surgery import Decline, Results, Rewrite, optional
from trtsub.ir.index import Graph, Node

_TO_THE_END = 2**31 - 1


class DilatedPool(Converter):
    """The maximum, or the sum, of one strided slice for each position in the kernel."""

    ops = "AveragePool", "MaxPool"
    last_resort = True

    def claim(self, node: Node, graph: Graph) -> Sequence[Node] | None:
        is_float = "float" in graph.tensor(node.inputs[0]).dtype
        return () if is_float and max(node.attrs.get("dilations", [1])) > 1 else None

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        if optional(node.outputs, 1) is not None or "SAME" in node.attrs.get("auto_pad", ""):
            raise Decline("it does not cover the indices, or auto_pad SAME")
        x, number = node.inputs[0], node.inputs[0].dtype.type
        if node.op == "MaxPool":
            return _pool(graph, node, x, "Max", number(-np.inf), number(-np.inf))
        ones = graph.op(
            "Expand", number(1), graph.op("Concat", [1, 1], graph.op("Shape", x, start=2), axis=0)
        )
        counted = number(node.attrs.get("count_include_pad", 0))
        sums = _pool(graph, node, x, "Sum", number(0), number(0))
        return graph.op("Div", sums, _pool(graph, node, ones, "Sum", counted, number(0)))


def _pool(
    graph: Rewrite, node: gs.Node, x: gs.Tensor, combine: str, pad: gs.Tensor, beyond: gs.Tensor
) -> gs.Tensor:
    """`pad` fills the pads, and `beyond` what ceil_mode reaches past them."""
    kernel, dilations = node.attrs["kernel_shape"], node.attrs["dilations"]
    spatial = len(kernel)
    strides, pads = (
        node.attrs.get("strides", [1] * spatial),
        node.attrs.get("pads", [0] * 2 * spatial),
    )
    if any(pads):
        x = graph.op("Pad", x, [0, 0, *pads[:spatial], 0, 0, *pads[spatial:]], pad)
    for index, (size, dilation, stride) in enumerate(zip(kernel, dilations, strides, strict=True)):
        axis, reach = index + 2, (size - 1) * dilation
        if node.attrs.get("ceil_mode") and stride > 1:
            length = graph.fixed(node.inputs[0], axis) + pads[index] + pads[index + spatial]
            last_start = (graph.fixed(node.outputs[0], axis) - 1) * stride
            if last_start >= length - pads[index + spatial]:
                raise Decline("ONNX and ONNX Runtime disagree on a window that starts in the pads")
            extra = last_start + reach + 1 - length
            widths = [max(0, extra) * (n == axis + spatial + 2) for n in range(2 * spatial + 4)]
            x = graph.op("Pad", x, widths, beyond)
        taps = (
            graph.op("Slice", x, [start], [start - reach or _TO_THE_END], [axis], [stride])
            for start in range(0, reach + 1, dilation)
        )
        x = graph.op(combine, *taps)
    return x
