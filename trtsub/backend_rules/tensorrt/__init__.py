"""What the compiler does to a graph for TensorRT's sake."""

from collections.abc import Callable

from trtsub.backend_rules.base import Advice, Rules
from trtsub.backend_rules.tensorrt import converters, tellers
from trtsub.backend_rules.tensorrt.attention import ATTENTION, STANDARD_ATTENTION, why_unfused
from trtsub.backends.cuda.hosts import how_to_get_standard
from trtsub.backends.protocol import BuildSettings, Identity
from trtsub.backends.tensorrt.targets import missing_types
from trtsub.converters.arithmetic.non_finite import KeptNan
from trtsub.converters.arithmetic.short_sorts import ShortSort
from trtsub.converters.arithmetic.zeros import AddZeros
from trtsub.converters.attention.onnx_attention import OnnxAttention
from trtsub.converters.control_flow.counted_loops import CountedLoop
from trtsub.converters.quantization.bytes import ByteMovement, Uint8Cast
from trtsub.converters.quantization.dynamic_quantization import DynamicQuantization
from trtsub.converters.quantization.nbits import BlockedWeights, ExpandedBlocks, MatMulNBits
from trtsub.converters.quantization.quantizers import ShiftedRounding, SymmetricQuantizers
from trtsub.converters.quantization.shifted_layers import ShiftedLayers
from trtsub.converters.vision.uneven_resize import UnevenResize, is_uneven
from trtsub.options.precision import NumberFormat
from trtsub.passes.tuning import (
    attention,
    biases,
    constants,
    convolutions,
    lone_heads,
    movement,
    norms,
    projections,
    sums,
    weights,
    widths,
)

_FIXED_SIZES = "tensorrt-rtx cannot use a size in the engine that computes it from data"
_EXPANDED = [
    Advice(
        (BlockedWeights.__name__, MatMulNBits.__name__),
        None,
        "Compute capability 7.5 has no int4, so weights in blocks are expanded to floats in the "
        "plan. In fp16 they take four times the memory of 4 bits.",
        is_alert=True,
    )
]


def rules(settings: BuildSettings, identity: Identity, supports: Callable[[str], bool]) -> Rules:
    is_rtx = identity.backend == "tensorrt-rtx"
    floats = settings.precision.floats
    lacks_products = is_rtx and "sm75" in identity.target and floats is not NumberFormat.FP16
    has_int4 = not any(missing_types(each, [NumberFormat.INT4]) for each in identity.target)
    own_attention = ATTENTION if is_rtx else STANDARD_ATTENTION
    for_16_bits = (
        norms.whole_layer_norms,
        attention.fusible_masks,
        widths.narrow_gelu,
        biases.unbiased_attention,
    )
    return Rules(
        tellers=[
            *([tellers.DataSizeTeller()] if is_rtx else []),
            tellers.ParserTeller(identity.backend, supports, bool(settings.plugin_libraries)),
            tellers.SymmetricQuantizationTeller(takes_negative_scales=is_rtx),
            tellers.Uint8Teller(),
            tellers.MisreadingTeller(),
            *([tellers.TuringTeller()] if lacks_products else []),
        ],
        converters=[
            BlockedWeights(takes_negative_scales=is_rtx, has_int4=has_int4),
            MatMulNBits(takes_negative_scales=is_rtx, has_int4=has_int4),
            ExpandedBlocks(),
            DynamicQuantization(),
            ShiftedLayers(),
            SymmetricQuantizers(),
            ShiftedRounding(),
            Uint8Cast(),
            ByteMovement(),
            AddZeros(),
            KeptNan(("Clip", "HardSigmoid", "Max", "Min", "Relu")),
            UnevenResize(is_uneven),
            ShortSort(),
            CountedLoop(),
            converters.LoopCondition(),
            converters.LowerCaseEinsum(),
            *([converters.ResizeAsPicture()] if is_rtx else []),
            converters.SliceAxes(),
            converters.StableLogSoftmax(),
            *([] if is_rtx else [converters.StableLogSumExp()]),
            converters.UpperTriangle(),
            converters.VectorAsRow(),
            converters.WrappedIndices(),
            OnnxAttention(),
        ],
        rewrites=[
            constants.folded_constants,
            movement.no_idle_nodes,
            movement.unflattened_products,
            movement.direct_transposes,
            movement.constant_reshapes,
            *(for_16_bits if floats.bits == 16 else ()),
            projections.packed_projections,
            weights.scales_after_products,
            movement.merged_transposes,
            *([lone_heads.unmoved_lone_heads] if floats.bits == 16 else ()),
            convolutions.pointwise_convolutions,
            convolutions.folded_scales,
            convolutions.split_convolutions,
            convolutions.channels_last_means,
        ],
        rewrites_after_casting=[sums.fp32_weights_kept, sums.fp32_sums_in_attention],
        fp32_sums=sums.fp32_sums_in_layers,
        why_unfused=why_unfused if is_rtx else None,
        lacking={
            part: f"{target} has no {part}, which needs compute capability {first}. Its layers are "
            f"in {NumberFormat.FP32 if part is floats else floats} instead."
            for target in identity.target
            for part, first in missing_types(target, settings.precision.formats).items()
        },
        takes_negative_scales=is_rtx,
        caches_need_capacity=True,
        # A GPU loses a NaN only in a maximum or a minimum. In a Softmax, Exp brings it back.
        keeps_nan=("Exp",),
        passes_nan_on=("Attention", "LogSoftmax", "Softmax", "trt::TRT_Attention"),
        own_attention=own_attention if supports(own_attention.by_mask.name) else None,
        # Without it, TensorRT 10.15 and 10.16 refuse attention with no fused kernel, as in fp32.
        attention_attributes={"TRT_decomposable": 1},
        fixed_sizes=_FIXED_SIZES if is_rtx else "",
        advice=[
            *(_for_rtx(settings, identity) if is_rtx else ()),
            *([] if has_int4 else _EXPANDED),
        ],
    )


def _for_rtx(settings: BuildSettings, identity: Identity) -> list[Advice]:
    advice = [
        Advice(
            ("Conv", "ConvTranspose"),
            each,
            f"TensorRT-RTX does not fuse what follows an {each} convolution, so it takes more "
            "kernels than fp16. Time both on your GPU.",
        )
        for each in (NumberFormat.INT8, NumberFormat.FP8)
        if settings.precision.quantized is each
    ]
    if "sm75" in identity.target:
        text = (
            "TensorRT-RTX has no fp32 MatMul for compute capability 7.5, so those run on the CPU. "
            f"Use fp16, or standard TensorRT. {how_to_get_standard()}"
        )
        advice.append(Advice(("Einsum", "Gemm", "MatMul"), "cpu", text, is_alert=True))
    return advice
