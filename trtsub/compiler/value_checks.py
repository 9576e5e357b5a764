"""Finds the requests that an engine would answer wrongly, and in silence, for their values.

A backend gives zeros for an index out of range, where ONNX Runtime raises. OpenVINO wraps or rounds
large integers, and mishandles a Loop of no turns. The runtime sends such a request to the CPU. It
checks an index that is an input as it stands, which costs the engine nothing. For the rest, the
engine counts them in one more output.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from trtsub.compiler.overflow_sum import with_overflow_sum
from trtsub.compiler.overflow_watch import Watch
from trtsub.compiler.tally import Tally
from trtsub.graph.index import Graph, Node, walk
from trtsub.graph.lookups import Lookup, lookups, source_among
from trtsub.graph.op_facts import READS_SHAPE_ONLY, size_inputs

# Their integers are small, whatever they read, and are in range of what they count.
_COUNT = "ArgMax", "ArgMin", "NonMaxSuppression", "NonZero", "OneHot", "Sign"
_INTEGERS = "int32", "int64"
_LARGE_OPERAND = 1 << 15


@dataclass(frozen=True)
class CheckedGraph:
    # The engine's graph. Its last outputs are the next two, where it needs them.
    graph: Graph
    unsafe_count: str | None
    overflow_sum: str | None
    # For each input that is an index: the least and the greatest that it may be.
    index_ranges: dict[str, tuple[int, int]]


@dataclass(frozen=True)
class ValueChecks:
    model: Graph
    # For each op whose integers the backend computes exactly only below some magnitude: that.
    integer_bounds: Mapping[str, int]
    loops_need_a_turn: bool

    def of(self, part: Graph, watch: Watch) -> CheckedGraph:
        counter, ranges, rest = _Counter(part.overlay(), "unsafe"), dict[str, tuple[int, int]](), {}
        for name in dict.fromkeys(name for node in walk(part.nodes) for name in node.origins):
            for each, graph in self._request_lookups.get(name, ()):
                source, length = source_among(part.inputs, each.indices, graph), each.length(graph)
                if source and length:
                    least = -length if not each.node.domain else 0
                    low, high = ranges.get(source, (least, length - 1))
                    ranges[source] = max(low, least), min(high, length - 1)
                else:
                    rest[name] = each.node.op
        large = self._possibly_large(part) if self.integer_bounds else set()

        def check(graph: Graph) -> None:
            built = {each.node: each for each in lookups(graph)}
            for node in graph.nodes:
                if node.bodies:
                    if self.loops_need_a_turn and _stacks_turns(node):
                        counter.check_first_turn(node)
                    node = counter.through_bodies(node, lambda body: check(graph.body(body)))
                elif node in built and any(rest.get(name) == node.op for name in node.origins):
                    wrap = graph.producer(built[node].indices, "Where")
                    is_wrapped = wrap and not rest.keys().isdisjoint(wrap.origins)
                    node = counter.checking_indices(built[node], may_be_negative=not is_wrapped)
                elif node in built and self._is_for_all_turns(built[node], graph):
                    node = counter.checking_indices(built[node], may_be_negative=True)
                elif self._has_a_bound(node) and not large.isdisjoint(node.writes):
                    counter.check_magnitude(node, self.integer_bounds[node.op])
                counter.patch.nodes.append(node)

        check(part)
        counting, unsafe_count = counter.finished()
        graph, overflow_sum = with_overflow_sum(counting, watch)
        return CheckedGraph(graph, unsafe_count, overflow_sum, ranges)

    def _is_for_all_turns(self, lookup: Lookup, graph: Graph) -> bool:
        """Whether a converter made it of a Loop's body, whose own lookups it no longer names."""
        is_of_a_loop = not self._loops.isdisjoint(lookup.node.origins)
        return is_of_a_loop and not graph.is_constant(lookup.indices)

    @cached_property
    def _loops(self) -> set[str]:
        return {node.name for node in walk(self.model.nodes) if node.op == "Loop"}

    def _has_a_bound(self, node: Node) -> bool:
        # The nodes that replace a division stay within the magnitude of its operands.
        is_division = not self._divisions.isdisjoint(node.origins)
        return node.qualified_op in self.integer_bounds and not is_division

    @cached_property
    def _divisions(self) -> set[str]:
        return {node.name for node in walk(self.model.nodes) if node.op in ("Div", "Mod")}

    @cached_property
    def _request_lookups(self) -> dict[str, list[tuple[Lookup, Graph]]]:
        """By node: the lookups whose indices come from the values of a request."""
        model, given = self.model, set(self.model.inputs)
        for node in walk(model.nodes):
            data = (n for n in node.reads if n not in size_inputs(node) or node.op == "Range")
            if not given.isdisjoint(data):
                given.update(_following_values(node))
        found: dict[str, list[tuple[Lookup, Graph]]] = {}
        for graph in _with_bodies(model):
            for each in lookups(graph):
                if each.indices in given:
                    found.setdefault(each.node.name, []).append((each, graph))
        return found

    def _possibly_large(self, part: Graph) -> set[str]:
        """The integers whose magnitude depends on the inputs' values, or on a large constant."""
        by_value = set(part.inputs)
        for node in walk(part.nodes):
            numbers = (n for n in node.reads if part.tensor(n).dtype != "bool")
            if not by_value.isdisjoint(numbers) or _has_a_large_operand(node, part):
                by_value.update(_following_values(node))
        return {name for name in by_value if part.tensor(name).dtype in _INTEGERS}


