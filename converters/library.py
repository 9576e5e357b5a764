"""The built-in converters, in the order that they are tried."""

from trtsub.backends.protocol import Limits
from trtsub.converters.activations import FusedLayers, FusedMatMul, GeluFamily
from trtsub.converters.attention import Attention, MultiHeadAttention
from trtsub.converters.base import Converter
from trtsub.converters.bytes import ByteMovement, Uint8Cast
from trtsub.converters.dynamic_quantization import DynamicQuantization, IntegerLayers
from trtsub.converters.functions import ExpandFunction
from trtsub.converters.nbits import MatMulNBits
from trtsub.converters.norms import EmbedLayerNorm, RmsNorm, SkipLayerNorm
from trtsub.converters.pools import DilatedPool
from trtsub.converters.qlinear import QLinearOps
from trtsub.converters.quantizers import QuantizerArithmetic, ShiftedRounding, SymmetricQuantizers
from trtsub.converters.rotary import RotaryEmbedding
from trtsub.converters.sequences import FixedSequence
from trtsub.converters.shifted_layers import ShiftedLayers
from trtsub.converters.zeros import AddZeros


def built_in(limits: Limits) -> list[Converter]:
    for_signed_bytes = [
        DynamicQuantization(),
        ShiftedLayers(),
        SymmetricQuantizers(),
        ShiftedRounding(),
        Uint8Cast(),
        ByteMovement(),
    ]
    return [
        *(for_signed_bytes if limits.signed_only else []),
        AddZeros(),
        Attention(),
        DilatedPool(),
        EmbedLayerNorm(),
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
        ExpandFunction(),
    ]
