"""The tellers of MatMul and Gemm, which tell a fully connected layer from other products."""

from dataclasses import dataclass

from trtsub.ir.index import Graph, Node
from trtsub.tellers.base import Teller, Verdict
from trtsub.tellers.neighbours import is_weight


def is_fully_connected(node: Node, graph: Graph) -> bool:
    """A Gemm, or a MatMul with a constant 2-D weight, which may be quantized."""
    if node.qualified_op != "MatMul":
        return node.qualified_op == "Gemm"
    return is_weight(graph, node.input(1)) and graph.tensor(node.input(1)).rank == 2


@dataclass(frozen=True)
class ColDimsTeller(Teller):
    """Judges how many leading dimensions of a fully connected layer's input become rows."""

    least: int = 0
    most: int = 8

    def tell(self, node: Node, graph: Graph) -> Verdict:
        count = _col_dims(node, graph) if is_fully_connected(node, graph) else None
        if count is None or self.least <= count <= self.most:
            return Verdict.accept()
        return Verdict.refuse(
            f"it is fully connected with col-dims {count}, and {self.least} to {self.most} pass"
        )


def _col_dims(node: Node, graph: Graph) -> int | None:
    data = node.inputs[0]
    while step := graph.producer(data, "DequantizeLinear", "Identity", "QuantizeLinear"):
        data = step.inputs[0]
    flatten = graph.producer(data, "Flatten")
    axis: int = flatten.attrs.get("axis", 1) if flatten else -1
    rank = graph.tensor(flatten.inputs[0] if flatten else data).rank
    return axis if axis >= 0 else rank and rank + axis


@dataclass(frozen=True)
class MatMulRankTeller(Teller):
    """Judges the ranks of a MatMul's operands. A fully connected layer is exempt."""

    min_rank: int = 1
    max_rank: int = 8

    def tell(self, node: Node, graph: Graph) -> Verdict:
        if node.qualified_op != "MatMul" or is_fully_connected(node, graph):
            return Verdict.accept()
        for rank in (graph.tensor(name).rank for name in node.inputs):
            if rank is not None and not self.min_rank <= rank <= self.max_rank:
                return Verdict.refuse(
                    f"an operand has rank {rank}, and ranks {self.min_rank} to {self.max_rank} pass"
                )
        return Verdict.accept()
