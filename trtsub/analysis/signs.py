"""Tells from the graph that an index, or a real number, is never negative."""

from enum import IntEnum

import numpy as np

from trtsub.ir.index import Graph
from trtsub.ir.op_facts import COPY_FIRST_INPUT

_NEVER_NEGATIVE = "ArgMax", "ArgMin", "NonMaxSuppression", "NonZero", "Shape", "Size", "TopK"
_KEEP_THE_SIGN = "Add", "Cast", "Concat", "Max", "Min", "Mul", "Range"


def may_be_negative(name: str, graph: Graph, depth: int = 16) -> bool:
    if (value := graph.constant(name)) is not None:
        return bool((value < 0).any())
    node = graph.producer(name, *_NEVER_NEGATIVE, *_KEEP_THE_SIGN, *COPY_FIRST_INPUT)
    if node is None or not depth or (node.op == "TopK" and name == node.outputs[0]):
        return True
    sources = (
        ()
        if node.op in _NEVER_NEGATIVE
        else node.inputs[:1]
        if node.op in COPY_FIRST_INPUT
        else node.inputs
    )
    # A Range that counts up from zero or more is not negative, wherever it ends.
    sources = sources[::2] if node.op == "Range" else sources
    return any(may_be_negative(each, graph, depth - 1) for each in sources)


class Sign(IntEnum):
    """What is known of all the values of a tensor of real numbers. A later member says more."""

    ANY = 0
    NOT_NEGATIVE = 1
    POSITIVE = 2


_MAGNITUDES = "Abs Exp ReduceL1 ReduceL2 ReduceSumSquare Relu Sigmoid Softmax Softplus"
_LIKE_THE_FIRST_INPUT = "AveragePool Cast CumSum GlobalAveragePool ReduceMax ReduceMean ReduceSum"


def sign_of(name: str, graph: Graph, of_a_size: Sign = Sign.NOT_NEGATIVE, depth: int = 12) -> Sign:
    if (value := graph.constant(name)) is not None:
        return Sign(int((value >= 0).all()) + int((value > 0).all()))
    if graph.tensor(name).dtype in ("bool", "uint8"):
        return Sign.NOT_NEGATIVE
    if (node := graph.producer(name)) is None or not depth:
        return Sign.ANY
    op, power = node.qualified_op, graph.constant(node.input(1)) if node.op == "Pow" else None
    is_square = op == "Mul" and len(node.reads) == 1
    if op in _MAGNITUDES.split() or is_square or (power is not None and (power % 2 == 0).all()):
        return Sign.NOT_NEGATIVE
    if op in ("Shape", "Size"):
        return of_a_size
    if op == "Where" and (test := graph.producer(node.inputs[0], "Equal")):
        # Where(x == 0, other, x) is how a model avoids dividing by zero.
        is_guard = test.inputs[0] == node.inputs[2] and np.all(graph.constant(test.inputs[1]) == 0)
        other, x = (sign_of(each, graph, of_a_size, depth - 1) for each in node.inputs[1:])
        return other if is_guard and x > Sign.ANY else min(other, x)
    signs = (sign_of(each, graph, of_a_size, depth - 1) for each in node.inputs[:2] if each)
    if op in (*_LIKE_THE_FIRST_INPUT.split(), *COPY_FIRST_INPUT, "Pow", "Reciprocal", "Sqrt"):
        return next(signs)
    if op == "Max" or (op == "Clip" and (node.input(1) or "min" in node.attrs)):
        return max(*signs, Sign.POSITIVE if node.attrs.get("min", 0) > 0 else Sign.ANY)
    if op in ("Add", "Div", "Mul"):
        least, most = sorted(signs)
        return most if op == "Add" and least > Sign.ANY else least
    return Sign.ANY
