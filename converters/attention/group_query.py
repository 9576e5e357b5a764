"""ONNX Runtime's GroupQueryAttention.

Each sequence of a batch has its own length, and fills its cache from the start. So the new keys go
at an offset that differs by sequence, into a cache that either grows or keeps its size.
"""

from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from trtsub.converters.attention.kv_cache import appended
from trtsub.converters.attention.onnx_attention import by_head, repeated, side_by_side
from trtsub.converters.attention.rotary import rotated
from trtsub.converters.base import Converter
from trtsub.converters.surgery import Decline, Results, Rewrite, optional

_UNCOVERED_INPUTS = {
    12: "a quantized cache",
    13: "a quantized cache",
    14: "q_norm_weight without k_norm_weight",
    15: "k_norm_weight without q_norm_weight",
    16: "query_seqlens, which leaves padded rows unspecified",
}


@dataclass(frozen=True)
class _Indices:
    """Positions in each sequence, as int64 that broadcasts to [batch, 1, queries, keys]."""

    lengths: gs.Tensor
    queries: gs.Tensor
    keys: gs.Tensor


class GroupQueryAttention(Converter):
    """Spells it out, with rotary angles, windows, softcap, biases, sinks and packed inputs."""

    ops = ("com.microsoft::GroupQueryAttention",)

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        _decline_the_uncovered(node)
        past_k, past_v = optional(node.inputs, 3), optional(node.inputs, 4)
        last, total = node.inputs[5:7]
        q, k, v, depth = _heads(graph, node)
        total = graph.cast(graph.op("Reshape", total, []), np.int64)
        capacity = (
            graph.size(k, 2) if past_k is None else graph.op("Max", total, graph.size(past_k, 2))
        )
        lengths = graph.op("Add", graph.op("Reshape", graph.cast(last, np.int64), [-1, 1, 1, 1]), 1)
        steps = graph.op("Unsqueeze", graph.op("Range", 0, graph.size(q, 2), 1), [1])
        queries = graph.op("Add", _earlier(graph, lengths, total, q), steps)
        indices = _Indices(lengths, queries, graph.op("Range", 0, capacity, 1))
        if node.attrs.get("do_rotary") == 1:
            positions = _positions(graph, node, queries, steps, total)
            q, k = (_turned(graph, node, each, positions, depth) for each in (q, k))
        if past_k is not None and past_v is not None:
            kept = _earlier(graph, lengths, total, k)
            if optional(node.inputs, 1) is not None and graph.shape(node.inputs[1])[1] == 0:
                # With no new keys the cache may be empty, and TensorRT cannot gather from that.
                k, v = (graph.op("Pad", each, [0, 0, 0, 0, 0, 0, 1, 0]) for each in (k, v))
            k, v = (
                appended(graph, *pair, kept, indices.keys) for pair in ((past_k, k), (past_v, v))
            )
        return side_by_side(graph, _attend(graph, node, q, k, v, indices, depth)), k, v


def _decline_the_uncovered(node: gs.Node) -> None:
    for position, what in _UNCOVERED_INPUTS.items():
        if optional(node.inputs, position) is not None:
            raise Decline(f"it does not cover {what}")
    if node.attrs.get("sliding_window_cache"):
        raise Decline("it does not cover sliding_window_cache without the option context")
    if {node.attrs.get(f"{each}_quant_type", "NONE") for each in "kv"} != {"NONE"}:
        raise Decline("it does not cover a quantized cache")
    if optional(node.outputs, 3) is not None:
        raise Decline("it does not cover the qk output")


def _heads(graph: Rewrite, node: gs.Node) -> tuple[gs.Tensor, gs.Tensor, gs.Tensor, int]:
    """The queries, keys and values as [batch, heads, length, depth], and that depth."""
    counts = [node.attrs[name] for name in ("num_heads", "kv_num_heads", "kv_num_heads")]
    width = graph.fixed(node.inputs[0], 2)
    if optional(node.inputs, 1) is None:
        packed = by_head(graph, node.inputs[0], sum(counts))
        q, k, v = graph.node("Split", packed, counts, axis=1, outputs=3)
        return q, k, v, width // sum(counts)
    q, k, v = (by_head(graph, *pair) for pair in zip(node.inputs[:3], counts, strict=True))
    return q, k, v, width // counts[0]


def _earlier(graph: Rewrite, lengths: gs.Tensor, total: gs.Tensor, new: gs.Tensor) -> gs.Tensor:
    """How many tokens come before `new`. None do in a first prompt, which may be padded."""
    count = graph.size(new, 2)
    return graph.op("Where", graph.op("Equal", total, count), 0, graph.op("Sub", lengths, count))


