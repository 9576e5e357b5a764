import re
from collections.abc import Sequence
from dataclasses import dataclass

from trtsub.ir.index import Graph, Node
from trtsub.ir.patterns import matching_glob
from trtsub.tellers.base import Teller, Verdict

_MARK = "skip_quant"
_COMPONENT = re.compile(r"(?:^|[/.:])(skip_quant(?:_\d+)?)(?:$|[/.:])")
_OFF = ("0", "false")


@dataclass(frozen=True)
class SkipQuantTeller(Teller):
    """Keeps the nodes that are marked skip_quant on the CPU, where trtsub quantizes nothing."""

    globs: Sequence[str] = ()

    def tell(self, node: Node, graph: Graph) -> Verdict:
        mark = self._mark(node)
        return Verdict.refuse(f"it is marked skip_quant by {mark}") if mark else Verdict.accept()

    def _mark(self, node: Node) -> str | None:
        if glob := matching_glob(node.name, self.globs):
            return f"the option's pattern '{glob}'"
        if str(node.annotations.get(_MARK, "0")).strip().lower() not in _OFF:
            return "an attribute or a metadata key"
        for holder, text in ("name", node.name), ("scope", node.annotations.get("op_namescope")):
            if found := _COMPONENT.search(text or ""):
                return f"'{found[1]}' in its {holder}"
        return None
