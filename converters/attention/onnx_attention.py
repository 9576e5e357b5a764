from collections.abc import Sequence

import numpy as np
import onnx_graphsurgeon as gs

from trtsub.converters.base import Converter
from trtsub.converters.surgery import Decline, Operand, Results, Rewrite, optional
from trtsub.ir.index import Graph, Node


class OnnxAttention(Converter):
    """ONNX's Attention, spelled out. TensorRT-RTX 1.7 makes more kernels of the op itself."""

    ops = ("Attention",)

    def claim(self, node: Node, graph: Graph) -> Sequence[Node] | None:
        return None if node.domain else ()

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        q, k, v = node.inputs[:3]
        mask, *past, lengths = (optional(node.inputs, n) for n in range(3, 7))
        if (
            lengths is not None
            or optional(node.outputs, 3) is not None
            or node.attrs.get("softcap")
        ):
            raise Decline("it does not cover nonpad_kv_seqlen, softcap, or the qk output")
        attrs, number, is_flat = node.attrs, q.dtype.type, graph.rank(q) == 3
        if is_flat:
            counts = attrs["q_num_heads"], attrs["kv_num_heads"], attrs["kv_num_heads"]
            q, k, v = (by_head(graph, *pair) for pair in zip((q, k, v), counts, strict=True))
        earlier = 0 if past[0] is None else graph.size(past[0], 2)
        if past[0] is not None:
            k, v = (graph.op("Concat", *pair, axis=2) for pair in zip(past, (k, v), strict=True))
        keys = graph.op("Transpose", repeated(graph, k, q), perm=[0, 1, 3, 2])
        # Scaling comes first, because the product alone may overflow 16 bits.
        if "scale" in attrs:
            scaled = graph.op("Mul", q, number(attrs["scale"]))
        else:
            scaled = graph.op("Div", q, graph.op("Sqrt", graph.cast(graph.size(q, 3), number)))
        scores = graph.op("MatMul", scaled, keys)
        left, right = (attrs.get(f"{side}_window_size", -1) for side in ("left", "right"))
        seen = window(graph, q, k, earlier, left, 0 if attrs.get("is_causal") == 1 else right)
        weights = graph.op("Softmax", _masked(graph, scores, mask, seen, number), axis=-1)
        if mask is not None or left >= 0:
            weights = graph.op("Where", graph.op("IsNaN", weights), number(0), weights)
        y = graph.op("MatMul", weights, repeated(graph, v, q))
        return side_by_side(graph, y) if is_flat else y, k, v


def by_head(graph: Rewrite, tensor: gs.Tensor, heads: int) -> gs.Tensor:
    """[batch, length, width] as [batch, heads, length, depth]."""
    width = tensor.shape[-1] if tensor.shape else None
    split = graph.op("Reshape", tensor, [0, 0, heads, width // heads if width else -1])
    return graph.op("Transpose", split, perm=[0, 2, 1, 3])


def side_by_side(graph: Rewrite, tensor: gs.Tensor) -> gs.Tensor:
    return graph.op("Reshape", graph.op("Transpose", tensor, perm=[0, 2, 1, 3]), [0, 0, -1])


def repeated(graph: Rewrite, shared: gs.Tensor, q: gs.Tensor) -> gs.Tensor:
    """Each head of the keys or values, once for each head of the queries that shares it."""
    heads = graph.op("Shape", q, start=1, end=2)
    times = graph.op("Div", heads, graph.op("Shape", shared, start=1, end=2))
    grouped = graph.op("Unsqueeze", shared, [2])
    copies = graph.op("Expand", grouped, graph.op("Concat", times, [1, 1], axis=0))
    shape = graph.op("Shape", shared, end=1), heads, graph.op("Shape", shared, start=2)
    return graph.op("Reshape", copies, graph.op("Concat", *shape, axis=0))


def window(
    graph: Rewrite, q: gs.Tensor, k: gs.Tensor, earlier: Operand, left: int, right: int
) -> gs.Tensor | None:
    """Which keys each query sees, or None for all. A negative side has no limit."""
    columns = graph.op("Range", 0, graph.size(k, 2), 1)
    rows = graph.op("Add", graph.op("Range", 0, graph.size(q, 2), 1), earlier)
    ahead = graph.op("Sub", columns, graph.op("Unsqueeze", rows, [1]))
    limits = [graph.op("LessOrEqual", ahead, right)] if right >= 0 else []
    limits += [graph.op("GreaterOrEqual", ahead, -left)] if left >= 0 else []
    return graph.op("And", *limits) if len(limits) == 2 else next(iter(limits), None)


def _masked(
    graph: Rewrite,
    scores: gs.Tensor,
    mask: gs.Tensor | None,
    seen: gs.Tensor | None,
    number: type[np.floating],
) -> gs.Tensor:
    added = None
    if mask is not None and mask.dtype != np.bool_:
        # ONNX Runtime takes the lowest number for -inf.
        added = graph.cast(mask, number)
        mask = graph.op("Greater", added, number(np.finfo(number).min))
    if mask is not None:
        seen = mask if seen is None else graph.op("And", mask, seen)
    if added is not None:
        return graph.op("Add", scores, graph.op("Where", seen, added, number(-np.inf)))
    return scores if seen is None else graph.op("Where", seen, scores, number(-np.inf))
