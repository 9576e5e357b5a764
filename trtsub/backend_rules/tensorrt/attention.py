"""TensorRT's own op for attention, and the limits of its fused kernels.

That op can do two things that ONNX's cannot there. It can stop at each sequence's length, and it
builds even where TensorRT has no fused kernel.
"""

from dataclasses import replace
from typing import Any

import onnx

from trtsub.analysis.work import Typical
from trtsub.backend_rules.base import OwnAttention
from trtsub.ir.index import Graph
from trtsub.passes.tuning.attention import AttentionPattern

_LARGEST_HEAD = 256

# TensorRT's parser knows the op and ignores these definitions. Everything else runs them.
_HEAD = """<domain: "trt", overload: "{}", opset_import: ["": 24]>
    TRT_Attention <query_form, kv_form, causal_kind, TRT_decomposable> """
_BY_MASK = "(q, k, v, mask) => (y) { y = Attention <scale = 1.0> (q, k, v, mask) }"
# For each query, the keys that it sees.
_SEEN = """
    zero = Constant <value_int = 0> ()
    one = Constant <value_int = 1> ()
    two = Constant <value_int = 2> ()
    q_shape = Shape(q)
    k_shape = Shape(k)
    new = Gather(q_shape, two)
    capacity = Gather(k_shape, two)
    slots = Range(zero, capacity, one)
    steps = Range(zero, new, one)
    last_axis = Constant <value_ints = [1]> ()
    rows = Unsqueeze(steps, last_axis)
    totals = Cast <to = 7> (lengths)
    pasts = Sub(totals, new)
    other_axes = Constant <value_ints = [1, 2, 3]> ()
    starts = Unsqueeze(pasts, other_axes)
    positions = Add(starts, rows)
    seen = LessOrEqual(slots, positions)
"""
_BY_LENGTHS = f"""(q, k, v, mask, query_lengths, lengths) => (y) {{
    {_SEEN} y = Attention <scale = 1.0> (q, k, v, seen)
}}"""
_MASK_OF_LENGTHS = f"""<domain: "trt"> mask_of_lengths (q, k, lengths) => (mask) {{
    {_SEEN}
    open = Constant <value_float = 0.0> ()
    closed = Constant <value_float = -inf> ()
    wide = Where(seen, open, closed)
    mask = CastLike(wide, q)
}}"""
_LAYOUT: dict[str, int | str] = {
    "query_form": "padded_bhnd",
    "kv_form": "padded_bhnd",
    "TRT_decomposable": 1,
}


def _with_masks(model: onnx.ModelProto) -> onnx.ModelProto | None:
    """The engine keeps its inputs, and makes the masks from the lengths itself."""
    if not any(node.overload == "lengths" for node in model.graph.node):
        return None
    masked, nodes = onnx.ModelProto(), []
    masked.CopyFrom(model)
    for node in model.graph.node:
        if node.overload != "lengths":
            nodes.append(node)
            continue
        (queries, keys, values), own = node.input[:3], f"{node.name}/masking/"
        given = {"q": queries, "k": keys, "lengths": node.input[5]}
        for each in onnx.parser.parse_function(_MASK_OF_LENGTHS).node:
            each.input[:] = [given.get(name, own + name) for name in each.input]
            each.name = each.output[0] = own + each.output[0]
            nodes.append(each)
        inputs = queries, keys, values, f"{own}mask"
        where = {"name": node.name, "domain": node.domain, "overload": "mask"}
        attributes: dict[str, Any] = {**where, **ATTENTION.mask_attributes}
        nodes.append(onnx.helper.make_node(node.op_type, inputs, node.output, **attributes))
        nodes[-1].metadata_props.extend(node.metadata_props)
    del masked.graph.node[:], masked.functions[:]
    masked.graph.node.extend(nodes)
    masked.functions.append(ATTENTION.by_mask)
    masked.functions[0].opset_import[0].version = model.opset_import[0].version
    return masked


# Beside a mask, TensorRT-RTX 1.7 drops the lengths, so an attention has one or the other.
ATTENTION = OwnAttention(
    by_mask=onnx.parser.parse_function(_HEAD.format("mask") + _BY_MASK),
    mask_attributes=_LAYOUT | {"causal_kind": "none"},
    by_lengths=onnx.parser.parse_function(_HEAD.format("lengths") + _BY_LENGTHS),
    lengths_attributes=_LAYOUT | {"causal_kind": "lower_right"},
    # With lengths, TensorRT-RTX 1.7 fails to build a prompt whose heads have other sizes.
    depth_multiple=8,
    with_masks=_with_masks,
)
# With lengths, TensorRT 11.1 and 11.2 fail to build in fp16, and attend to empty rows in bf16.
STANDARD_ATTENTION = replace(ATTENTION, takes_lengths=False)


def why_unfused(attention: AttentionPattern, graph: Graph, typical: Typical) -> str:
    """What is known to keep TensorRT-RTX 1.7 from fusing it."""
    first, last = attention.products
    queries, values = (
        graph.tensor(name).dims or typical(name).shape or graph.tensor(name).shape or ()
        for name in (first.inputs[0], last.inputs[1])
    )
    if (depth := max(each[-1] or 0 for each in (queries, values, (0,)) if each)) > _LARGEST_HEAD:
        return f"Its head has {depth} channels, and TensorRT-RTX fuses at most {_LARGEST_HEAD}."
    if any(node.op == "Tanh" for node, _ in attention.steps):
        return "A Tanh caps its scores, which TensorRT-RTX does not fuse."
    if len(queries) > 4:
        return f"Its queries have {len(queries)} axes, and TensorRT-RTX fuses at most 4."
    if len(queries) > 2 and {*queries[:-2]} == {1}:
        return "It has one head and a batch of one, which TensorRT-RTX does not fuse."
    if attention.softmax.outputs[0] in graph.outputs:
        return "Its weights are an output, and a fused kernel never stores them."
    if any(each.op == "Mul" for each in graph.readers(attention.softmax.outputs[0])):
        return "Its weights are multiplied after the Softmax, which TensorRT-RTX does not fuse."
    return ""
