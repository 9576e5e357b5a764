"""Finds a Gather whose indices follow from shapes alone, and lie outside its data.

Shape inference cannot see that, and it is how a mask or a table of positions proves too short.
"""

from collections.abc import Mapping

from trtsub.backends.cpu import Cpu
from trtsub.errors import OptionError
from trtsub.ir.evaluating import evaluate
from trtsub.ir.index import Graph, Node
from trtsub.ir.op_facts import is_random
from trtsub.ir.tensors import Tensor
from trtsub.values import Array

_MOST_ELEMENTS = 1 << 22


class Indices:
    """Follows the indices of one request, whose `tensors` it has. Give it the nodes in order."""

    def __init__(self, graph: Graph, tensors: Mapping[str, Tensor]) -> None:
        self._graph, self._tensors = graph, tensors
        # The tensors that need no data, but are too large for inference to carry their values.
        self._makers: dict[str, tuple[int, Node]] = {}

    def why_outside(self, node: Node) -> str:
        results = [self._tensors[name] for name in node.writes]
        if (
            all(map(self._is_computable, node.reads))
            and all(each.sized and each.size <= _MOST_ELEMENTS for each in results)
            and not (node.bodies or is_random(node))
        ):
            self._makers |= dict.fromkeys(node.writes, (len(self._makers), node))
        if node.qualified_op not in ("Gather", "GatherElements"):
            return ""
        dims = self._tensors[node.inputs[0]].dims
        indices = self._value(node.inputs[1]) if dims else None
        if dims is None or indices is None or not indices.size:
            return ""
        length = dims[node.attrs.get("axis", 0) % len(dims)]
        outside = [each for each in (indices.max(), indices.min()) if not -length <= each < length]
        return f"index {outside[0]} is outside an axis of size {length}" if outside else ""

    def _is_computable(self, name: str) -> bool:
        return name in self._makers or self._tensors[name].value is not None

    def _value(self, name: str) -> Array | None:
        if self._tensors[name].value is not None or name not in self._makers:
            return self._tensors[name].value
        needed: dict[int, Node] = {}
        feed, pending = {}, [name]
        while pending:
            each = pending.pop()
            if (value := self._tensors[each].value) is not None:
                feed[each] = value
            elif (maker := self._makers[each])[0] not in needed:
                needed[maker[0]] = maker[1]
                pending += maker[1].reads
        inputs = [each for each in feed if each not in self._graph.initializers]
        part = self._graph.part([needed[order] for order in sorted(needed)], inputs, [name])
        try:
            return next(evaluate(Cpu(threads=1, optimize=False), part, [feed]))[name]  # type: ignore[no-any-return]
        except OptionError:
            return None
