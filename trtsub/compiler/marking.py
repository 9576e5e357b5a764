"""Marks each node: tellers judge it, and converters offer other forms of it."""

from collections.abc import Iterable, Sequence

from trtsub.converters.base import Converter
from trtsub.converters.driver import Driver, without_repeats
from trtsub.graph.index import Graph, Node, free_tensors
from trtsub.partition.units import Mark
from trtsub.tellers.base import Teller, first_refusal
from trtsub.tellers.learned import LearnedTeller

# A converter's nodes may need converters in turn, but not for ever.
_DEEPEST = 6


class Marker:
    """`wishes` judge the model's own nodes, and always win. `limits` judge what is to be built."""

    def __init__(self, wishes: Sequence[Teller], limits: Sequence[Teller], driver: Driver) -> None:
        self.learned = LearnedTeller()
        self.inexact: dict[str, str] = {}
        self._wishes, self._limits, self._driver = wishes, limits, driver
        self._unwanted: dict[str, str | None] = {}
        self._beyond_limits: dict[str, str | None] = {}

    def mark(self, graph: Graph) -> dict[str, Mark]:
        """The mark of every node, those in bodies too."""
        marks: dict[str, Mark] = {}
        self._mark_all(graph, marks)
        return marks

    def _mark_all(self, graph: Graph, marks: dict[str, Mark]) -> None:
        for node in graph.nodes:
            for body in node.bodies.values():
                self._mark_all(graph.body(body), marks)
            if node.name not in self._unwanted:
                self._unwanted[node.name] = first_refusal(self._wishes, node, graph)
            marks[node.name] = self._resolve(node, graph, ())

    def _resolve(self, node: Node, graph: Graph, above: tuple[Converter, ...]) -> Mark:
        """The first form that passes: an eager converter's, the node's own, or a last resort."""
        if reason := self._unwanted.get(node.name):
            return Mark(reason)
        offers = self._driver.converters_for(node) if len(above) < _DEEPEST else ()
        excuses = []
        for converter in offers:
            if not converter.last_resort and converter not in above:
                mark = self._converted(converter, node, graph, above)
                if mark.reason is None:
                    return mark
                excuses.append(mark.reason)
        own = self._as_it_is(node, graph, above)
        if own.reason is None:
            return own
        for converter in offers:
            if converter.last_resort:
                mark = self._converted(converter, node, graph, above)
                if mark.reason is None:
                    return mark
                excuses.append(mark.reason)
        if excuse := next(filter(None, excuses), None):
            return Mark(f"{own.reason.removesuffix('; a converter could lower it')}; {excuse}")
        return own

    def _as_it_is(self, node: Node, graph: Graph, above: tuple[Converter, ...]) -> Mark:
        if node.name not in self._beyond_limits:
            self._beyond_limits[node.name] = first_refusal(self._limits, node, graph)
        if reason := self._beyond_limits[node.name] or self.learned.tell(node, graph).reason:
            return Mark(reason)
        bodies = {b: self._lower(graph.body(b), b.outputs, above) for b in node.bodies.values()}
        for inner in bodies.values():
            if inner.reason:
                return Mark(f"a node in its body stays on the CPU: {inner.reason}")
        lowered = (node.with_bodies(lambda body: bodies[body].lowered),)
        converters = tuple(name for inner in bodies.values() for name in inner.converters)
        return Mark(self.learned.refusal_of_group(lowered), lowered, (), converters)

    def _converted(
        self, converter: Converter, node: Node, graph: Graph, above: tuple[Converter, ...]
    ) -> Mark:
        """An empty reason means that the converter had nothing to say about the node."""
        conversion = self._driver.apply(converter, node, graph)
        if conversion is None or not conversion.nodes:
            return Mark(conversion.excuse if conversion else "")
        label = type(converter).__name__
        for member in conversion.claimed:
            if reason := self._unwanted.get(member.name):
                return Mark(f"{label} would take in a {member.op} that stays out: {reason}")
        nodes = conversion.nodes
        views = [
            n for each in nodes for n in each.writes if (graph.names.viewed(n) or n) in node.writes
        ]
        form = graph.part(nodes, free_tensors(nodes), node.writes)
        inner = self._lower(form, views, (*above, converter))
        if reason := inner.reason or self.learned.refusal_of_group(inner.lowered):
            return Mark(f"what {label} makes of it is refused too: {reason}")
        if converter.inexact:
            self.inexact[label] = converter.inexact
        return Mark(None, inner.lowered, conversion.claimed, (label, *inner.converters))

    def _lower(self, graph: Graph, outputs: Iterable[str], above: tuple[Converter, ...]) -> Mark:
        """All of a graph for one engine. A node that its readers claim need not pass by itself."""
        needed, marks = set(outputs), []
        for node in reversed(graph.nodes):
            if needed.isdisjoint(node.writes):
                continue
            mark = self._resolve(node, graph, above)
            if mark.reason is not None:
                return Mark(f"{node.qualified_op}: {mark.reason}")
            marks.append(mark)
            needed.update(free_tensors(mark.lowered))
        lowered = without_repeats(node for mark in reversed(marks) for node in mark.lowered)
        converters = dict.fromkeys(name for mark in reversed(marks) for name in mark.converters)
        return Mark(None, tuple(lowered), (), tuple(converters))
