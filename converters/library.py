"""The built-in converters, in the order that they are tried."""

from trtsub.converters.activations import FusedLayers, FusedMatMul, GeluFamily
from trtsub.converters.antialias import MatrixResize
from trtsub.converters.attention import Attention, MultiHeadAttention
from trtsub.converters.base import BaseConverter
from trtsub.converters.bits import BitArithmetic
from trtsub.converters.classical import Encoders, LinearModels, Preprocessing
from trtsub.converters.col2im import GatheredCol2Im
from trtsub.converters.crops import ComputedGrid, CropAndResize
from trtsub.converters.deform_conv import SampledDeformConv
from trtsub.converters.dft import MatrixDft
from trtsub.converters.dynamic_quantization import IntegerLayers, MatMulIntegerToFloat
from trtsub.converters.functions import ExpandFunction
from trtsub.converters.group_query import GroupQueryAttention
from trtsub.converters.nbits import MatMulNBits
from trtsub.converters.norms import EmbedLayerNorm, RmsNorm, SkipLayerNorm
from trtsub.converters.pools import DilatedPool
from trtsub.converters.qlinear import QLinearOps
from trtsub.converters.quantized_layers import DynamicAttention, DynamicLstm
from trtsub.converters.quantized_tables import GatherBlockQuantized
from trtsub.converters.quantizers import OtherGrids, QuantizerArithmetic
from trtsub.converters.recurrent import TwoDirections
from trtsub.converters.roi_align import MatrixRoiAlign, SampledRoiAlign
from trtsub.converters.rotary import RotaryEmbedding
from trtsub.converters.scatters import ReducingScatter
from trtsub.converters.sequences import FixedSequence
from trtsub.converters.unread_outputs import UnreadOutputs
from trtsub.converters.windows import AdaptiveRoiAlign, CeilPool, ExplicitPads


def built_in() -> list[BaseConverter]:
    """The converters for every backend. A backend's own are tried before these."""
    return [
        UnreadOutputs(),
        AdaptiveRoiAlign(),
        Attention(),
        BitArithmetic(),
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
        GatheredCol2Im(),
        GatherBlockQuantized(),
        GeluFamily(),
        GroupQueryAttention(),
        IntegerLayers(),
        LinearModels(),
        MatMulIntegerToFloat(),
        MatMulNBits(),
        MatrixDft(),
        MatrixResize(),
        MatrixRoiAlign(),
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
