"""ONNX Runtime's attention ops, as the MatMul, Softmax, MatMul that TensorRT fuses again."""

import numpy as np
import onnx_graphsurgeon as gs

from trtsub.converters.attention.onnx_attention import by_head, side_by_side
from trtsub.converters.base import Converter
from trtsub.converters.surgery import Decline, Operand, Results, Rewrite, optional


class Attention(Converter):
    """ONNX Runtime's Attention, with masks, biases and a cache, but no shared cache buffer."""

    ops = ("com.microsoft::Attention",)

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        for attribute in "do_rotary", "past_present_share_buffer":
            if node.attrs.get(attribute):
                raise Decline(f"it does not cover {attribute}")
        x, weights = node.inputs[:2]
        bias, mask, past, extra = (optional(node.inputs, n) for n in range(2, 6))
        sizes = node.attrs.get("qkv_hidden_sizes") or [graph.fixed(weights, 1) // 3] * 3
        heads = node.attrs["num_heads"]
        packed = graph.op("MatMul", x, weights)
        packed = packed if bias is None else graph.op("Add", packed, bias)
        parts = graph.node("Split", packed, sizes, axis=2, outputs=3)
        q, k, v = (by_head(graph, part, heads) for part in parts)
        earlier = 0 if past is None else graph.size(past, 3)
        if past is not None:
            k, v = (
                graph.op("Concat", graph.op("Gather", past, index), new, axis=2)
                for index, new in enumerate((k, v))
            )
        y = _attend(graph, node, q, k, v, mask, extra, sizes[0] // heads, earlier)
        if optional(node.outputs, 1) is None:
            return y
        return y, graph.op("Concat", *(graph.op("Unsqueeze", each, [0]) for each in (k, v)), axis=0)


class MultiHeadAttention(Converter):
    """ONNX Runtime's MultiHeadAttention, with masks, biases and a cache."""

    ops = ("com.microsoft::MultiHeadAttention",)

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        query = node.inputs[0]
        key, value, bias, mask, extra, *past = (optional(node.inputs, n) for n in range(1, 8))
        if key is None or value is None:
            raise Decline("it does not cover a packed query, key and value")
        if any(tensor.name for tensor in (*node.inputs[8:], *node.outputs[3:])):
            raise Decline("it does not cover a shared cache buffer, or the qk output")
        if past[0] is not None and any(optional(node.outputs, n) is None for n in (1, 2)):
            raise Decline("it does not cover a past without a present, which ONNX Runtime ignores")
        heads, width = node.attrs["num_heads"], graph.fixed(query, 2)

        def prepared(tensor: gs.Tensor, start: int) -> gs.Tensor:
            if graph.rank(tensor) == 4:
                return tensor
            size = graph.fixed(tensor, 2)
            if bias is not None:
                tensor = graph.op("Add", tensor, graph.op("Slice", bias, [start], [start + size]))
            return by_head(graph, tensor, heads)

        q, k, v = (prepared(each, n * width) for n, each in enumerate((query, key, value)))
        earlier = 0 if past[0] is None else graph.size(past[0], 2)
        if past[0] is not None:
            k, v = (graph.op("Concat", *pair, axis=2) for pair in zip(past, (k, v), strict=True))
        return _attend(graph, node, q, k, v, mask, extra, width // heads, earlier), k, v


def _attend(
    graph: Rewrite,
    node: gs.Node,
    q: gs.Tensor,
    k: gs.Tensor,
    v: gs.Tensor,
    mask: gs.Tensor | None,
    extra: gs.Tensor | None,
    depth: int,
    earlier: Operand,
) -> gs.Tensor:
    """q, k and v are [batch, heads, length, depth]. `earlier` keys come from the cache."""
    number = node.inputs[0].dtype.type
    scores = graph.op("MatMul", q, graph.op("Transpose", k, perm=[0, 1, 3, 2]))
    scores = graph.op("Mul", scores, number(node.attrs.get("scale") or depth**-0.5))
    queries, keys = graph.size(q, 2), graph.size(k, 2)
    columns = graph.op("Range", 0, keys, 1)
    if extra is not None:
        scores = graph.op("Add", scores, extra)
    if mask is not None:
        fill, lowest = node.attrs.get("mask_filter_value", -1e4), np.finfo(number).min
        kept = _kept(graph, mask, node.inputs[0], columns)
        if fill <= np.finfo(np.float32).min:
            # It swamps any score. Where it is the causal mask's number too, a row that is all mask
            # weighs the later keys like the earlier ones.
            scores = graph.op("Where", kept, scores, lowest if np.isfinite(fill) else number(fill))
        else:
            penalty = number(max(fill, float(lowest) / 2))
            scores = graph.op("Add", scores, graph.op("Where", kept, number(0), penalty))
    if node.attrs.get("unidirectional") == 1:
        rows = graph.op("Range", 0, queries, 1)
        # ONNX Runtime lets the last query see every key, however many there are.
        is_last = graph.op("Equal", rows, graph.op("Sub", queries, 1))
        rows = graph.op("Where", is_last, keys, graph.op("Add", rows, earlier))
        seen = graph.op("LessOrEqual", columns, graph.op("Unsqueeze", rows, [1]))
        scores = graph.op("Where", seen, scores, number(np.finfo(number).min))
    return side_by_side(graph, graph.op("MatMul", graph.op("Softmax", scores, axis=-1), v))


def _kept(graph: Rewrite, mask: gs.Tensor, x: gs.Tensor, columns: gs.Tensor) -> gs.Tensor:
    rank = graph.rank(mask)
    if rank in (2, 3):
        return graph.op("Unsqueeze", graph.op("Greater", mask, np.int32(0)), [1, 2][: 4 - rank])
    if rank != 1 or len({graph.shape(mask)[0], graph.shape(x)[0]} - {None}) > 1:
        raise Decline(f"it does not cover a mask of shape {mask.shape}")
    # One length for each sequence. Should there be more at run time, this fails, and falls back.
    shape = graph.op("Concat", graph.op("Shape", x, end=1), [1, 1, 1], axis=0)
    return graph.op("Less", columns, graph.op("Reshape", graph.cast(mask, np.int64), shape))
