from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass

from trtsub.errors import CompileError
from trtsub.ir.index import Graph, Node


@dataclass(frozen=True)
class Verdict:
    reason: str | None = None
    remedy: str = ""

    @staticmethod
    def accept() -> "Verdict":
        return _ACCEPTED

    @staticmethod
    def refuse(reason: str, remedy: str = "") -> "Verdict":
        """A good reason gives the value seen. A remedy says what would change the verdict."""
        if not reason:
            raise ValueError("a refusal needs a reason")
        return Verdict(str(reason), str(remedy))

    def __bool__(self) -> bool:
        return self.reason is None


_ACCEPTED = Verdict()


class Teller(ABC):
    """A node goes into an engine only if every teller accepts it."""

    @abstractmethod
    def tell(self, node: Node, graph: Graph) -> Verdict:
        """Accepts the node, or refuses it with a reason. It must not change the node or
        the graph.
        """


def first_refusal(tellers: Iterable[Teller], node: Node, graph: Graph) -> Verdict:
    for teller in tellers:
        try:
            verdict = teller.tell(node, graph)
            if not isinstance(verdict, Verdict):
                raise TypeError(f"it returned {verdict!r}, and must return a Verdict")
        except Exception as error:
            raise CompileError(
                f"The teller {type(teller).__name__} failed on node '{node.name}': "
                f"{type(error).__name__}: {error}"
            ) from error
        if verdict.reason is not None:
            return verdict
    return _ACCEPTED
