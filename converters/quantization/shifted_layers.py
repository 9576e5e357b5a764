from collections.abc import Sequence

import numpy as np
import onnx_graphsurgeon as gs

from trtsub.converters.base import Converter
from trtsub.converters.quantization.bytes import as_int8
from trtsub.converters.quantization.quantizers import Grid, has_constant_grid, is_shifted
from trtsub.converters.surgery import Results, Rewrite, optional
from trtsub.ir.index import Graph, Node
from trtsub.values import Array


class ShiftedLayers(Converter):
    """A layer whose input has a zero point.

    TensorRT runs a layer in int8 only if it reads a DequantizeLinear directly. The layer is
    linear, so the input's shift moves through it, into the bias.
    """

    ops = "Conv", "Gemm", "MatMul"
    opset = 19

    def claim(self, node: Node, graph: Graph) -> Sequence[Node] | None:
        data = graph.producer(node.inputs[0], "DequantizeLinear")
        if data is None or not has_constant_grid(data, graph) or node.domain:
            return None
        if (
            graph.tensor(data.inputs[1]).size > 1
            or not is_shifted(data, graph)
            or "SAME" in node.attrs.get("auto_pad", "")
            or (node.op == "MatMul" and graph.tensor(node.inputs[1]).rank != 2)
        ):
            return None
        claimed = [data]
        for name in node.inputs[1:]:
            source = graph.producer(name, "DequantizeLinear")
            if (
                source
                and graph.is_constant(source.inputs[0])
                and has_constant_grid(source, graph, _STORED)
            ):
                claimed.append(source)
            elif name and not graph.is_constant(name):
                return None
        return claimed

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        quantizer, weight, attrs = node.i(0), node.inputs[1], dict(node.attrs)
        grid, weights = Grid.of(quantizer, graph), _values(graph, weight).astype(np.float64)
        x = grid.symmetric(graph, "DequantizeLinear", as_int8(graph, quantizer.inputs[0]))
        bias = 0 if optional(node.inputs, 2) is None else _values(graph, node.inputs[2])
        if node.op == "Conv":
            totals = weights.reshape(len(weights), -1).sum(axis=1)
            x = _padded(graph, x, attrs.pop("pads", []), grid)
        else:
            totals = weights.sum(axis=attrs.get("transB", 0)) * attrs.get("alpha", 1.0)
            bias = bias * attrs.pop("beta", 1.0)
        bias = (bias - grid.shift * totals).astype(grid.scale.dtype)
        if node.op == "MatMul":
            return graph.op("Add", graph.op("MatMul", x, weight), bias)
        return graph.op(node.op, x, weight, bias, **attrs)


_STORED = "int8", "uint8", "int32"


def _values(graph: Rewrite, tensor: gs.Tensor) -> Array:
    if isinstance(tensor, gs.Constant):
        return np.asarray(tensor.values)
    return Grid.of(tensor.inputs[0], graph).real(tensor.inputs[0].inputs[0].values)


def _padded(graph: Rewrite, x: gs.Tensor, pads: list[int], grid: Grid) -> gs.Tensor:
    """On the shifted grid, a real zero is not zero, so the Conv cannot pad by itself."""
    if not any(pads):
        return x
    spatial = len(pads) // 2
    padded = graph.op("Pad", x, [0, 0, *pads[:spatial], 0, 0, *pads[spatial:]], grid.shift)
    return grid.symmetric(
        graph, "DequantizeLinear", grid.symmetric(graph, "QuantizeLinear", padded)
    )
