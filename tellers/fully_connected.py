"""What counts as a fully connected layer."""

from trtsub.graph.index import Graph, Node


def is_fully_connected(node: Node, graph: Graph) -> bool:
    """A Gemm, or a MatMul with a constant 2-D weight, which may be quantized."""
    if node.qualified_op != "MatMul":
        return node.qualified_op == "Gemm"
    weight = node.input(1)
    while source := graph.producer(weight, "DequantizeLinear", "QuantizeLinear"):
        weight = source.inputs[0]
    return graph.is_constant(weight) and graph.tensor(weight).rank == 2