def _positions(
    graph: Rewrite, node: gs.Node, queries: gs.Tensor, steps: gs.Tensor, total: gs.Tensor
) -> gs.Tensor:
    """The rows of the rotary tables, as [batch, 1, length]."""
    if (given := optional(node.inputs, 9)) is not None:
        given = graph.op("Unsqueeze", given, [1, 3])
        # In a first prompt, ONNX Runtime counts every sequence on from the very first id.
        first = graph.op("Slice", given, [0, 0], [1, 1], [0, 2])
        is_prompt = graph.op("Equal", total, graph.size(node.inputs[0], 1))
        queries = graph.op("Where", is_prompt, graph.op("Add", first, steps), given)
    return graph.op("Squeeze", queries, [3])


def _turned(
    graph: Rewrite, node: gs.Node, heads: gs.Tensor, positions: gs.Tensor, depth: int
) -> gs.Tensor:
    # A layer that shares another's cache has no new keys.
    positions = graph.op("Slice", positions, [0], graph.op("Shape", heads, start=2, end=3), [2])
    cos, sin = (graph.op("Gather", table, positions) for table in node.inputs[7:9])
    turned = 2 * graph.fixed(node.inputs[7], 1)
    return rotated(graph, heads, cos, sin, turned, depth, node.attrs.get("rotary_interleaved") == 1)


def _attend(
    graph: Rewrite,
    node: gs.Node,
    q: gs.Tensor,
    k: gs.Tensor,
    v: gs.Tensor,
    indices: _Indices,
    depth: int,
) -> gs.Tensor:
    number, mask = node.inputs[0].dtype.type, _mask(graph, node, indices)
    bias, sinks = optional(node.inputs, 10), optional(node.inputs, 11)
    if _has_sink(node):
        # A sink is the score of one more key, whose value is zero. In this form it fuses.
        k, v = (graph.op("Pad", each, [0, 0, 0, 0, 0, 0, 1, 0]) for each in (k, v))
        mask = graph.op("Pad", mask, [0, 0, 0, 0, 0, 0, 0, 1])
    if sinks is not None:
        columns = graph.op("Range", 0, graph.size(k, 2), 1)
        is_sink = graph.op("Equal", columns, graph.size(indices.keys, 0))
        mask = graph.op("Where", is_sink, graph.op("Reshape", sinks, [-1, 1, 1]), mask)
    # Scaling comes first, because the product alone may overflow 16 bits.
    scaled = graph.op("Mul", q, number(node.attrs.get("scale") or depth**-0.5))
    keys = graph.op("Transpose", repeated(graph, k, q), perm=[0, 1, 3, 2])
    scores = graph.op("MatMul", scaled, keys)
    if (cap := number(node.attrs.get("softcap", 0))) > 0:
        scores = graph.op("Mul", graph.op("Tanh", graph.op("Div", scores, cap)), cap)
    weights = graph.op("Softmax", graph.op("Add", scores, mask), axis=-1)
    if _is_tiled(node) and (bias is not None or node.attrs.get("local_window_size", -1) >= 0):
        # A query may then see no key at all, and its result is zero.
        weights = graph.op("Where", graph.op("IsNaN", weights), number(0), weights)
    return graph.op("MatMul", weights, repeated(graph, v, q))


def _mask(graph: Rewrite, node: gs.Node, indices: _Indices) -> gs.Tensor:
    """What is added to the scores."""
    seen = graph.op("Less", indices.keys, indices.lengths)
    queries = indices.queries
    if not _is_tiled(node):
        queries = graph.op("Min", queries, graph.op("Sub", indices.lengths, 1))
    behind = graph.op("Sub", queries, indices.keys)
    if node.attrs.get("causal", 1):
        seen = graph.op("And", seen, graph.op("GreaterOrEqual", behind, 0))
    if (window := node.attrs.get("local_window_size", -1)) >= 0:
        seen = graph.op("And", seen, graph.op("Less", behind, window))
    number, bias = node.inputs[0].dtype.type, optional(node.inputs, 10)
    if bias is not None:
        # The cache may be longer. What lies past the bias is never seen.
        last = graph.op("Sub", graph.size(bias, 3), 1)
        bias = graph.op("Gather", bias, graph.op("Min", indices.keys, last), axis=3)
    return graph.op("Where", seen, number(0) if bias is None else bias, number(-np.inf))


def _has_sink(node: gs.Node) -> bool:
    return optional(node.inputs, 11) is not None or node.attrs.get("smooth_softmax") == 1


def _is_tiled(node: gs.Node) -> bool:
    """Which of its two kernels ONNX Runtime 1.32 takes. They differ in the rows that are padding.

    In the tiled one the window slides on past a sequence's end, and in the other it stops there.
    """
    is_plain = not (_has_sink(node) or node.attrs.get("softcap"))
    return is_plain and bool(node.inputs[0].dtype == np.float32)
