from dataclasses import dataclass

from trtsub.graph.index import Graph, Node
from trtsub.tellers.base import Teller, Verdict
from trtsub.tellers.fully_connected import is_fully_connected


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
