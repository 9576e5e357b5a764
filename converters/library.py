"""The built-in converters, in the order that they are tried."""

from trtsub.converters.activations import FusedLayers, FusedMatMul, GeluFamily
from trtsub.converters.attention import Attention, MultiHeadAttention
from trtsub.converters.base import Converter
from trtsub.converters.dynamic_quantization import IntegerLayers
from trtsub.converters.functions import ExpandFunction
from trtsub.converters.nbits import MatMulNBits
from trtsub.converters.norms import EmbedLayerNorm, RmsNorm, SkipLayerNorm
from trtsub.converters.pools import DilatedPool
from trtsub.converters.qlinear import QLinearOps
from trtsub.converters.quantizers import QuantizerArithmetic
from trtsub.converters.recurrent import TwoDirections
from trtsub.converters.rotary import RotaryEmbedding
from trtsub.converters.sequences import FixedSequence
from trtsub.converters.windows import AdaptiveRoiAlign, CeilPool, ExplicitPads


def built_in() -> list[Converter]:
    """A backend's own come before these."""
    return [
        AdaptiveRoiAlign(),
        Attention(),
        CeilPool(),
        DilatedPool(),
        EmbedLayerNorm(),
        ExplicitPads(),
        FixedSequence(),
        FusedLayers(),
        FusedMatMul(),
        GeluFamily(),
        IntegerLayers(),
        MatMulNBits(),
        MultiHeadAttention(),
        QLinearOps(),
        QuantizerArithmetic(),
        RmsNorm(),
        RotaryEmbedding(),
        SkipLayerNorm(),
        TwoDirections(),
        ExpandFunction(),
    ]
