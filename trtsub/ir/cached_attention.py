"""`trtsub::CachedAttention`, the one op of our own: attention over a decoder's cache.

It computes what ONNX's Attention does with an additive mask. It exists only between the passes of
a compile, so no backend and no stored model ever has it.
"""

from dataclasses import replace

from onnx import TypeProto, defs, helper
from onnx.shape_inference import InferenceContext

from trtsub.ir.index import Graph, Node

DOMAIN, NAME = "trtsub", "CachedAttention"
CACHED_ATTENTION = f"{DOMAIN}::{NAME}"
# The first opset that has ONNX's Attention.
OPSET = 23


def _infer(context: InferenceContext) -> None:
    """The result is shaped like the queries, with the depth of the values."""
    queries, values = (context.get_input_type(n) or TypeProto() for n in (0, 2))
    result = TypeProto()
    result.tensor_type.elem_type = queries.tensor_type.elem_type
    dims = [*queries.tensor_type.shape.dim[:3], *values.tensor_type.shape.dim[3:]]
    if len(dims) == 4:
        result.tensor_type.shape.dim.extend(dims)
    context.set_output_type(0, result)


_Schema = defs.OpSchema
SCHEMA = _Schema(
    NAME,
    DOMAIN,
    1,
    inputs=[_Schema.FormalParameter(each, "T") for each in ("queries", "keys", "values", "mask")],
    outputs=[_Schema.FormalParameter("y", "T")],
    type_constraints=[
        ("T", [f"tensor({each})" for each in ("bfloat16", "double", "float", "float16")], "")
    ],
    attributes=[
        _Schema.Attribute("scale", _Schema.AttrType.FLOAT),
        _Schema.Attribute(
            "by_lengths",
            _Schema.AttrType.INT,
            "If 1, each row's length may take the place of a mask that is only causal.",
            required=False,
        ),
    ],
)
SCHEMA.set_type_and_shape_inference_function(_infer)


def cached_attentions(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.qualified_op == CACHED_ATTENTION]


def as_onnx_attention(node: Node) -> Node:
    scale = node.attrs["scale"]
    proto = helper.make_node("Attention", node.inputs, node.outputs, node.name, scale=scale)
    proto.metadata_props.extend(node.proto.metadata_props)
    return Node(proto, node.opset)


def in_standard_onnx(graph: Graph) -> Graph:
    """The graph as ONNX Runtime can run it."""
    ours = {node: as_onnx_attention(node) for node in cached_attentions(graph)}
    return replace(graph, nodes=tuple(ours.get(node, node) for node in graph.nodes))
