"""ONNX Runtime's mixtures of experts, as products with the experts that some token has chosen."""

import math

import numpy as np
import onnx_graphsurgeon as gs

from trtsub.converters.base import Converter
from trtsub.converters.surgery import Decline, Operand, Results, Rewrite, optional


class MixtureOfExperts(Converter):
    """Gathers as many experts as the tokens can have chosen, and gives each all the tokens.

    One token then reads only its own experts. A prompt gets all of them in one wide product, which
    does as many times the op's own work as there are experts for each one that is chosen.
    """

    ops = ("com.microsoft::MoE",)

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        if optional(node.inputs, 6) is not None or node.attrs.get("use_sparse_mixer"):
            raise Decline("it does not cover a separate third weight, or the sparse mixer")
        x, scores, first = node.inputs[:3]
        op, count = graph.op, graph.fixed(first, 0)
        shares, is_chosen = _routing(graph, scores, count, node)
        experts = _in_use(graph, is_chosen, count, node.attrs.get("k", 1))

        def layer(values: gs.Tensor, weights: gs.Tensor, bias: gs.Tensor | None) -> gs.Tensor:
            chosen = graph.rows_in_range(weights, experts)
            y = op("MatMul", values, op("Transpose", chosen, perm=[0, 2, 1]))
            if bias is None:
                return y
            return op("Add", y, op("Unsqueeze", graph.rows_in_range(bias, experts), [1]))

        def by_expert(table: gs.Tensor) -> gs.Tensor:
            return op("Unsqueeze", graph.rows_in_range(op("Transpose", table), experts), [2])

        tokens = op("Reshape", x, [1, -1, graph.fixed(first, 2)])
        hidden = _activated(graph, layer(tokens, first, optional(node.inputs, 3)), node)
        y = layer(hidden, node.inputs[4], optional(node.inputs, 5))
        # An expert that a token has not chosen may overflow on it, which must not show.
        weighted = op("Mul", y, by_expert(graph.cast(shares, x.dtype)))
        own = op(
            "Where", op("Greater", by_expert(is_chosen), np.float32(0)), weighted, x.dtype.type(0)
        )
        return op("Reshape", op("ReduceSum", own, [0], keepdims=0), op("Shape", x))


def _routing(
    graph: Rewrite, scores: gs.Tensor, count: int, node: gs.Node
) -> tuple[gs.Tensor, gs.Tensor]:
    """As [tokens, experts]: each expert's share of a token's result, and 1 where it is chosen."""
    op, most = graph.op, node.attrs.get("k", 1)
    if not 0 < most <= count:
        raise Decline(f"it chooses {most} of {count} experts")
    with graph.in_fp32():
        wide = graph.cast(scores, np.float32)
        _, best = graph.node("TopK", wide, [most], outputs=2)
        matches = op("Equal", op("Unsqueeze", best, [2]), np.arange(count))
        is_chosen = op("ReduceMax", graph.cast(matches, np.float32), axes=[1], keepdims=0)
        shares = op("Mul", op("Softmax", wide, axis=-1), is_chosen)
        if node.attrs.get("normalize_routing_weights") == 1:
            shares = op("Div", shares, op("ReduceSum", shares, [1]))
    return shares, is_chosen


def _in_use(graph: Rewrite, is_chosen: gs.Tensor, count: int, most: int) -> gs.Tensor:
    """The experts' numbers, the chosen ones first. How many follows from the shapes alone."""
    op = graph.op
    with graph.in_fp32():
        _, order = graph.node("TopK", op("ReduceMax", is_chosen, axes=[0]), [count], outputs=2)
    end = op("Min", op("Mul", op("Shape", is_chosen, end=1), most), count)
    return op("Slice", op("Reshape", order, [count]), [0], end, [0])


def _activated(graph: Rewrite, x: gs.Tensor, node: gs.Node) -> gs.Tensor:
    op, attrs, number = graph.op, node.attrs, node.inputs[0].dtype.type

    def swish(gate: gs.Tensor, alpha: Operand) -> gs.Tensor:
        return op("Mul", gate, op("Sigmoid", op("Mul", gate, alpha)))

    kind = attrs.get("activation_type", "relu")
    match kind, attrs.get("swiglu_fusion", 0):
        case "identity", 0:
            return x
        case "relu", 0:
            return op("Relu", x)
        case "silu", 0:
            return swish(x, number(1))
        case "gelu", 0:
            cubic = op("Add", x, op("Mul", op("Mul", op("Mul", x, x), x), number(0.044715)))
            gate = op("Sigmoid", op("Mul", cubic, number(2 * math.sqrt(2 / math.pi))))
            return op("Mul", x, gate)
        case "swiglu", 1 if not attrs.get("swiglu_limit_after_activation"):
            gate, up = (op("Slice", x, [n], [2**31 - 1], [2], [2]) for n in (0, 1))
            if "swiglu_limit" in attrs:
                limit = number(min(attrs["swiglu_limit"], np.finfo(number).max))
                gate, up = op("Min", gate, limit), op("Max", op("Min", up, limit), -limit)
            shifted = op("Add", up, number(attrs.get("activation_beta", 0)))
            return op("Mul", swish(gate, number(attrs.get("activation_alpha", 1))), shifted)
    raise Decline(f"it does not cover {kind} with this layout of its gate")
