"""TensorRT's own op for causal attention that stops at each sequence's length."""

import onnx

from trtsub.backend_rules.base import CausalAttention

# TensorRT's parser knows the op and ignores this definition. Everything else runs the definition.
_DEFINITION = """
<domain: "trt", opset_import: ["": 24]>
TRT_Attention <query_form, kv_form, causal_kind, TRT_decomposable>
    (q, k, v, mask, query_lengths, lengths) => (y) {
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

# Its parser drops the lengths of ONNX's own Attention. And beside a mask, TensorRT-RTX 1.7 drops
# those of this op too.
BY_LENGTHS = CausalAttention(
    definition=onnx.parser.parse_function(_DEFINITION),
    attributes={
        "query_form": "padded_bhnd",
        "kv_form": "padded_bhnd",
        "causal_kind": "lower_right",
        "TRT_decomposable": 1,
    },
    # TensorRT-RTX 1.7 fails to build it for a prompt with heads of other sizes.
    depth_multiple=8,
)
