from collections.abc import Sequence
from dataclasses import dataclass

from trtsub.ir.index import Graph, Node
from trtsub.ir.patterns import matching_glob, names_op
from trtsub.tellers.base import Teller, Verdict


@dataclass(frozen=True)
class ExclusionTeller(Teller):
    """Refuses the nodes that the user named in `cpu_ops` or `cpu_nodes`."""

    ops: Sequence[str]
    globs: Sequence[str]

    def tell(self, node: Node, graph: Graph) -> Verdict:
        if names_op(self.ops, node):
            return Verdict.refuse(f"cpu_ops lists {node.op}")
        if glob := matching_glob(node.name, self.globs):
            return Verdict.refuse(f"its name matches '{glob}' in cpu_nodes")
        return Verdict.accept()
