"""Marks each node: tellers judge it, and converters offer other forms of it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from trtsub.converters.base import BaseConverter
from trtsub.converters.conversions import Conversions
from trtsub.ir.index import Graph, Node, free_tensors, walk, without_repeats
from trtsub.partition.refusals import Placement, Refusal, group_key, signature
from trtsub.partition.units import Mark
from trtsub.tellers.base import Teller, Verdict, first_refusal

# A converter's nodes may need converters in turn, but not for ever.
_DEEPEST = 6
_Above = tuple[BaseConverter, ...]


class Marker:
    """`wishes` judge the model's own nodes, and always win. `limits` judge what is to be built."""

    def __init__(
        self,
        graph: Graph,
        wishes: Sequence[Teller],
        limits: Sequence[Teller],
        conversions: Conversions,
    ) -> None:
        self._graph, self._conversions, self._limits = graph, conversions, limits
        self._unwanted = {
            node.name: Refusal("asked", verdict.reason, verdict.remedy)
            for node, within in _with_graphs(graph)
            if (verdict := first_refusal(wishes, node, within)).reason
        }
        self._verdicts: dict[str, Verdict] = {}

    @property
    def warnings(self) -> list[str]:
        """A warning for each of the user's converters that raised an exception."""
        return list(self._conversions.warnings.values())

    def mark(self, placement: Placement) -> dict[str, Mark]:
        """The mark of every node, those in bodies too."""
        marking = _Marking(self._unwanted, self._verdict, self._conversions, placement)
        marks = {n.name: marking.resolve(n, within, ()) for n, within in _with_graphs(self._graph)}
        return marks | {name: Mark(refusal) for name, refusal in placement.demoted.items()}

    def _verdict(self, node: Node, graph: Graph) -> Verdict:
        if node.name not in self._verdicts:
            self._verdicts[node.name] = first_refusal(self._limits, node, graph)
        return self._verdicts[node.name]


def _with_graphs(graph: Graph) -> Iterable[tuple[Node, Graph]]:
    for node in graph.nodes:
        for body in node.bodies.values():
            yield from _with_graphs(graph.body(body))
        yield node, graph


@dataclass(frozen=True)
class _Marking:
    unwanted: dict[str, Refusal]
    verdict: Callable[[Node, Graph], Verdict]
    conversions: Conversions
    placement: Placement

    def resolve(self, node: Node, graph: Graph, above: _Above) -> Mark:
        """The first form that passes: an eager converter's, the node's own, or a last resort."""
        if refusal := self.unwanted.get(node.name):
            return Mark(refusal)
        offers = self.conversions.converters_for(node) if len(above) < _DEEPEST else ()
        dropped = self.placement.dropped_converters
        lost = [name for each in offers if (name := type(each).__name__) in dropped]
        offers = [each for each in offers if type(each).__name__ not in dropped]
        # A converter renames the nodes in a body, which would hide those that are to stay out.
        if offers and node.bodies and any(each.name in self.unwanted for each in walk([node])):
            offers = []
        eager = [each for each in offers if not each.last_resort and each not in above]
        refusals = {}
        for converter in *eager, None, *(each for each in offers if each.last_resort):
            mark = (
                self._converted(converter, node, graph, above)
                if converter
                else self._as_it_is(node, graph, above)
            )
            if mark and mark.refusal is None:
                return mark
            if mark and mark.refusal:
                refusals[converter and id(converter)] = mark.refusal
        own = refusals.pop(None)
        if lost:
            own = replace(own, remedy=f"{lost[0]} was dropped, since {dropped[lost[0]]}")
        # Where a converter has tried, its excuse says more than the remedy.
        return Mark(replace(own, remedy=str(next(iter(refusals.values())))) if refusals else own)

    def _as_it_is(self, node: Node, graph: Graph, above: _Above) -> Mark:
        if (verdict := self.verdict(node, graph)).reason:
            return Mark(Refusal("limit", verdict.reason, verdict.remedy))
        alike = self.placement.refused_alike
        if refusal := alike and alike.get(signature(node, graph)):
            return Mark(refusal)
        bodies = {b: self._whole(graph.body(b), b.outputs, above) for b in node.bodies.values()}
        for inner in bodies.values():
            if inner.refusal:
                return Mark(inner.refusal.of("a node in its body stays on the CPU"))
        nodes = (node.with_bodies(lambda body: bodies[body].nodes),)
        converters = tuple(each for inner in bodies.values() for each in inner.converters)
        return Mark(self.placement.refused_groups.get(group_key(nodes)), nodes, (), converters)

    def _converted(
        self, converter: BaseConverter, node: Node, graph: Graph, above: _Above
    ) -> Mark | None:
        """The node's mark in the converter's form. None if the converter leaves the node alone."""
        conversion = self.conversions.apply(converter, node, graph)
        if conversion is None or not conversion.nodes:
            return Mark(Refusal("limit", conversion.excuse)) if conversion else None
        label = type(converter).__name__
        for member in conversion.claimed:
            if refusal := self.unwanted.get(member.name):
                return Mark(refusal.of(f"{label} would take in a {member.op} that stays out"))
        nodes = conversion.nodes
        written = (name for each in nodes for name in each.writes)
        results = [name for name in written if (graph.names.viewed(name) or name) in node.writes]
        form = graph.part(nodes, free_tensors(nodes), node.writes)
        inner = self._whole(form, results, (*above, converter))
        if refusal := inner.refusal or self.placement.refused_groups.get(group_key(inner.nodes)):
            return Mark(refusal.of(f"what {label} makes of it is refused too"))
        return Mark(None, inner.nodes, conversion.claimed, (converter, *inner.converters))

    def _whole(self, graph: Graph, outputs: Iterable[str], above: _Above) -> Mark:
        """All of a graph for one engine. A node that its readers claim need not pass by itself."""
        needed, marks = set(outputs), []
        for node in reversed(graph.nodes):
            if needed.isdisjoint(node.writes):
                continue
            mark = self.resolve(node, graph, above)
            if mark.refusal:
                return Mark(mark.refusal.of(node.qualified_op))
            marks.append(mark)
            needed.update(free_tensors(mark.nodes))
        nodes = without_repeats(node for mark in reversed(marks) for node in mark.nodes)
        converters = {id(each): each for mark in reversed(marks) for each in mark.converters}
        return Mark(None, tuple(nodes), (), tuple(converters.values()))
