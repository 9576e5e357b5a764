"""Tells from the graph that an integer is never negative."""

from trtsub.graph.index import Graph
from trtsub.graph.op_facts import COPY_FIRST_INPUT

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
