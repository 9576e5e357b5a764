"""ONNX Runtime's fused activations, and the layers that it fuses them into."""

import math
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from trtsub.converters.base import Converter
from trtsub.converters.surgery import Decline, Results, Rewrite, optional


class GeluFamily(Converter):
    """ONNX Runtime's Gelu, BiasGelu, FastGelu and QuickGelu, as plain ops."""

    ops = tuple(f"com.microsoft::{op}" for op in ("BiasGelu", "FastGelu", "Gelu", "QuickGelu"))

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        x, bias = node.inputs[0], optional(node.inputs, 1)
        number = x.dtype.type
        x = x if bias is None else graph.op("Add", x, bias)
        if node.op == "QuickGelu":
            alpha = number(node.attrs.get("alpha", 1.702))
            return graph.op("Mul", x, graph.op("Sigmoid", graph.op("Mul", x, alpha)))
        if node.op == "FastGelu":
            cubic = graph.op("Mul", graph.op("Pow", x, number(3)), number(0.044715))
            inner = graph.op("Mul", graph.op("Add", x, cubic), number(math.sqrt(2 / math.pi)))
            return _gated(graph, x, graph.op("Tanh", inner), node.inputs[0].dtype)
        return gelu(graph, x, node.inputs[0].dtype)


class FusedLayers(Converter):
    """ONNX Runtime's FusedConv and FusedGemm, as the layer and its activation."""

    ops = "com.microsoft::FusedConv", "com.microsoft::FusedGemm"

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        attrs = {key: value for key, value in node.attrs.items() if "activation" not in key}
        y = graph.op(node.op.removeprefix("Fused"), *node.inputs[:3], **attrs)
        return activated(graph, y, node)


class FusedMatMul(Converter):
    """ONNX Runtime's FusedMatMul, as a MatMul with its transposes and its scale."""

    ops = "com.microsoft::FusedMatMul", "com.microsoft::TransposeMatMul"

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        operands = []
        for tensor, side in zip(node.inputs, "AB", strict=True):
            order = list(range(graph.rank(tensor)))
            if node.attrs.get(f"transBatch{side}"):
                order = [*order[1:-1], 0, order[-1]]
            if node.attrs.get(f"trans{side}"):
                order[-2:] = order[-2:][::-1]
            is_moved = order != sorted(order)
            operands.append(graph.op("Transpose", tensor, perm=order) if is_moved else tensor)
        product, alpha = graph.op("MatMul", *operands), node.attrs.get("alpha", 1.0)
        return product if alpha == 1 else graph.op("Mul", product, node.inputs[0].dtype.type(alpha))


def activated(graph: Rewrite, y: gs.Tensor, node: gs.Node) -> gs.Tensor:
    """A fused layer's result, with its fourth input added, and then its activation."""
    if (residual := optional(node.inputs, 3)) is not None:
        y = graph.op("Add", y, residual)
    named = [node.attrs.get(f"activation_{name}") for name in ("alpha", "beta")]
    parameters = node.attrs.get("activation_params", named)
    match node.attrs.get("activation"):
        case None:
            return y
        case "HardSwish":
            return graph.op("HardSwish", y)
        case "Clip":
            return graph.op("Clip", y, *np.array(parameters, node.inputs[0].dtype))
        case "Relu" | "Sigmoid" | "Tanh" | "LeakyRelu" | "HardSigmoid" as op:
            count = {"LeakyRelu": 1, "HardSigmoid": 2}.get(op, 0)
            return graph.op(op, y, **dict(zip(("alpha", "beta"), parameters[:count], strict=False)))
        case other:
            raise Decline(f"it does not cover the activation {other}")


def silu(graph: Rewrite, x: gs.Tensor) -> gs.Tensor:
    return graph.op("Mul", x, graph.op("Sigmoid", x))


def gelu(graph: Rewrite, x: gs.Tensor, dtype: np.dtype[Any]) -> gs.Tensor:
    return _gated(graph, x, graph.op("Erf", graph.op("Div", x, dtype.type(math.sqrt(2)))), dtype)


def _gated(graph: Rewrite, x: gs.Tensor, gate: gs.Tensor, dtype: np.dtype[Any]) -> gs.Tensor:
    """The gate goes from -1 to 1."""
    doubled = graph.op("Mul", x, graph.op("Add", gate, dtype.type(1)))
    return graph.op("Mul", doubled, dtype.type(0.5))
