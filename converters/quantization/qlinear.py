import math

import numpy as np
import onnx_graphsurgeon as gs

from trtsub.converters.base import Converter
from trtsub.converters.surgery import Decline, Operand, Results, Rewrite, optional

_UNARY = "AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Softmax"
_MICROSOFT = "QGemm", *(f"QLinear{op}" for op in (*_UNARY, "Add", "Concat", "Mul"))


class QLinearOps(Converter):
    """The QOperator form of a quantized model, as the Q/DQ form."""

    ops = "QLinearConv", "QLinearMatMul", *(f"com.microsoft::{op}" for op in _MICROSOFT)
    last_resort = True
    opset = 19

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        op, attrs = node.op.removeprefix("QLinear").removeprefix("Q"), dict(node.attrs)
        given = [optional(node.inputs, n) for n in range(max(9, len(node.inputs)))]
        if attrs.pop("channels_last", 0) or attrs.pop("opset", 13) < 13:
            raise Decline("it does not cover channels_last, or a Softmax older than opset 13")

        def real(start: int, axis: int | None = None) -> gs.Tensor:
            return graph.op("DequantizeLinear", *given[start : start + 3], axis=axis)

        def bias(position: int, factor: float = 1) -> Operand:
            if given[position] is None:
                return None
            stored = [node.inputs[n] for n in (position, 1, 4)]
            if not all(isinstance(each, gs.Constant) for each in stored):
                scale = graph.op("Mul", graph.op("Mul", *stored[1:]), np.float32(factor))
                return graph.op("Mul", graph.cast(stored[0], np.float32), scale)
            return np.float32(math.prod(each.values for each in stored) * factor)

        inputs: list[Operand]
        if op in _UNARY:
            inputs, grid = [real(0)], given[3:5]
        elif op == "Concat":
            inputs, grid = [real(start) for start in range(2, len(node.inputs), 3)], given[:2]
        elif op == "Conv":
            inputs, grid = [real(0), real(3, axis=0), bias(8)], given[6:8]
        elif op == "Gemm":
            weight = real(3, axis=0 if attrs.get("transB") else 1)
            inputs, grid = [real(0), weight, bias(6, attrs.get("alpha", 1))], given[7:9]
        else:
            inputs, grid = [real(0, axis=-2), real(3, axis=-1)], given[6:8]
        y = graph.op(op, *inputs, **attrs)
        if grid[0] is None:
            return y
        zero_point = np.zeros((), node.outputs[0].dtype) if grid[1] is None else grid[1]
        return graph.op("QuantizeLinear", y, grid[0], zero_point)
