"""The attributes, inputs and outputs that the built-in converters were written for.

ONNX Runtime adds to its own ops without a new version, and ONNX does with one. A converter would
overlook such an addition, and compute something else. So a node that uses one is declined.
"""

from typing import NamedTuple

from onnx import defs

from trtsub.converters.surgery import Decline
from trtsub.ir.index import Node
from trtsub.ir.opsets import schema_of

# The newest opset of each of ONNX's domains whose schemas the converters are tested against.
KNOWN_OPSETS = {"": 27, "ai.onnx.ml": 5}


class Form(NamedTuple):
    # Each is honoured or declined. They are separated by spaces.
    attributes: str
    # How many of each the op may have.
    inputs: int
    outputs: int = 1


_WINDOW = "auto_pad kernel_shape pads strides"
_ATTENTION = "mask_filter_value num_heads scale unidirectional"
_PLUGIN = "plugin_namespace plugin_version"
_GROUP_NORM = "activation channels_last epsilon groups"
_ROTARY = "interleaved is_packed_batching num_heads rotary_embedding_dim scale"
_EXPERTS = """activation_alpha activation_beta activation_type k normalize_routing_weights
    swiglu_fusion swiglu_limit swiglu_limit_after_activation use_sparse_mixer"""
_ANY_NUMBER = 2**31
# The ops of these domains have the names of others, and lay their tensors out in another way.
_OTHER_LAYOUTS = "com.microsoft.nchwc", "com.ms.internal"
_BATCHED_NMS = Form(
    f"""{_PLUGIN} backgroundLabelId caffeSemantics clipBoxes iouThreshold isNormalized keepTopK
    numClasses scoreBits scoreThreshold shareLocation topK""",
    2,
    4,
)
# The ops that ONNX has no schema for, by their names alone, since exporters vary the domain.
KNOWN_FORMS = {
    "Attention": Form(
        f"{_ATTENTION} do_rotary past_present_share_buffer qkv_hidden_sizes rotary_embedding_dim",
        7,
        2,
    ),
    "BatchedNMSDynamic_TRT": _BATCHED_NMS,
    "BatchedNMS_TRT": _BATCHED_NMS,
    "BiasAdd": Form("", 3),
    "BiasGelu": Form("", 2),
    "BiasSplitGelu": Form("", 2),
    "CausalConvWithState": Form(
        """activation channels_last dilation input_channel_offset input_channels ndim
        state_channels_last state_length state_update_capacity state_window""",
        4,
        3,
    ),
    "DequantizeLinear": Form("axis", 3),
    "DynamicQuantizeLSTM": Form(
        "activation_alpha activation_beta activations clip direction hidden_size input_forget",
        12,
        3,
    ),
    "DynamicQuantizeMatMul": Form("", 5),
    "EfficientNMS_TRT": Form(
        f"""{_PLUGIN} background_class box_coding class_agnostic iou_threshold max_output_boxes
        score_activation score_threshold""",
        3,
        4,
    ),
    "EmbedLayerNormalization": Form("epsilon mask_index_type", 9, 3),
    "FastGelu": Form("", 2),
    "FusedConv": Form(f"{_WINDOW} activation activation_params dilations group", 4),
    "FusedGemm": Form(
        "activation activation_alpha activation_beta activation_gamma alpha beta transA transB", 3
    ),
    "FusedMatMul": Form("alpha transA transB transBatchA transBatchB", 2),
    "GatedAdd": Form("", 4),
    "GatedRMSNorm": Form("activation epsilon", 3),
    "GatherBlockQuantized": Form("bits block_size gather_axis quantize_axis", 4),
    "Gelu": Form("", 1),
    "GroupNorm": Form(_GROUP_NORM, 3),
    "GroupQueryAttention": Form(
        """causal do_rotary k_norm_epsilon k_quant_type kv_cache_bit_width kv_num_heads
        local_window_size num_heads q_norm_epsilon qk_norm_epsilon qk_output rotary_interleaved
        scale sliding_window_cache smooth_softmax softcap v_quant_type""",
        17,
        4,
    ),
    "LinearAttention": Form(
        "chunk_size kv_num_heads q_num_heads scale state_window update_rule", 6, 2
    ),
    "LinearAttentionGate": Form("", 4, 2),
    "MRotaryEmbedding": Form(f"{_ROTARY} mrope_layout mrope_section", 4),
    "MatMulBnb4": Form("K N block_size quant_type training_mode transB", 3),
    "MatMulIntegerToFloat": Form("", 7),
    "MatMulNBits": Form("K N accuracy_level bits block_size weight_prepacked", 6),
    "MoE": Form(_EXPERTS, 8),
    "MultiHeadAttention": Form(_ATTENTION, 10, 4),
    "NhwcConv": Form(f"{_WINDOW} dilations group", 3),
    "QAttention": Form(f"{_ATTENTION} do_rotary past_present_share_buffer", 9, 2),
    "QGemm": Form("alpha transA transB", 9),
    "QLinearAdd": Form("", 8),
    "QLinearAveragePool": Form(f"{_WINDOW} ceil_mode channels_last count_include_pad", 5),
    "QLinearConcat": Form("axis", _ANY_NUMBER),
    "QLinearConv": Form(f"{_WINDOW} channels_last dilations group", 9),
    "QLinearGlobalAveragePool": Form("channels_last", 5),
    "QLinearLeakyRelu": Form("alpha", 5),
    "QLinearMul": Form("", 8),
    "QLinearSigmoid": Form("", 5),
    "QLinearSoftmax": Form("axis opset", 5),
    "QMoE": Form(
        f"""{_EXPERTS} accuracy_level block_size expert_weight_bits fc1_expert_weight_bits
        fc2_expert_weight_bits fc3_expert_weight_bits quant_type weights_prepacked""",
        15,
    ),
    "QuantizeLinear": Form("axis", 3),
    "QuickGelu": Form("alpha", 1),
    "RotaryEmbedding": Form(_ROTARY, 4),
    "SimplifiedLayerNormalization": Form("axis epsilon stash_type", 2, 2),
    "SkipGroupNorm": Form(_GROUP_NORM, 5, 2),
    "SkipLayerNormalization": Form("epsilon", 5, 4),
    "SkipSimplifiedLayerNormalization": Form("epsilon", 4, 4),
    "TRT_FP8DequantizeLinear": Form("axis", 2),
    "TRT_FP8QuantizeLinear": Form("axis", 2),
    "TRT_INT4DequantizeLinear": Form("axis block_size", 2),
    "TRT_INT4QuantizeLinear": Form("axis block_size", 2),
    "TransposeMatMul": Form("alpha transA transB", 2),
} | {
    f"com.microsoft.nchwc::{op}": form
    for op, form in {
        "AveragePool": Form(f"{_WINDOW} ceil_mode count_include_pad dilations", 1),
        "Conv": Form(f"{_WINDOW} activation activation_params dilations group", 4),
        "GlobalAveragePool": Form("", 1),
        "GlobalMaxPool": Form("", 1),
        "MaxPool": Form(f"{_WINDOW} ceil_mode dilations storage_order", 1),
        "ReorderInput": Form("channels_last", 1),
        "ReorderOutput": Form("channels channels_last", 1),
        "Upsample": Form("coordinate_transformation_mode mode scales", 1),
    }.items()
}


def known_form(node: Node) -> Form | None:
    """None for an op that only shares its name with one that has a converter."""
    if schema_of(node) is None:
        has_own_layout = node.domain.startswith(_OTHER_LAYOUTS)
        return KNOWN_FORMS.get(node.qualified_op if has_own_layout else node.op)
    opset = min(node.opset, KNOWN_OPSETS.get(node.domain, node.opset))
    if not defs.has(node.op, opset, node.domain):
        return None
    schema = defs.get_schema(node.op, opset, node.domain)
    return Form(" ".join(schema.attributes), schema.max_input, schema.max_output)


def decline_the_unknown(node: Node, form: Form) -> None:
    if unknown := sorted(node.attrs.keys() - {*form.attributes.split()}):
        raise Decline(f"it does not know the attribute {unknown[0]}")
    for kind, names, most in (
        ("input", node.inputs, form.inputs),
        ("output", node.outputs, form.outputs),
    ):
        if any(names[most:]):
            raise Decline(f"it does not know an {kind} after the first {most}")
