from dataclasses import dataclass

from trtsub.backends.protocol import Limits
from trtsub.ir.index import Graph, Node
from trtsub.tellers.base import Teller, Verdict


@dataclass(frozen=True)
class TensorTypeTeller(Teller):
    """Judges the type and rank of each tensor that a node touches."""

    limits: Limits

    def tell(self, node: Node, graph: Graph) -> Verdict:
        for name in filter(None, (*node.inputs, *node.outputs)):
            tensor = graph.tensor(name)
            if not tensor.dtype:
                return Verdict.refuse(f"the type of '{name}' cannot be inferred")
            if tensor.dtype == "float64":
                return Verdict.refuse(
                    "it works on float64, which an engine would narrow silently; float32 passes"
                )
            if tensor.dtype not in self.limits.dtypes:
                kind = "string" if tensor.dtype == "object" else tensor.dtype
                return Verdict.refuse(f"it works on {kind} values, which an engine cannot hold")
            if (tensor.rank or 0) > self.limits.max_rank:
                return Verdict.refuse(
                    f"it has a tensor of rank {tensor.rank}; at most {self.limits.max_rank} passes"
                )
        return Verdict.accept()
