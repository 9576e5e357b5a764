"""Finds the requests that an engine would answer wrongly, and in silence, for their values.

A backend gives zeros for an index out of range, where ONNX Runtime raises. OpenVINO wraps or rounds
large integers, and mishandles an empty Loop. Both may lose a NaN. The runtime sends such a
request to the CPU. It checks an input that is on the host as it stands, which costs the engine
nothing. For the rest, the engine counts them in one more output.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from trtsub.analysis.lookups import Lookup, lookups, source_among
from trtsub.backend_rules import Rules
from trtsub.ir.index import Graph, Node, walk
from trtsub.ir.op_facts import READS_SHAPE_ONLY, rounds_activations, size_inputs
from trtsub.passes.runtime_guards.nan_watch import KEEP_NAN, Losses, nan_watch
from trtsub.passes.runtime_guards.overflow_sum import with_overflow_sum
from trtsub.passes.runtime_guards.overflow_watch import Watch
from trtsub.passes.runtime_guards.unsafe_counter import UnsafeCounter
from trtsub.values import NonFinite

# Their integers are small, whatever they read, and are in range of what they count.
_COUNT = "ArgMax", "ArgMin", "NonMaxSuppression", "NonZero", "OneHot", "Sign"
_INTEGERS = "int32", "int64"
_LARGE_OPERAND = 1 << 15
_Ranges = dict[str, tuple[int, int]]


@dataclass(frozen=True)
class Guards:
    """What the runtime looks at, to know that an engine's answer to a request can be used."""

    # The engine's last outputs, where it needs them.
    unsafe_count: str | None = None
    overflow_sum: str | None = None
    # For each input that is an index: the least and the greatest that it may be.
    index_ranges: dict[str, tuple[int, int]] = field(default_factory=dict)
    # For some inputs of real numbers: what they must not hold.
    unsafe_reals: dict[str, NonFinite] = field(default_factory=dict)


