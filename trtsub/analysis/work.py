"""Estimates how much arithmetic a node does, at the typical shapes."""

import math
from collections.abc import Callable

from trtsub.ir.index import Node
from trtsub.ir.op_facts import READS_SHAPE_ONLY, RESHAPING
from trtsub.ir.tensors import Tensor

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
        "MatMulBnb4",
        "MatMulInteger",
        "MatMulIntegerToFloat",
        "MatMulNBits",
        "QGemm",
        "QLinearMatMul",
    }
)
_ATTENTIONS = frozenset(
    {"Attention", "CachedAttention", "GroupQueryAttention", "MultiHeadAttention"}
)
_RECURRENT = frozenset({"GRU", "LSTM", "RNN"})
# The positions of the experts' weights, for each op.
EXPERT_WEIGHTS = {"MoE": (2, 4, 6), "QMoE": (2, 5, 8)}
# "Conv and MatMul work", in the report's words.
MATRIX_OPS = frozenset(
    {
        *_CONVOLUTIONS,
        *_PRODUCTS,
        *_ATTENTIONS,
        *_RECURRENT,
        *EXPERT_WEIGHTS,
        "ConvTranspose",
        "Einsum",
    }
)
_FREE = READS_SHAPE_ONLY | RESHAPING
# Of the ops outside ONNX's own domain, these read only some rows of their weights.
_LOOKUPS = "EmbedLayerNormalization", "Encoder", "Extractor", "Gather", "Mapper", "RotaryEmbedding"
# Exporters write a huge count for a Loop that only its condition ends.
MOST_ITERATIONS = 2**16


def flops(node: Node, typical: Typical) -> int:
    """Two for each multiply-add, and otherwise one for each element."""
    if node.bodies:
        once = sum(flops(inner, typical) for body in node.bodies.values() for inner in body.nodes)
        return once * iterations(node, typical)
    if node.op in _FREE:
        return 0
    written = sum(typical(name).size for name in node.writes)
    if node.op in MATRIX_OPS:
        return max(written, 2 * _multiply_adds(node, typical))
    if weights := _weights_of_an_unknown_op(node, typical):
        return max(written, 2 * _rows(node, typical) * weights)
    reduces = node.op.startswith(("Reduce", "Global", "Arg"))
    return typical(node.inputs[0]).size if reduces else written


def times_the_work(node: Node, typical: Typical) -> float:
    """How many times its own work an engine does for it. Each expert in use gets every token."""
    if node.op not in EXPERT_WEIGHTS:
        return 1
    experts = (typical(node.input(2)).dims or (1,))[0]
    return float(max(1, min(_rows(node, typical), experts / max(1, node.attrs.get("k", 1)))))


def is_matrix_work(node: Node, typical: Typical) -> bool:
    """Whether it is a Conv or a product, or an unknown op whose weights suggest that."""
    has_a_matrix = any(map(_is_a_stored_matrix, map(typical, node.reads)))
    return node.op in MATRIX_OPS or (has_a_matrix and _weights_of_an_unknown_op(node, typical) > 0)


def iterations(node: Node, typical: Typical) -> int:
    """How often its body runs. 1 where that is not known."""
    if node.op == "Scan":
        axis = node.attrs.get("scan_input_axes", [0])[-1]
        return ((shape := typical(node.inputs[-1]).shape) and shape[axis]) or 1
    count = typical(node.input(0)).value if node.op == "Loop" else None
    return int(count.item()) if count is not None and 0 < count.item() <= MOST_ITERATIONS else 1


def _weights_of_an_unknown_op(node: Node, typical: Typical) -> int:
    """How many it has, in inputs or attributes. Each row of its data is taken to meet them all."""
    if not node.domain or any(word in node.op for word in _LOOKUPS):
        return 0
    stored = sum(each.size for each in map(typical, node.reads) if _is_a_stored_matrix(each))
    return stored + sum(len(e.floats) + math.prod(e.t.dims or [0]) for e in node.proto.attribute)


def _is_a_stored_matrix(tensor: Tensor) -> bool:
    return tensor.is_weight and sum(size != 1 for size in tensor.shape or ()) > 1


def _rows(node: Node, typical: Typical) -> int:
    return math.prod(size or 1 for size in (typical(node.input(0)).shape or ())[:-1])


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
    if node.op in EXPERT_WEIGHTS:
        stored = sum(math.prod(dims(n)[1:]) for n in EXPERT_WEIGHTS[node.op] if node.input(n))
        per_value = 8 // node.attrs.get("expert_weight_bits", 4) if node.op == "QMoE" else 1
        return int(_rows(node, typical) * node.attrs.get("k", 1) * stored * per_value)
    if node.op == "Einsum":
        terms = node.attrs["equation"].replace(" ", "").split("->")[0].split(",")
        sizes: dict[str, int] = {}
        for position, term in enumerate(terms):
            sizes.update(zip(reversed(term), reversed(dims(position)), strict=False))
        return math.prod(sizes.values())
    if node.qualified_op == "com.microsoft::Attention":
        return math.prod(dims(0)[:-1]) * math.prod(dims(1)) + 2 * out * dims(0)[-2:][0]
    return 2 * out * dims(1 if node.input(1) else 0)[-2:][0]
