"""Facts about ONNX ops that their schemas do not state."""

from collections.abc import Iterable

from trtsub.ir.index import Node, walk

_RANDOM = frozenset(
    "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike".split()  # noqa: SIM905
)

# Each element of the result comes from the same element of the inputs, once they are broadcast.
ELEMENTWISE = frozenset(
    """Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr
    BitwiseXor Cast Ceil Celu Clip Cos Cosh Div Elu Equal Erf Exp Floor Gelu Greater GreaterOrEqual
    HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log Max Mean Min Mish Mod
    Mul Neg Not Or Pow PRelu Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus
    Softsign Sqrt Sub Sum Swish Tan Tanh ThresholdedRelu Where Xor""".split()  # noqa: SIM905
)
# The result has the first input's values, in the same order.
RESHAPING = frozenset({"Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"})
# The result has each of the first input's values once, in any order.
REARRANGING = RESHAPING | {"Transpose"}
# Each value of the result is a value of the first input. Some may be repeated or left out.
COPY_FIRST_INPUT = REARRANGING | {"Expand", "Gather", "Slice"}
# Each takes queries, keys and values, and is a whole attention.
WHOLE_ATTENTION = frozenset({"Attention", "CachedAttention"})
CONTROL_FLOW = frozenset({"If", "Loop", "Scan"})
COMPARISONS = frozenset(
    {"Equal", "Greater", "GreaterOrEqual", "IsInf", "IsNaN", "Less", "LessOrEqual"}
)
QUANTIZERS = frozenset({"QuantizeLinear", "DequantizeLinear"})
READS_SHAPE_ONLY = frozenset({"Shape", "Size"})

# Ops whose output size depends on the values of a whole tensor.
DATA_SIZED = frozenset(
    {
        "Compress",
        "ImageDecoder",
        "NonMaxSuppression",
        "NonZero",
        "StringNormalizer",
        "StringSplit",
        "Unique",
    }
)

# The inputs whose values decide the shape of the output.
_SIZE_INPUTS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(["BlackmanWindow", "ConstantOfShape", "HammingWindow", "HannWindow"], (0,)),
    **dict.fromkeys(["AffineGrid", "CenterCropPad", "Expand", "OneHot", "Reshape"], (1,)),
    **dict.fromkeys(["Split", "SplitToSequence", "Squeeze", "Tile", "TopK"], (1,)),
    **dict.fromkeys(["Unsqueeze", "Upsample"], (1,)),
    "Col2Im": (1, 2),
    "DFT": (1, 2),
    "MaxUnpool": (2,),
    "MelWeightMatrix": (0, 1),
    "Pad": (1, 3),
    "Range": (0, 1, 2),
    "Resize": (2, 3),
    "STFT": (1, 3),
    "Slice": (1, 2, 3, 4),
    "com.microsoft::GroupQueryAttention": (6,),
}


def size_inputs(node: Node) -> tuple[str, ...]:
    if node.qualified_op.startswith("Reduce") or (node.op == "Resize" and node.opset < 11):
        positions: tuple[int, ...] = (1,)
    else:
        positions = _SIZE_INPUTS.get(node.qualified_op, ())
    return tuple(filter(None, map(node.input, positions)))


def is_random(node: Node) -> bool:
    return any(
        inner.op in _RANDOM or (inner.op == "Dropout" and inner.input(2)) for inner in walk([node])
    )


def rounds_activations(node: Node) -> bool:
    in_int8 = node.op in ("MatMulNBits", "QMoE") and node.attrs.get("accuracy_level") == 4
    # ONNX Runtime's QMoE also does with weights of 8 bits, and with zero points.
    if node.op == "QMoE" and (node.attrs.get("expert_weight_bits") == 8 or any(node.inputs[11:13])):
        return True
    return in_int8 or node.op.startswith(("DynamicQuantize", "QGemm", "QLinear", "Quantize"))


def random_tensors(nodes: Iterable[Node]) -> set[str]:
    random: set[str] = set()
    for node in walk(nodes):
        if is_random(node) or not random.isdisjoint(node.reads):
            random.update(node.writes, *(body.inputs for body in node.bodies.values()))
    return random