@dataclass(frozen=True)
class RuntimeGuards:
    model: Graph
    rules: Rules
    # A decoder's keys and values need no watch: the residual stream takes a NaN to the logits.
    caches: Collection[str]

    def added_to(
        self, part: Graph, watch: Watch, from_the_host: Collection[str]
    ) -> tuple[Graph, Guards]:
        """`from_the_host` are a decoder's masks and positions, which need no watch."""
        counter = UnsafeCounter(part.overlay(), "unsafe")
        ranges, in_the_engine = self._index_checks(part)
        bounds = self.rules.integer_bounds
        large = self._possibly_large(part) if bounds else set()
        reals = self._reals_to_watch(part, watch, from_the_host)
        on_host = {
            n: reals.pop(n)
            for n in part.inputs
            if n in reals and self._needs_only_a_host_test(n, reals[n])
        }

        def check(graph: Graph) -> None:
            for node in graph.nodes:
                if node.bodies:
                    if self.rules.loops_need_an_iteration and _stacks_iterations(node):
                        counter.check_first_iteration(node)
                    node = counter.through_bodies(node, lambda body: check(graph.body(body)))
                elif node in in_the_engine:
                    node = counter.checking_indices(*in_the_engine[node])
                elif self._has_a_bound(node) and not large.isdisjoint(node.writes):
                    counter.check_magnitude(node, bounds[node.op])
                counter.patch.nodes.append(node)
                check_reals(node.writes)

        def check_reals(names: Iterable[str]) -> None:
            for name in filter(reals.__contains__, names):
                counter.check_real(name, reals[name])

        check_reals(part.inputs)
        check(part)
        counting, unsafe_count = counter.finished()
        graph, overflow_sum = with_overflow_sum(counting, watch)
        return graph, Guards(unsafe_count, overflow_sum, ranges, on_host)

    def _index_checks(self, part: Graph) -> tuple[_Ranges, dict[Node, tuple[Lookup, bool]]]:
        """The ranges of the inputs that are indices as they stand, and the other lookups to check.

        Each of those comes with whether its indices may be negative.
        """
        ranges: _Ranges = {}
        ops, others = dict[str, str](), dict[Node, tuple[Lookup, bool]]()
        for name in dict.fromkeys(name for node in walk(part.nodes) for name in node.origins):
            for each, graph in self._request_lookups.get(name, ()):
                if found := _input_range(each, graph, part, not each.node.domain):
                    _narrow(ranges, *found)
                else:
                    ops[name] = each.node.op
        of_converters = self._lookups_of_converters(part)
        for graph in _with_bodies(part):
            for each in lookups(graph):
                if any(ops.get(name) == each.node.op for name in each.node.origins):
                    wrap = graph.producer(each.indices, "Where")
                    others[each.node] = each, not wrap or ops.keys().isdisjoint(wrap.origins)
                elif self._is_for_all_iterations(each, graph):
                    others[each.node] = each, True
                elif each.node in of_converters:
                    if found := _input_range(each, graph, part, may_be_negative=False):
                        _narrow(ranges, *found)
                    else:
                        others[each.node] = each, False
        return ranges, others

    def _reals_to_watch(
        self, part: Graph, watch: Watch, spared: Collection[str]
    ) -> dict[str, NonFinite]:
        suspects = self._not_only_of_shapes.difference(self.caches, spared)
        inputs = [name for name in part.inputs if name in suspects]
        # A rewritten mask may put a NaN into other rows than the original does. That is harmless
        # only where any NaN in an output counts as an overflow.
        keeps = self._keeps_nan.union(self.rules.passes_nan_on if watch.tensors else ())
        if any(map(rounds_activations, walk(part.nodes))):
            # Beside a quantizer, a backend may put a clamp after any node.
            keeps = frozenset()
        found = nan_watch(part, keeps, inputs, self._losses_after_a_cut)
        # What is watched for an overflow sends a NaN to the fallback already.
        return {name: kinds for name, kinds in found.items() if name not in watch.covered}

    def _needs_only_a_host_test(self, name: str, kinds: NonFinite) -> bool:
        """Whether the runtime's test of an array on the host is enough for this input.

        That is so if it is never on a device, or only when an engine that watched for it made it.
        """
        if (later := self._losses_after_a_cut) is None:
            return True
        return name in self._made_by_segments and kinds in later.before_any_where[name]

    @property
    def _keeps_nan(self) -> frozenset[str]:
        return KEEP_NAN.union(self.rules.keeps_nan)

    @cached_property
    def _made_by_segments(self) -> set[str]:
        return {name for node in walk(self.model.nodes) if not node.bodies for name in node.writes}

    @cached_property
    def _losses_after_a_cut(self) -> Losses | None:
        if self.rules.has_inputs_on_the_host:
            return None
        losses = Losses(self._keeps_nan)
        losses.follow_back(self.model)
        return losses

    @cached_property
    def _not_only_of_shapes(self) -> set[str]:
        """The model's tensors that depend on the values of a request in any way."""
        given = set(self.model.inputs)
        for node in walk(self.model.nodes):
            if node.op not in READS_SHAPE_ONLY and not given.isdisjoint(node.reads):
                given.update(node.writes, *(body.inputs for body in node.bodies.values()))
        return given

    def _lookups_of_converters(self, part: Graph) -> set[Node]:
        """The lookups that converters have written, and whose indices come from the request."""
        own = {*self._request_lookups, *self._loops}
        given = {name for name in part.inputs if name in self._of_the_request}
        for node in walk(part.nodes):
            is_converted = node.name not in self._model_nodes
            # A converter that clips its indices, or chooses among them, has seen to their range.
            is_bounded = is_converted and node.op in ("Clip", "Min", "Mod", "Where")
            integers = (n for n in _data_inputs(node) if part.tensor(n).dtype in _INTEGERS)
            if not (is_bounded or given.isdisjoint(integers)):
                given.update(_following_values(node))
            given.update(self._of_the_request.intersection(node.writes))
        return {
            each.node
            for graph in _with_bodies(part)
            for each in lookups(graph)
            if each.indices in given and own.isdisjoint(each.node.origins)
        }

    @cached_property
    def _model_nodes(self) -> set[str]:
        return {node.name for node in walk(self.model.nodes)}

    def _is_for_all_iterations(self, lookup: Lookup, graph: Graph) -> bool:
        """Whether a converter made it of a Loop's body, whose own lookups it no longer names."""
        is_of_a_loop = not self._loops.isdisjoint(lookup.node.origins)
        return is_of_a_loop and not graph.is_constant(lookup.indices)

    @cached_property
    def _loops(self) -> set[str]:
        return {node.name for node in walk(self.model.nodes) if node.op == "Loop"}

    def _has_a_bound(self, node: Node) -> bool:
        # The nodes that replace a division stay within the magnitude of its operands.
        is_division = not self._divisions.isdisjoint(node.origins)
        return node.qualified_op in self.rules.integer_bounds and not is_division

    @cached_property
    def _divisions(self) -> set[str]:
        return {node.name for node in walk(self.model.nodes) if node.op in ("Div", "Mod")}

    @cached_property
    def _of_the_request(self) -> set[str]:
        """The model's tensors that grow with the values of a request."""
        given = set(self.model.inputs)
        for node in walk(self.model.nodes):
            if not given.isdisjoint(_data_inputs(node)):
                given.update(_following_values(node))
        return given

    @cached_property
    def _request_lookups(self) -> dict[str, list[tuple[Lookup, Graph]]]:
        """By node: the lookups whose indices come from the values of a request."""
        found: dict[str, list[tuple[Lookup, Graph]]] = {}
        for graph in _with_bodies(self.model):
            for each in lookups(graph):
                if each.indices in self._of_the_request:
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


def _input_range(
    lookup: Lookup, graph: Graph, part: Graph, may_be_negative: bool
) -> tuple[str, int, int] | None:
    """The input of `part` that is the lookup's index, with the least and most that it may be."""
    source, length = source_among(part.inputs, lookup.indices, graph), lookup.length(graph)
    return (source, -length * may_be_negative, length - 1) if source and length else None


def _narrow(ranges: _Ranges, name: str, least: int, most: int) -> None:
    low, high = ranges.get(name, (least, most))
    ranges[name] = max(low, least), min(high, most)


def _has_a_large_operand(node: Node, graph: Graph) -> bool:
    """A size times a large constant can outgrow 32 bits, although no input's value does."""
    names = node.inputs if node.op in ("Add", "Mul", "Sub") else ()
    values = (graph.tensor(name).value for name in names if graph.tensor(name).dtype == "int64")
    return any(each is not None and (np.abs(each) >= _LARGE_OPERAND).any() for each in values)


def _data_inputs(node: Node) -> list[str]:
    return [name for name in node.reads if name not in size_inputs(node) or node.op == "Range"]


def _stacks_iterations(node: Node) -> bool:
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
