"""Tells how much a division can enlarge its values."""

import math
from typing import NamedTuple

import numpy as np

from trtsub.analysis.signs import Sign, sign_of
from trtsub.ir.index import Graph, Node
from trtsub.ir.op_facts import COPY_FIRST_INPUT, ELEMENTWISE

_MOST_NODES_BACK = 10


class Normalization(NamedTuple):
    """values * divisor ** exponent, where the divisor is small only if the values are."""

    values: str
    divisor: str
    exponent: float


def as_a_normalization(node: Node, graph: Graph) -> Normalization | None:
    """Whether it divides by a sum over related values, as a norm, a softmax and a mean do."""
    if node.qualified_op == "Div":
        found = [Normalization(node.inputs[0], node.inputs[1], -1)]
    elif node.qualified_op == "Mul":
        orders = node.inputs, node.inputs[::-1]
        found = [Normalization(x, *e) for x, factor in orders if (e := _inverted(factor, graph))]
    else:
        return None
    for each in found:
        if (summed := _summed_in(each.divisor, graph)) and summed & _earlier(each.values, graph):
            return each
    return None


def least_magnitude(name: str, graph: Graph, depth: int = _MOST_NODES_BACK) -> float:
    """0 unless an epsilon or a floor keeps it away from 0. A constant's zeros are skipped."""
    if (value := graph.constant(name)) is not None:
        magnitudes = np.abs(np.asarray(value, float))
        return float(magnitudes[magnitudes > 0].min(initial=np.inf))
    if (node := graph.producer(name)) is None or not depth:
        return 0
    if node.qualified_op in (*COPY_FIRST_INPUT, "Cast", "Sqrt"):
        least = least_magnitude(node.inputs[0], graph, depth - 1)
        return math.sqrt(least) if node.op == "Sqrt" else least
    if node.qualified_op in ("Add", "Clip", "Max") and sign_of(name, graph) is Sign.POSITIVE:
        positive = (n for n in node.inputs[:2] if n and sign_of(n, graph) is Sign.POSITIVE)
        floors = (least_magnitude(each, graph, depth - 1) for each in positive)
        return float(max(floors, default=node.attrs.get("min", 0)))
    return 0


def _inverted(name: str, graph: Graph) -> tuple[str, float] | None:
    """The tensor that this one is a negative power of, with the exponent."""
    while node := graph.producer(name, "Cast", "Expand", "Reshape", "Unsqueeze"):
        name = node.inputs[0]
    if (node := graph.producer(name, "Div", "Pow", "Reciprocal")) is None:
        return None
    if node.op == "Pow":
        exponent = graph.scalar(node.inputs[1]) or 0
        return (node.inputs[0], exponent) if exponent < 0 else None
    is_one_over = node.op == "Reciprocal" or graph.scalar(node.inputs[0]) == 1
    return (node.inputs[-1], -1) if is_one_over else None


def _summed_in(divisor: str, graph: Graph) -> set[str]:
    """The tensors that go into the reductions which the divisor is made of."""
    nodes = filter(None, map(graph.producer, _earlier(divisor, graph)))
    sums = (node for node in nodes if _is_a_reduction(node))
    return {name for node in sums for name in _earlier(node.inputs[0], graph)}


def _earlier(name: str, graph: Graph) -> set[str]:
    """The tensor, and the computed ones that it comes from with no layer in between."""
    found, latest = set[str](), {name}
    for _ in range(_MOST_NODES_BACK):
        found |= (latest := {each for each in latest - found if not graph.is_constant(each)})
        nodes = [node for node in map(graph.producer, latest) if node and _is_no_layer(node)]
        latest = {n for e in nodes for n in (e.reads if e.op in ELEMENTWISE else e.inputs[:1])}
    return found


def _is_a_reduction(node: Node) -> bool:
    return node.op.startswith("Reduce") or "Pool" in node.op


def _is_no_layer(node: Node) -> bool:
    return _is_a_reduction(node) or node.op in ELEMENTWISE or node.op in COPY_FIRST_INPUT
