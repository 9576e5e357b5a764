"""A node's neighbours, past the Identity nodes that exporters put between them."""

from trtsub.ir.index import Graph, Node
from trtsub.ir.op_facts import QUANTIZERS, REARRANGING


def source(graph: Graph, name: str, *ops: str) -> Node | None:
    """The node that computes a tensor. With `ops`, only if it is one of those."""
    return graph.producer(original(graph, name), *ops)


def original(graph: Graph, name: str) -> str:
    while copy := graph.producer(name, "Identity"):
        name = copy.inputs[0]
    return name


def users(graph: Graph, node: Node) -> list[Node]:
    """The nodes that compute with its first output."""
    found, pending = [], list(graph.readers(node.outputs[0]))
    while pending:
        reader = pending.pop()
        if reader.qualified_op == "Identity":
            pending += graph.readers(reader.outputs[0])
        else:
            found.append(reader)
    return found


def is_weight(graph: Graph, name: str) -> bool:
    """A constant, which may have been quantized, cast or rearranged since."""
    while step := graph.producer(name, "Cast", *QUANTIZERS, *REARRANGING):
        name = step.inputs[0]
    return graph.is_constant(name)
