"""What the compiler does to a graph for OpenVINO's sake."""

from collections.abc import Callable

from trtsub.analysis.work import MATRIX_OPS
from trtsub.backend_rules.base import Advice, Rules
from trtsub.backend_rules.openvino.converters import (
    DftAxis,
    ErfNearZero,
    HalfSpectrum,
    LessForGreater,
    NarrowLimits,
    NoNegativeCount,
    NonFiniteTest,
    NormWithoutEpsilon,
    SqueezeAxes,
    UnevenSplit,
)
from trtsub.backend_rules.openvino.rewrites import (
    lowest_as_infinity,
    masks_of_zeros,
    terms_kept_apart,
)
from trtsub.backend_rules.openvino.tellers import MisreadingTeller, NarrowIntegerTeller
from trtsub.backends.protocol import BuildSettings, Identity
from trtsub.converters.arithmetic.division import ExactDivision
from trtsub.converters.arithmetic.non_finite import InfiniteExtremes, KeptNan
from trtsub.converters.vision.uneven_resize import UnevenResize, may_keep_its_size
from trtsub.options.precision import NumberFormat

_IN_32_BITS = "Add Cast CumSum Mul Sub"
_IN_FLOAT32 = """Einsum Gemm MatMul Pow ReduceL1 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
    ReduceSumSquare Relu"""
_SATURATES = (
    "This CPU saturates the sums of 8-bit weights. So trtsub quantizes weights to 7 bits here, and "
    "a layer that has 8 already runs in fp32."
)
_EMULATES = (
    "This CPU has no {} arithmetic, so only narrower weights can make it faster. It may round and "
    "overflow less than one that has."
)


def rules(settings: BuildSettings, identity: Identity, supports: Callable[[str], bool]) -> Rules:
    return Rules(
        tellers=[MisreadingTeller(), NarrowIntegerTeller()],
        converters=[
            DftAxis(),
            ErfNearZero(),
            ExactDivision(),
            HalfSpectrum(),
            InfiniteExtremes(),
            KeptNan(("Clip", "Exp", "HardSigmoid", "Max", "Min", "Relu", "Softmax")),
            LessForGreater(),
            NarrowLimits(),
            NormWithoutEpsilon(),
            NoNegativeCount(),
            NonFiniteTest(),
            SqueezeAxes(),
            UnevenResize(may_keep_its_size),
            UnevenSplit(),
        ],
        rewrites=[lowest_as_infinity, masks_of_zeros, terms_kept_apart],
        advice=[
            Advice(
                MATRIX_OPS,
                each,
                _SATURATES if each is NumberFormat.INT8 else _EMULATES.format(each),
            )
            for each in identity.emulated
        ],
        weight_bits=7 if NumberFormat.INT8 in identity.emulated else 8,
        has_unsigned=True,
        # It holds int64 in 32 bits, and computes these ops on integers in float32.
        integer_bounds=dict.fromkeys(_IN_32_BITS.split(), 2**31 - 128)
        | dict.fromkeys(_IN_FLOAT32.split(), 2**24 - 1),
        # After no iteration, it gives what an earlier request stacked.
        loops_need_an_iteration=True,
        has_inputs_on_the_host=True,
    )
