from collections.abc import Callable
from dataclasses import dataclass

from trtsub.ir.index import Graph, Node
from trtsub.tellers.base import Teller, Verdict


@dataclass(frozen=True)
class OpTypeTeller(Teller):
    """Refuses the ops that `allows` does not. In `reason`, {op} stands for the node's op."""

    allows: Callable[[Node, Graph], bool]
    reason: str = "{op} is not among the allowed ops"

    def tell(self, node: Node, graph: Graph) -> Verdict:
        if self.allows(node, graph):
            return Verdict.accept()
        return Verdict.refuse(self.reason.replace("{op}", node.qualified_op))
