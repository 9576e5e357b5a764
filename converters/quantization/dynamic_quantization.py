"""Models whose activations are quantized anew for each request."""

from collections.abc import Sequence

import numpy as np
import onnx_graphsurgeon as gs

from trtsub.converters.base import Converter
from trtsub.converters.quantization.bytes import as_float
from trtsub.converters.surgery import Decline, Results, Rewrite, optional
from trtsub.ir.index import Graph, Node

STAYS_IN_FLOAT = "activations stay in float32, where the original rounds them to 8 bits"


class DynamicQuantization(Converter):
    """Cast(MatMulInteger(quantized x, w)) * (x's scale * w's scale), and the same for Conv."""

    ops = "Mul", "com.microsoft::DynamicQuantizeMatMul"
    inexact = STAYS_IN_FLOAT

    def claim(self, node: Node, graph: Graph) -> Sequence[Node] | None:
        if node.op != "Mul":
            return ()
        for counts, factor in (node.inputs, node.inputs[::-1]):
            cast, scales = graph.producer(counts, "Cast"), graph.producer(factor, "Mul")
            layer = cast and graph.producer(cast.inputs[0], "ConvInteger", "MatMulInteger")
            quantizer = layer and graph.producer(layer.inputs[0], "DynamicQuantizeLinear")
            if not (cast and scales and layer and quantizer):
                continue
            _, scale, zero_point = quantizer.outputs
            others = [name for name in scales.inputs if name != scale]
            stored = filter(None, (*others, layer.inputs[1], layer.input(3)))
            if (
                len(others) == 1
                and layer.input(2) == zero_point
                and all(map(graph.is_constant, stored))
                and _is_per_output(layer, others[0], graph)
            ):
                return [quantizer, scales, layer, cast]
        return None

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        if node.op != "Mul":
            x, weight, scale, zero_point, bias = (optional(node.inputs, n) for n in range(5))
            y = graph.op(
                "MatMul", x, graph.op("DequantizeLinear", weight, scale, zero_point, axis=-1)
            )
            return y if bias is None else graph.op("Add", y, bias)
        claimed = {each.op: each for each in graph.nodes[:-1]}
        layer = claimed.get("ConvInteger") or claimed["MatMulInteger"]
        scales = next(each for each in claimed["Mul"].inputs if not each.inputs).values.ravel()
        zero = optional(layer.inputs, 3)
        zeros = np.zeros((), layer.inputs[1].dtype) if zero is None else zero.values.ravel()
        grid = [each.squeeze() for each in np.broadcast_arrays(scales, zeros)]
        op = layer.op.removesuffix("Integer")
        weight = graph.op(
            "DequantizeLinear", layer.inputs[1], *grid, axis=0 if op == "Conv" else -1
        )
        return graph.op(op, claimed["DynamicQuantizeLinear"].inputs[0], weight, **layer.attrs)


def _is_per_output(layer: Node, scale: str, graph: Graph) -> bool:
    """Whether the scale is one number, or lies along the layer's output channels."""
    shape, weight_rank = graph.tensor(scale).dims or (), graph.tensor(layer.inputs[1]).rank or 0
    trailing = weight_rank - 2 if layer.op == "ConvInteger" else 0
    along = [axis for axis, size in enumerate(reversed(shape)) if size > 1]
    return along in ([], [trailing]) and len(shape) <= max(1, weight_rank - 1 + bool(trailing))


class IntegerLayers(Converter):
    """ConvInteger and MatMulInteger, as the same layers in float32."""

    ops = "ConvInteger", "MatMulInteger"
    last_resort = True
    inexact = "sums are taken in float32, which rounds those above 2**24"

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        operands = []
        for position in 0, 1:
            values, zero = (
                as_float(graph, node.inputs[position]),
                optional(node.inputs, position + 2),
            )
            if zero is None:
                operands.append(values)
                continue
            zero_point = as_float(graph, zero)
            if graph.rank(zero) == 1 and graph.shape(zero)[0] != 1:
                if node.op == "ConvInteger" and position == 0:
                    raise Decline("it does not cover a zero point for each input channel")
                is_conv = node.op == "ConvInteger"
                trailing = graph.rank(node.inputs[1]) - 1 if is_conv else 1 - position
                zero_point = graph.op("Reshape", zero_point, [-1, *[1] * trailing])
            operands.append(graph.op("Sub", values, zero_point))
        sums = graph.op(node.op.removesuffix("Integer"), *operands, **node.attrs)
        return graph.cast(graph.op("Round", sums), np.int32)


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
