"""Which ops run in 16 bits."""

from collections.abc import Iterable

from onnx import defs

from trtsub.errors import OptionError, choose, listing, suggestion
from trtsub.options.readers import words

_WHITE = "Conv ConvTranspose Einsum Gemm MatMul"
_BLACK = """
    Exp Log LogSoftmax LpNormalization Mean NegativeLogLikelihoodLoss Pow ReduceL1 ReduceL2
    ReduceLogSum ReduceLogSumExp ReduceMean ReduceSum ReduceSumSquare Softmax
    SoftmaxCrossEntropyLoss Sum CumSum"""
# Slower in 16 bits on the GPUs that Paddle's lists were made for.
_SLOW_FOR_PADDLE = "Gather Resize Scatter ScatterElements ScatterND Upsample"
_OTHER_MOVEMENT = """
    Concat DepthToSpace Dropout Expand Flatten GatherElements GatherND Identity Pad Reshape Slice
    SpaceToDepth Split Squeeze Tile Transpose Trilu Unsqueeze Where"""
MOVEMENT = frozenset(f"{_SLOW_FOR_PADDLE} {_OTHER_MOVEMENT}".split())
ARITHMETIC = frozenset({"Abs", "Add", "Div", "Max", "Min", "Mul", "Neg", "Sub"})
_OTHER_GRAY = """
    BatchNormalization GroupNormalization InstanceNormalization LayerNormalization RMSNormalization
    Clip Elu Erf Gelu HardSigmoid HardSwish LeakyRelu Mish PRelu Relu Selu Sigmoid Sqrt Swish Tanh
    RotaryEmbedding AveragePool GlobalAveragePool GlobalMaxPool MaxPool TopK"""


class MixedPrecisionLists:
    """White ops are always lowered, black ops never, and gray ops follow their inputs.

    An op on no list stays in fp32. Adding an op to one list takes it off the others.
    """

    def __init__(
        self, white_ops: Iterable[str] = (), black_ops: Iterable[str] = (), rules: str = "default"
    ) -> None:
        white, black = _spelled("white_ops", white_ops), _spelled("black_ops", black_ops)
        if both := white & black:
            raise OptionError(f"{listing(sorted(both))} cannot be in white_ops and in black_ops.")
        is_paddle = choose("rules", rules, ("default", "paddle")) == "paddle"
        usual_black = {*_BLACK.split(), *(_SLOW_FOR_PADDLE.split() if is_paddle else ())}
        self.white = frozenset(white | (set(_WHITE.split()) - black))
        self.black = frozenset(black | (usual_black - white))
        self.gray = (MOVEMENT | ARITHMETIC | set(_OTHER_GRAY.split())) - self.white - self.black


def _spelled(option: str, ops: Iterable[str]) -> set[str]:
    known = {schema.name.casefold(): schema.name for schema in defs.get_all_schemas()}
    typed = words(option, ops)
    for op in typed:
        if op.casefold() not in known:
            raise OptionError(
                f"{option} has '{op}', which is no ONNX op.{suggestion(op, known.values())}"
            )
    return {known[op.casefold()] for op in typed}
