"""Estimates how much arithmetic a node does, at the typical shapes."""

import math
from collections.abc import Callable

from trtsub.graph.index import Node
from trtsub.graph.op_facts import READS_SHAPE_ONLY
from trtsub.graph.tensors import Tensor

Typical = Callable[[str], Tensor]

# The position of the weight, for each op.
_CONVOLUTIONS = {"Conv": 1, "ConvInteger": 1, "DeformConv": 1, "FusedConv": 1, "QLinearConv": 3}
_PRODUCTS = frozenset(
    {
        "DynamicQuantizeMatMul",
        "FusedGemm",
        "FusedMatMul",
        "Gemm",
        "MatMul",
        "MatMulInteger",
        "MatMulIntegerToFloat",
        "MatMulNBits",
        "QGemm",
        "QLinearMatMul",
    }
)
_ATTENTIONS = frozenset({"Attention", "GroupQueryAttention", "MultiHeadAttention"})
_RECURRENT = frozenset({"GRU", "LSTM", "RNN"})
# "Conv and MatMul work", in the report's words.
MATRIX_OPS = frozenset(
    {*_CONVOLUTIONS, *_PRODUCTS, *_ATTENTIONS, *_RECURRENT, "ConvTranspose", "Einsum"}
)
_FREE = READS_SHAPE_ONLY | {"Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}


def flops(node: Node, typical: Typical) -> int:
    """Two for each multiply-add, and otherwise one for each element. A body counts once."""
    if node.bodies:
        return sum(flops(inner, typical) for body in node.bodies.values() for inner in body.nodes)
    if node.op in _FREE:
        return 0
    written = sum(typical(name).size for name in node.writes)
    if node.op in MATRIX_OPS:
        return max(written, 2 * _multiply_adds(node, typical))
    reduces = node.op.startswith(("Reduce", "Global", "Arg"))
    return typical(node.inputs[0]).size if reduces else written


def _multiply_adds(node: Node, typical: Typical) -> int:
    def dims(position: int) -> list[int]:
        return [size or 1 for size in typical(node.input(position)).shape or (1,)]

    out = typical(node.writes[0]).size
    if node.op in _CONVOLUTIONS:
        return out * math.prod(dims(_CONVOLUTIONS[node.op])[1:])
    if node.op == "ConvTranspose":
        return math.prod(dims(0)) * math.prod(dims(1)[1:])
    if node.op in _PRODUCTS:
        return out * dims(0)[-2:][0 if node.attrs.get("transA") else -1]
    if node.op in _RECURRENT:
        return math.prod(dims(0)[:-1]) * (math.prod(dims(1)) + math.prod(dims(2)))
    if node.op == "Einsum":
        terms = node.attrs["equation"].replace(" ", "").split("->")[0].split(",")
        sizes: dict[str, int] = {}
        for position, term in enumerate(terms):
            sizes.update(zip(reversed(term), reversed(dims(position)), strict=False))
        return math.prod(sizes.values())
    if node.qualified_op == "com.microsoft::Attention":
        return math.prod(dims(0)[:-1]) * math.prod(dims(1)) + 2 * out * dims(0)[-2:][0]
    return 2 * out * dims(1 if node.input(1) else 0)[-2:][0]
