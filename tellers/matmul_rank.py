from dataclasses import dataclass

from trtsub.graph.index import Graph, Node
from trtsub.tellers.base import Teller, Verdict
from trtsub.tellers.fully_connected import is_fully_connected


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
