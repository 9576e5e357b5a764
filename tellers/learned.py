from collections.abc import Iterable
from typing import Any

from trtsub.graph.index import Graph, Node, walk
from trtsub.graph.op_facts import size_inputs
from trtsub.tellers.base import Teller, Verdict


class LearnedTeller(Teller):
    """Repeats what the backend's parser and builder have refused."""

    def __init__(self) -> None:
        self._by_signature: dict[str, dict[Any, str]] = {}
        self._by_names: dict[tuple[str, ...], str] = {}

    def learn_alike(self, node: Node, graph: Graph, reason: str) -> None:
        """Refuses every node with the same attributes, and the same kinds of input."""
        self._by_signature.setdefault(node.op, {})[signature(node, graph)] = reason

    def learn_group(self, nodes: Iterable[Node], reason: str) -> None:
        """Refuses just these nodes, together."""
        self._by_names[_names(nodes)] = reason

    def refusal_of_group(self, nodes: Iterable[Node]) -> str | None:
        return self._by_names.get(_names(nodes)) if self._by_names else None

    def tell(self, node: Node, graph: Graph) -> Verdict:
        refusals = self._by_signature.get(node.op)
        reason = refusals and refusals.get(signature(node, graph))
        return Verdict.refuse(reason) if reason else Verdict.accept()


def signature(node: Node, graph: Graph) -> tuple[Any, ...]:
    # Whether TensorRT takes a computed size depends on what computes it.
    if node.bodies or not all(map(graph.is_constant, size_inputs(node))):
        return (node.name,)
    described = []
    for name in filter(None, node.inputs):
        tensor = graph.tensor(name)
        value = None if tensor.value is None else tensor.value.tobytes()
        described.append((tensor.dtype, tensor.shape, graph.is_constant(name), value))
    return node.kind, *described


def _names(nodes: Iterable[Node]) -> tuple[str, ...]:
    return tuple(node.name for node in walk(nodes))
