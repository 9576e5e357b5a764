from dataclasses import dataclass

import numpy as np

from trtsub.graph.index import Graph, Node
from trtsub.tellers.base import Teller, Verdict

# Arithmetic on sizes is short. The limit keeps marking linear.
_LONGEST_SEARCH = 200


@dataclass(frozen=True)
class NarrowIntegerTeller(Teller):
    """Refuses the integer arithmetic that a backend with `narrow_integers` would get wrong."""

    backend: str

    def tell(self, node: Node, graph: Graph) -> Verdict:
        op, dtype = node.qualified_op, graph.tensor(node.input(0)).dtype
        if op in ("Add", "Mul", "Sub") and dtype in ("int8", "uint8"):
            return Verdict.refuse(f"{self.backend} saturates {dtype}, where ONNX Runtime wraps")
        if op in ("Div", "Mod") and dtype in ("int32", "int64") and not _is_a_size(node, graph):
            return Verdict.refuse(f"{self.backend} divides integers as floats, inexactly past 2^24")
        # To Slice, Clip and Min or Max, a huge bound means no bound, and saturating it is right.
        for name in () if op in ("Clip", "Max", "Min", "Slice") else node.inputs:
            if graph.is_constant(name) and graph.tensor(name).dtype == "int64":
                value = graph.tensor(name).value
                if value is not None and (value.astype(np.int32) != value).any():
                    return Verdict.refuse(f"{self.backend} would cut '{name}' to 32 bits")
        return Verdict.accept()


def _is_a_size(node: Node, graph: Graph) -> bool:
    """Whether its first input comes from shapes and constants alone."""
    pending, seen = [node.inputs[0]], set[str]()
    while pending and len(seen) < _LONGEST_SEARCH:
        name = pending.pop()
        if name in seen or graph.is_constant(name):
            continue
        seen.add(name)
        producer = graph.producer(name)
        if producer is None:
            return False
        pending += () if producer.op in ("Shape", "Size") else producer.reads
    return not pending
