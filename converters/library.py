"""The built-in converters, in the order that they are tried."""

from trtsub.converters.arithmetic.batch_statistics import BatchStatistics
from trtsub.converters.arithmetic.bits import BitArithmetic
from trtsub.converters.arithmetic.dft import MatrixDft
from trtsub.converters.arithmetic.scatters import ReducingScatter
from trtsub.converters.attention.group_query import GroupQueryAttention
from trtsub.converters.attention.linear_attention import Gates, LinearAttention
from trtsub.converters.attention.multi_head import Attention, MultiHeadAttention
from trtsub.converters.attention.packed_heads import UnpackedHeads
from trtsub.converters.attention.plain_group_query import PlainGroupQuery
from trtsub.converters.attention.rotary import RotaryEmbedding
from trtsub.converters.base import BaseConverter
from trtsub.converters.contrib.activations import FusedLayers, FusedMatMul, GeluFamily
from trtsub.converters.contrib.blocked_layout import BlockedLayout
from trtsub.converters.contrib.causal_conv import CausalConv
from trtsub.converters.contrib.classical import Encoders, LinearModels, Preprocessing
from trtsub.converters.contrib.diffusion import BiasOps, GroupNorm, NhwcConv
from trtsub.converters.contrib.experts import ExpertsForCuda, MixtureOfExperts
from trtsub.converters.contrib.norms import EmbedLayerNorm, RmsNorm, SkipLayerNorm
from trtsub.converters.contrib.tensorrt_ops import Fp8Quantizers, Int4Quantizers
from trtsub.converters.control_flow.recurrent import TwoDirections
from trtsub.converters.control_flow.sequences import FixedSequence
from trtsub.converters.functions import ExpandFunction
from trtsub.converters.quantization.bitsandbytes import MatMulBnb4
from trtsub.converters.quantization.dynamic_quantization import IntegerLayers, MatMulIntegerToFloat
from trtsub.converters.quantization.nbits import MatMulNBits
from trtsub.converters.quantization.qlinear import QLinearOps
from trtsub.converters.quantization.quantized_layers import DynamicAttention, DynamicLstm
from trtsub.converters.quantization.quantized_tables import GatherBlockQuantized
from trtsub.converters.quantization.quantizers import OtherGrids, QuantizerArithmetic
from trtsub.converters.unread_outputs import UnreadOutputs
from trtsub.converters.vision.antialias import MatrixResize
from trtsub.converters.vision.col2im import GatheredCol2Im
from trtsub.converters.vision.crops import ComputedGrid, CropAndResize
from trtsub.converters.vision.deform_conv import SampledDeformConv
from trtsub.converters.vision.detections import BatchedNms, EfficientNms
from trtsub.converters.vision.pools import DilatedPool
from trtsub.converters.vision.roi_align import MatrixRoiAlign, SampledRoiAlign
from trtsub.converters.vision.windows import AdaptiveRoiAlign, CeilPool, ExplicitPads


def standard_forms(has_context: bool = False) -> list[BaseConverter]:
    """These convert the nodes that ONNX Runtime cannot run on a CPU, in the model itself.

    So the CPU segments, the fallbacks and the checks get their nodes too.
    """
    return [
        BatchedNms(),
        BiasOps(),
        BlockedLayout(),
        EfficientNms(),
        ExpertsForCuda(),
        Fp8Quantizers(),
        GroupNorm(),
        Int4Quantizers(),
        NhwcConv(),
        PlainGroupQuery(has_context),
        UnpackedHeads(),
    ]


def built_in() -> list[BaseConverter]:
    """The converters for every backend. A backend's own are tried before these."""
    return [
        UnreadOutputs(),
        AdaptiveRoiAlign(),
        Attention(),
        BatchStatistics(),
        BitArithmetic(),
        CausalConv(),
        CeilPool(),
        ComputedGrid(),
        CropAndResize(),
        DilatedPool(),
        DynamicAttention(),
        DynamicLstm(),
        EmbedLayerNorm(),
        Encoders(),
        ExplicitPads(),
        FixedSequence(),
        FusedLayers(),
        FusedMatMul(),
        Gates(),
        GatheredCol2Im(),
        GatherBlockQuantized(),
        GeluFamily(),
        GroupQueryAttention(),
        IntegerLayers(),
        LinearAttention(),
        LinearModels(),
        MatMulBnb4(),
        MatMulIntegerToFloat(),
        MatMulNBits(),
        MatrixDft(),
        MatrixResize(),
        MatrixRoiAlign(),
        MixtureOfExperts(),
        MultiHeadAttention(),
        OtherGrids(),
        Preprocessing(),
        QLinearOps(),
        QuantizerArithmetic(),
        ReducingScatter(),
        RmsNorm(),
        RotaryEmbedding(),
        SampledDeformConv(),
        SampledRoiAlign(),
        SkipLayerNorm(),
        TwoDirections(),
        ExpandFunction(),
    ]
