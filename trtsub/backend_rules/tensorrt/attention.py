"""TensorRT's own op for attention, which can do two things that ONNX's cannot there.

It can stop at each sequence's length, and it builds even where TensorRT has no fused kernel.
"""

import onnx

from trtsub.backend_rules.base import OwnAttention

# TensorRT's parser knows the op and ignores these definitions. Everything else runs them.
_HEAD = """<domain: "trt", overload: "{}", opset_import: ["": 24]>
    TRT_Attention <query_form, kv_form, causal_kind, TRT_decomposable> """
_BY_MASK = "(q, k, v, mask) => (y) { y = Attention <scale = 1.0> (q, k, v, mask) }"
_BY_LENGTHS = """(q, k, v, mask, query_lengths, lengths) => (y) {
    zero = Constant <value_int = 0> ()
    one = Constant <value_int = 1> ()
    two = Constant <value_int = 2> ()
    q_shape = Shape(q)
    k_shape = Shape(k)
    new = Gather(q_shape, two)
    room = Gather(k_shape, two)
    slots = Range(zero, room, one)
    steps = Range(zero, new, one)
    last_axis = Constant <value_ints = [1]> ()
    rows = Unsqueeze(steps, last_axis)
    totals = Cast <to = 7> (lengths)
    pasts = Sub(totals, new)
    other_axes = Constant <value_ints = [1, 2, 3]> ()
    starts = Unsqueeze(pasts, other_axes)
    positions = Add(starts, rows)
    seen = LessOrEqual(slots, positions)
    y = Attention <scale = 1.0> (q, k, v, seen)
}"""
_LAYOUT: dict[str, int | str] = {
    "query_form": "padded_bhnd",
    "kv_form": "padded_bhnd",
    "TRT_decomposable": 1,
}

# Beside a mask, TensorRT-RTX 1.7 drops the lengths, so an attention has one or the other.
ATTENTION = OwnAttention(
    by_mask=onnx.parser.parse_function(_HEAD.format("mask") + _BY_MASK),
    mask_attributes=_LAYOUT | {"causal_kind": "none"},
    by_lengths=onnx.parser.parse_function(_HEAD.format("lengths") + _BY_LENGTHS),
    lengths_attributes=_LAYOUT | {"causal_kind": "lower_right"},
    # With lengths, TensorRT-RTX 1.7 fails to build a prompt whose heads have other sizes.
    depth_multiple=8,
)
