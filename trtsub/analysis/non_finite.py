"""Tells which nodes can make a NaN or an infinity."""

from collections.abc import Container

import numpy as np

from trtsub.analysis.signs import Sign, sign_of
from trtsub.analysis.work import MATRIX_OPS
from trtsub.ir.index import Graph, Node
from trtsub.values import NonFinite

_NONE, _NAN, _INFINITY = NonFinite(0), NonFinite.NAN, NonFinite.INFINITY


def made_by(node: Node, graph: Graph, infinite: Container[str]) -> NonFinite:
    """What it can make of numbers of an ordinary size, and of tensors that may be `infinite`."""
    op = node.qualified_op
    if "float" not in graph.tensor(node.writes[0]).dtype:
        return _NONE
    if op in ("Acos", "Acosh", "Asin", "Atanh") or node.attrs.get("epsilon") == 0:
        return _NAN
    if op in ("Cosh", "Exp", "Sinh"):
        return _INFINITY
    if op in ("Div", "Mod", "Reciprocal"):
        return _NAN | _INFINITY if _may_divide_by_zero(node, graph) else _NONE
    if op == "Pow" and (power := graph.constant(node.inputs[1])) is not None:
        if (power >= 0).all() and (power % 1 == 0).all():
            return _NONE
        op = "Sqrt" if (power >= 0).all() else op
    if op in ("Log", "Pow", "ReduceLogSum", "Sqrt"):
        is_floored = op == "Log" and _has_a_floor_after(node, graph)
        at_zero = _NONE if op == "Sqrt" or is_floored else _INFINITY
        by_sign = {Sign.POSITIVE: _NONE, Sign.NOT_NEGATIVE: at_zero, Sign.ANY: _NAN | at_zero}
        return by_sign[sign_of(node.inputs[0], graph)]
    # Infinities cancel in a difference, and in a Softmax of a row that is all mask.
    cancels = op in ("Add", "LogSoftmax", "Softmax", "Sub")
    if cancels and all(name in infinite for name in node.inputs):
        return _NAN
    return _NAN if any(is_constant_nan(name, graph) for name in node.inputs) else _NONE


def is_constant_nan(name: str, graph: Graph) -> bool:
    value = graph.tensor(name).value
    return value is not None and value.dtype.kind == "f" and bool(np.isnan(value).any())


def own_infinities(node: Node, graph: Graph) -> list[str]:
    """Its inputs and results that hold an infinity on purpose, where that can get any further."""
    if node.op == "ConstantOfShape":
        return (
            [*node.writes] if np.isinf(np.asarray(node.attrs.get("value", 0), float)).any() else []
        )
    readers = graph.readers(node.writes[0])
    pads_a_pool = node.op == "Pad" and readers and all(each.op == "MaxPool" for each in readers)
    # Weights are large, and are no masks.
    if pads_a_pool or node.op in ("Clip", "DequantizeLinear", "Gather", *MATRIX_OPS):
        return []
    return [name for name in node.inputs if _is_constant_infinity(name, graph)]


def _is_constant_infinity(name: str, graph: Graph) -> bool:
    value = graph.constant(name) if "float" in graph.tensor(name).dtype else None
    return value is not None and value.dtype.kind == "f" and bool(np.isinf(value).any())


def is_a_scaling(node: Node, graph: Graph) -> bool:
    """Whether it multiplies or divides by a constant that has no zero."""
    names = node.inputs[node.op == "Div" :] if node.qualified_op in ("Div", "Mul") else ()
    return any(each is not None and each.all() for each in map(graph.constant, names))


def _may_divide_by_zero(node: Node, graph: Graph) -> bool:
    if (divisor := graph.constant(node.inputs[-1])) is not None:
        return not divisor.all()
    # What is divided by the size of an empty tensor is empty too, unless it is a sum.
    of_a_size = Sign.NOT_NEGATIVE if graph.producer(node.inputs[0], "ReduceSum") else Sign.POSITIVE
    return sign_of(node.inputs[-1], graph, of_a_size) is not Sign.POSITIVE


def _has_a_floor_after(log: Node, graph: Graph) -> bool:
    """Whether a maximum takes away the -inf that it gives for 0, as in a spectrum in decibels."""
    readers = graph.readers(log.outputs[0])
    while len(readers) == 1 and is_a_scaling(readers[0], graph):
        factors = (name for name in readers[0].inputs if graph.is_constant(name))
        if sign_of(next(factors), graph) is not Sign.POSITIVE:
            return False
        readers = graph.readers(readers[0].outputs[0])
    return bool(readers) and all(_is_a_floor(each, graph) for each in readers)


def _is_a_floor(node: Node, graph: Graph) -> bool:
    has_a_least = node.op == "Clip" and bool(node.input(1) or "min" in node.attrs)
    is_a_maximum = node.op == "Max" and any(map(graph.is_constant, node.inputs))
    return has_a_least or is_a_maximum or node.op == "Relu"
