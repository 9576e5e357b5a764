"""Tells which precision a convolution or matrix product runs in."""

from trtsub.graph.index import Graph, Node
from trtsub.graph.work import MATRIX_OPS

_LABELS = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "float8_e4m3fn": "fp8"}


def precisions(graph: Graph) -> dict[str, str]:
    """For each origin of a node, in bodies too. A layer is 8-bit only if both operands are."""
    found: dict[str, str] = {}
    for node in graph.nodes:
        for body in node.bodies.values():
            found = precisions(graph.body(body)) | found
        if node.op in MATRIX_OPS:
            for name in node.origins:
                found.setdefault(name, _precision(node, graph))
    return found


def _precision(node: Node, graph: Graph) -> str:
    def label(name: str) -> str:
        return _LABELS.get(graph.tensor(name).dtype, graph.tensor(name).dtype)

    data, weight = (graph.producer(node.input(n), "DequantizeLinear") for n in (0, 1))
    if weight is None:
        return label(node.inputs[0])
    stored = label(weight.inputs[0])
    return stored if data else f"{label(node.inputs[0])} with {stored} weights"
