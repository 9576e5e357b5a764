"""Moves that compute: elementwise ops, casts, comparisons and reductions."""

import numpy as np
from onnx import TensorProto

ANY_RANK = range(6)


def unary(g):
    smooth = "Relu Sigmoid Tanh Abs Neg Erf Sin Cos Atan Softplus Softsign Elu Selu LeakyRelu"
    others = "HardSigmoid HardSwish Mish Celu Identity"
    g.add(g.choose(*smooth.split(), *others.split()), g.pick(ranks=ANY_RANK))


def guarded(g):
    """Ops with a pole or a steep side, kept away from it."""
    x, op = g.pick(), g.choose("Sqrt", "Log", "Reciprocal", "Pow", "Div", "Exp")
    if op == "Exp":
        return g.add(op, g.add("Clip", x, g.choose(None, -2.0), 2.0))
    positive = g.add("Add", g.add("Abs", x), 0.5)
    if op == "Div":
        return g.add(op, g.partner(positive), positive)
    return g.add(op, positive, *([g.choose(2.0, 0.5, -1.0, 1.5)] if op == "Pow" else []))


def unguarded(g):
    """Tame on ordinary requests. On others it may give a NaN of its own."""
    x = g.add("Add", g.pick(), 6.0)
    g.add(g.choose("Sqrt", "Log"), x)


def binary(g):
    x = g.pick(g.choose("f", "f", "i"), ANY_RANK)
    g.add(g.choose("Add", "Sub", "Mul", "Min", "Max"), x, g.partner(x))


def with_constant(g):
    x = g.pick()
    shape = [g.choose(dim or 1, 1) for dim in x.dims[g.between(0, x.rank) :]]
    op, operands = g.choose("Add", "Sub", "Mul", "Max", "PRelu"), [x, g.normal(*shape)]
    g.add(op, *(operands if op == "PRelu" else g.choose(operands, operands[::-1])))


def integer(g):
    x, op = g.pick("i", ANY_RANK), g.choose("Add", "Mul", "Div", "Mod", "Neg", "Abs", "Sign")
    unary_op = op in ("Neg", "Abs", "Sign")
    g.add(op, x, *([] if unary_op else [g.constant(g.choose(2, 3, -2), x.dtype)]))


def large(g):
    """Past what float32 counts exactly, or past 32 bits."""
    x = g.pick("i", ANY_RANK, lambda value: value.dtype == np.int64)
    g.add(g.choose("Add", "Mul"), x, g.choose(2**24 + 1, 2**30 + 1, 2**33 + 1))


def cast(g):
    x = g.pick("fib", ANY_RANK)
    kinds = [TensorProto.INT32, TensorProto.INT64]
    if x.dtype.kind != "f":
        kinds += [TensorProto.FLOAT, TensorProto.FLOAT, TensorProto.BOOL]
    g.add("Cast", x, to=g.choose(*kinds))


def rounding(g):
    # The offset moves exact zeros and ones off the steps.
    g.add(g.choose("Floor", "Ceil", "Round", "Sign"), g.add("Add", g.pick(), 0.371))


def compare(g):
    x = g.pick("fi", ANY_RANK)
    ops = ["Greater", "Less", "GreaterOrEqual", "LessOrEqual"]
    if x.dtype.kind == "f":
        return g.add(g.choose(*ops), x, g.normal(scale=0.5))
    return g.add(g.choose("Equal", *ops), x, g.choose(g.constant(1, x.dtype), g.partner(x)))


def logic(g):
    x, op = g.pick("b", ANY_RANK), g.choose("Not", "And", "Or", "Xor")
    g.add(op, x, *([] if op == "Not" else [g.partner(x)]))


def where(g):
    mask = g.choose(compare, lambda g: g.pick("b"))(g)
    x = g.partner(mask, "fi")
    g.add("Where", mask, x, g.partner(x) if g.between(0, 1) else g.constant(-1, x.dtype))


def reduce(g):
    x = g.pick(g.choose("f", "f", "i"))
    ops = ["Sum", "Max", "Min"]
    if x.dtype.kind == "f":
        ops += ["Mean", "L1", "L2", "SumSquare", "LogSumExp"]
    axes = g.random.permutation(x.rank)[: g.between(1, 2)] - g.choose(0, x.rank)
    chosen = [axes.tolist()] if g.between(0, 5) else []
    g.add("Reduce" + g.choose(*ops), x, *chosen, keepdims=g.between(0, 1))


def cumulative(g):
    x = g.pick("fi")
    g.add("CumSum", x, g.axis(x), exclusive=g.between(0, 1), reverse=g.between(0, 1))


def ranking(g):
    x = g.pick(where=lambda value: (value.dims[-1] or 0) > 1)
    # Relu, Pad and Expand leave ties as well.
    x = g.add("Floor", x) if g.between(0, 1) else x
    if g.between(0, 1):
        return g.add("TopK", x, [g.between(1, 2)], outputs=2, largest=g.between(0, 1))
    return g.add(g.choose("ArgMax", "ArgMin"), x, axis=-1, keepdims=g.between(0, 1))


def quantized(g):
    x, dtype = g.pick(), g.choose(np.int8, np.int8, np.uint8)
    axis = g.axis(x)
    shape = g.choose((), (), (x.dims[axis],) if x.dims[axis] else ())
    scale = g.constant(g.random.uniform(0.02, 0.1, shape), np.float32)
    zero = g.constant(np.full(shape, g.choose(0, 0, 3) if dtype is np.int8 else 60), dtype)
    options = {"axis": axis} if shape else {}
    codes = g.add("QuantizeLinear", x, scale, zero, **options)
    g.values.remove(codes)  # Other moves would overflow eight bits.
    g.add("DequantizeLinear", codes, scale, zero, **options)


MOVES = [
    *(unary, binary, with_constant, cast, reduce) * 2,
    *(
        guarded,
        unguarded,
        integer,
        large,
        rounding,
        compare,
        logic,
        where,
        cumulative,
        ranking,
        quantized,
    ),
]
