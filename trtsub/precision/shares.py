"""Tells which precision a graph, and each of its convolutions and matrix products, runs in."""

from trtsub.analysis.work import MATRIX_OPS
from trtsub.ir.index import Graph, Node, walk
from trtsub.ir.op_facts import QUANTIZERS
from trtsub.ir.tensors import HALF_TYPES
from trtsub.options.precision import NumberFormat
from trtsub.partition.segments import Segment

_LABELS = {each.dtype: str(each) for each in NumberFormat if each is not NumberFormat.TF32}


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
        # Two operands that are cast up from 16 bits only ask for sums in fp32.
        casts = [graph.producer(node.input(n), "Cast") for n in (0, 1)]
        sources = [each.inputs[0] for each in casts if each]
        is_narrow = [graph.tensor(name).dtype for name in sources] == ["float16"] * 2
        return label(sources[0] if is_narrow else node.inputs[0])
    stored = label(weight.inputs[0])
    return stored if data else f"{label(node.inputs[0])} with {stored} weights"


def is_lowered(graph: Graph) -> bool:
    """Whether any node is quantized, or computes in 16 bits."""
    return any(
        node.op in QUANTIZERS or graph.tensor(node.writes[0]).dtype in HALF_TYPES
        for node in walk(graph.nodes)
    )


def is_exact(segment: Segment, graph: Graph) -> bool:
    """Whether an engine's graph computes what the segment's nodes do, up to float32 rounding."""
    return not (is_lowered(graph) or any(each.inexact for each in segment.converters))
