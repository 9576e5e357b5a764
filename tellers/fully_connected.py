"""What counts as a fully connected layer."""

from trtsub.graph.index import Graph, Node
from trtsub.tellers.neighbours import is_weight


def is_fully_connected(node: Node, graph: Graph) -> bool:
    """A Gemm, or a MatMul with a constant 2-D weight, which may be quantized."""
    if node.qualified_op != "MatMul":
        return node.qualified_op == "Gemm"
    return is_weight(graph, node.input(1)) and graph.tensor(node.input(1)).rank == 2