def _has_a_large_operand(node: Node, graph: Graph) -> bool:
    """A size times a large constant can outgrow 32 bits, although no input's value does."""
    names = node.inputs if node.op in ("Add", "Mul", "Sub") else ()
    values = (graph.tensor(name).value for name in names if graph.tensor(name).dtype == "int64")
    return any(each is not None and (np.abs(each) >= _LARGE_OPERAND).any() for each in values)


def _stacks_turns(node: Node) -> bool:
    return node.op == "Loop" and len(node.outputs) > len(node.inputs[2:])


def _following_values(node: Node) -> list[str]:
    """The node's results, and its bodies' inputs, that grow with the values that it reads."""
    if node.op in (*READS_SHAPE_ONLY, *_COUNT):
        return []
    first = 2 if node.op == "Loop" else 0
    inner = [name for body in node.bodies.values() for name in body.inputs[first:]]
    return [*node.writes[: 1 if node.op == "TopK" else None], *inner]


def _with_bodies(graph: Graph) -> Iterator[Graph]:
    yield graph
    for node in graph.nodes:
        for body in node.bodies.values():
            yield from _with_bodies(graph.body(body))


class _Counter(Tally):
    """Writes the nodes that count unsafe values, among an engine's own."""

    def checking_indices(self, lookup: Lookup, may_be_negative: bool) -> Node:
        """Counts the lookup's bad indices. None may be negative if a converter has wrapped them."""
        node, op = lookup.node, self.patch.op
        indices = self.patch.cast(lookup.indices, "int64")
        axes = np.array(lookup.axes if node.op.endswith("ND") else lookup.axes[0])
        lengths = op("Gather", op("Shape", lookup.table, dtype="int64"), axes)
        zero = self.patch.constant(np.array(0))
        least = op("Sub", zero, lengths) if may_be_negative else zero
        below, within = (op("Less", indices, each, dtype="bool") for each in (least, lengths))
        is_bad = op("Or", below, op("Not", within))
        self._count(is_bad)
        if node.op == "Gather":
            return node
        # The other ops would read or write memory that is not theirs.
        inputs = list(node.inputs)
        inputs[lookup.position] = op("Where", is_bad, zero, indices, dtype="int64")
        return node.rewired(inputs)

    def check_magnitude(self, node: Node, bound: int) -> None:
        """The node is repeated in float32, which is near enough to tell a magnitude."""
        op, tensor = self.patch.op, self._graph.tensor
        limit = self.patch.constant(np.array(bound, np.float32))
        if node.op == "Cast":
            if "float" in tensor(node.inputs[0]).dtype:
                size = op("Abs", self.patch.cast(node.inputs[0], "float32"))
                # An infinity has no integer on any backend, and models mask what comes of it.
                infinity = self.patch.constant(np.array(np.inf, np.float32))
                tests = (
                    op("Less", *pair, dtype="bool") for pair in ((limit, size), (size, infinity))
                )
                self._count(op("And", *tests))
            return
        count = 1 if node.op.startswith(("CumSum", "Reduce")) else len(node.inputs)
        operands = checked = [self.patch.cast(name, "float32") for name in node.inputs[:count]]
        if node.op not in ("Add", "CumSum", "Mul", "Sub"):
            # A partial sum may be larger than the whole.
            operands = [op("Abs", name) for name in operands]
        result = self.patch.tensor("float32")
        twin = node.rewired([*operands, *node.inputs[count:]], [result])
        self.patch.nodes.append(twin.renamed(self._graph.names.derived(result, node.op)))
        for name in (result, *checked):
            self._count(op("Less", limit, op("Abs", name), dtype="bool"))

    def check_first_turn(self, loop: Node) -> None:
        """Counts a request as unsafe if the Loop's body would never run."""
        for name in filter(None, loop.inputs[:2]):
            value = self._graph.constant(name)
            if value is None or not (value > 0).all():
                number, half = self.patch.cast(name, "float32"), np.array(0.5, np.float32)
                self._count(self.patch.op("Less", number, self.patch.constant(half), dtype="bool"))

    def _count(self, is_bad: str) -> None:
        self.add_sum_of(self.patch.cast(is_bad, "float32"))
