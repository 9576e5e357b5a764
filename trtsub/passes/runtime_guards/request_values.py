"""Follows the values of a request through a graph, apart from its sizes."""

from trtsub.ir.index import Node
from trtsub.ir.op_facts import READS_SHAPE_ONLY, size_inputs

INTEGERS = "int32", "int64"
# Their integers are small, whatever they read, and are in range of what they count.
_SMALL_RESULTS = "ArgMax", "ArgMin", "NonMaxSuppression", "NonZero", "OneHot", "Sign"


def data_inputs(node: Node) -> list[str]:
    return [name for name in node.reads if name not in size_inputs(node) or node.op == "Range"]


def following_values(node: Node) -> list[str]:
    """The node's results, and its bodies' inputs, whose size follows from what it reads."""
    if node.op in (*READS_SHAPE_ONLY, *_SMALL_RESULTS):
        return []
    first = 2 if node.op == "Loop" else 0
    inner = [name for body in node.bodies.values() for name in body.inputs[first:]]
    return [*node.writes[: 1 if node.op == "TopK" else None], *inner]
