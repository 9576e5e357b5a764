"""ONNX Runtime's mixtures of experts, as products with the experts that some token has chosen."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_graphsurgeon as gs

from trtsub.analysis.work import EXPERT_WEIGHTS
from trtsub.converters.base import Converter
from trtsub.converters.quantization.quantized_experts import (
    DATA_AND_WEIGHTS,
    chosen_weights,
    is_laid_out_for_cuda,
)
from trtsub.converters.surgery import Decline, Operand, Results, Rewrite, optional
from trtsub.ir.index import Graph, Node

_ROUTER_WEIGHTS = 14


class MixtureOfExperts(Converter):
    """Gathers as many experts as the tokens can have chosen, and gives each all the tokens.

    One token then reads only its own experts. A prompt gets all of them in one wide product, which
    does as many times the op's own work as there are experts for each one that is chosen.
    """

    ops = "com.microsoft::MoE", "com.microsoft::QMoE"

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        if node.attrs.get("use_sparse_mixer"):
            raise Decline("it does not cover the sparse mixer")
        x, scores, first = node.inputs[:3]
        op, count, is_quantized = graph.op, graph.fixed(first, 0), node.op == "QMoE"
        shares, is_chosen = _routing(graph, scores, count, node)
        experts = _in_use(
            graph, is_chosen, count, node.attrs.get("k", 1), (scores.shape or [None])[0]
        )

        def layer(values: gs.Tensor, number: int) -> gs.Tensor:
            position = EXPERT_WEIGHTS[node.op][number]
            if is_quantized:
                chosen = chosen_weights(graph, node, number, experts)
            else:
                chosen = graph.rows_in_range(node.inputs[position], experts)
            y = op("MatMul", values, op("Transpose", chosen, perm=[0, 2, 1]))
            # QMoE has its scales between the weights and the bias.
            if (bias := optional(node.inputs, position + (2 if is_quantized else 1))) is None:
                return y
            return op("Add", y, op("Unsqueeze", graph.rows_in_range(bias, experts), [1]))

        def by_expert(table: gs.Tensor) -> gs.Tensor:
            return op("Unsqueeze", graph.rows_in_range(op("Transpose", table), experts), [2])

        tokens = op("Reshape", x, [1, -1, graph.fixed(x, -1)])
        hidden = _activated(graph, layer(tokens, 0), node)
        if optional(node.inputs, EXPERT_WEIGHTS[node.op][2]) is not None:
            if node.attrs.get("activation_type") != "silu":
                raise Decline("it covers a separate third weight only after a silu")
            hidden = op("Mul", hidden, layer(tokens, 2))
        y = layer(hidden, 1)
        # An expert that a token has not chosen may overflow on it, which must not show.
        weighted = op("Mul", y, by_expert(graph.cast(shares, x.dtype)))
        own = op(
            "Where", op("Greater", by_expert(is_chosen), np.float32(0)), weighted, x.dtype.type(0)
        )
        return op("Reshape", op("ReduceSum", own, [0], keepdims=0), op("Shape", x))


class ExpertsForCuda(MixtureOfExperts):
    """The forms of MoE and QMoE that ONNX Runtime's CPU kernels refuse, or would misread."""

    def claim(self, node: Node, graph: Graph) -> Sequence[Node] | None:
        has_a_third = node.input(EXPERT_WEIGHTS[node.op][2])
        shapes = [graph.tensor(node.input(n)).shape for n in DATA_AND_WEIGHTS]
        is_prepacked = node.op == "QMoE" and is_laid_out_for_cuda(node.attrs, *shapes)
        is_in_halves = node.attrs.get("swiglu_fusion") == 2
        return () if has_a_third or is_prepacked or is_in_halves else None


def _routing(
    graph: Rewrite, scores: gs.Tensor, count: int, node: gs.Node
) -> tuple[gs.Tensor, gs.Tensor]:
    """As [tokens, experts]: each expert's share of a token's result, and 1 where it is chosen."""
    op, most = graph.op, node.attrs.get("k", 1)
    if not 0 < most <= count:
        raise Decline(f"it chooses {most} of {count} experts")
    with graph.in_fp32():
        wide = graph.cast(scores, np.float32)
        # Among equal scores, ONNX Runtime chooses the last expert, and TopK the first.
        backwards = np.arange(count)[::-1]
        _, best = graph.node("TopK", op("Gather", wide, backwards, axis=1), [most], outputs=2)
        matches = op("Equal", op("Unsqueeze", best, [2]), backwards)
        is_chosen = op("ReduceMax", graph.cast(matches, np.float32), axes=[1], keepdims=0)
        given = optional(node.inputs, _ROUTER_WEIGHTS)
        shares = op("Softmax", wide, axis=-1) if given is None else graph.cast(given, np.float32)
        shares = op("Mul", shares, is_chosen)
        # ONNX Runtime's QMoE takes its Softmax over the chosen experts alone.
        if node.attrs.get("normalize_routing_weights") == 1 or (
            node.op == "QMoE" and given is None
        ):
            shares = op("Div", shares, op("ReduceSum", shares, [1]))
    return shares, is_chosen


def _in_use(
    graph: Rewrite, is_chosen: gs.Tensor, count: int, most: int, tokens: int | None
) -> gs.Tensor:
    """The experts' numbers, the chosen ones first. How many follows from the shapes alone."""
    op = graph.op
    if (tokens or 0) * most >= count:
        # All may be in use, and the builder folds a lookup of them all.
        return gs.Constant("experts", np.arange(count))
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
