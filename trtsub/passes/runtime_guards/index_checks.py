"""Decides where to check each index and each length that may be out of range."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain

from trtsub.analysis.lookups import Lookup, lookups, row_lengths, source_among
from trtsub.ir.index import Graph, Node, walk
from trtsub.passes.runtime_guards.index_proofs import unproven
from trtsub.passes.runtime_guards.request_values import INTEGERS, data_inputs, following_values
from trtsub.shapes.symbolic.shapes import SymbolicShapes

_LARGEST = 2**63 - 1
# By the name of their node: the model's lookups that have no check yet.
_Pending = dict[str, list[Lookup]]
# Each with the graph or the body that has its node.
Lookups = dict[Lookup, Graph]
_Finder = Callable[[Graph], Iterator[Lookup]]


@dataclass(frozen=True)
class IndexChecks:
    """The checks for one engine."""

    # For each input that is an index as it stands: the least and the greatest that it may be.
    ranges: dict[str, tuple[int, int]] = field(default_factory=dict)
    # The engine's nodes whose indices are checked before they run.
    before: dict[Node, Lookup] = field(default_factory=dict)
    # The model's lookups that have become other ops, and its row lengths. Each is checked after
    # the last node of the graph or body that has its indices.
    after: dict[Node, list[Lookup]] = field(default_factory=lambda: defaultdict(list))

    def add_range(self, source: str, least: int, most: int) -> None:
        low, high = self.ranges.get(source, (least, most))
        self.ranges[source] = max(low, least), min(high, most)


@dataclass(frozen=True)
class ModelIndices:
    model: Graph

    def doubtful(self, original: Graph, sizes: SymbolicShapes) -> Lookups:
        """The lookups and lengths among some of the model's nodes that may be out of range.

        `sizes` are those of the requests that the engine for these nodes takes.
        """
        names = {node.name for node in walk(original.nodes)}
        found = [each for each in self._doubtful if each.node.name in names]
        return {each: self._doubtful[each] for each in unproven(found, original, sizes)}

    def checks_for(self, part: Graph, doubtful: Lookups, sizes: SymbolicShapes) -> IndexChecks:
        """Each doubtful lookup gets the cheapest check that there is for it."""
        checks, pending = IndexChecks(), defaultdict[str, list[Lookup]](list)
        origins = {name for node in walk(part.nodes) for name in node.origins}
        for each in (each for each in doubtful if each.node.name in origins):
            if found := _input_range(each, doubtful[each], part):
                checks.add_range(*found)
            else:
                pending[each.node.name].append(each)
        in_the_engine = set(pending)
        _check_the_same_ops(part, pending, checks)
        for graph in _with_bodies(part):
            _check_by_name(graph, pending, checks)
        self._check_the_converters_lookups(part, in_the_engine, pending, checks, sizes)
        return checks

    def _check_the_converters_lookups(
        self,
        part: Graph,
        in_the_engine: set[str],
        pending: _Pending,
        checks: IndexChecks,
        sizes: SymbolicShapes,
    ) -> None:
        """`in_the_engine` are the model's nodes whose indices the runtime does not check first."""
        given, of_other_ops = self._models_integers_in(part), dict[Lookup, Graph]()
        for each, graph in _in_all_bodies(lookups, part):
            node = each.node
            if node in checks.before or graph.is_constant(each.indices):
                continue
            if sources := [name for name in node.origins if name in self._with_a_lookup]:
                # It was made of one of the model's lookups. The check of that comes afterwards,
                # which is too late for any op but Gather: the others may leave their table.
                is_safe = node.op == "Gather" and not any(pending[name] for name in sources)
                if not (is_safe or in_the_engine.isdisjoint(sources)):
                    checks.before[node] = each
            elif not self._loops.isdisjoint(node.origins):
                # It was made of a Loop's body, whose own lookups it no longer names.
                checks.before[node] = each
            elif each.indices in given:
                # It was made of some other op, and such ops take no negative index.
                of_other_ops[_from_zero(each)] = graph
        for each in unproven(of_other_ops, part, sizes):
            if found := _input_range(each, of_other_ops[each], part):
                checks.add_range(*found)
            else:
                checks.before[each.node] = each

    def _models_integers_in(self, part: Graph) -> set[str]:
        """The integers that the model has, and those that converters have made of them."""
        given = {name for name in part.inputs if name in self._model_tensors}
        for node in walk(part.nodes):
            is_converted = node.name not in self._model_nodes
            # A converter that clips its indices, or chooses among them, has seen to their range.
            is_clipped = is_converted and node.op in ("Clip", "Min", "Mod", "Where")
            integers = (n for n in data_inputs(node) if part.tensor(n).dtype in INTEGERS)
            if not (is_clipped or given.isdisjoint(integers)):
                given.update(following_values(node))
            given.update(self._model_tensors.intersection(node.writes))
        return given

    @cached_property
    def _model_nodes(self) -> set[str]:
        return {node.name for node in walk(self.model.nodes)}

    @cached_property
    def _loops(self) -> set[str]:
        return {node.name for node in walk(self.model.nodes) if node.op == "Loop"}

    @cached_property
    def _model_tensors(self) -> set[str]:
        graphs = list(_with_bodies(self.model))
        written = (name for each in graphs for node in each.nodes for name in node.writes)
        return {*written, *(name for each in graphs for name in each.inputs)}

    @cached_property
    def _with_a_lookup(self) -> set[str]:
        return {each.node.name for each, _ in _in_all_bodies(lookups, self.model)}

    @cached_property
    def _doubtful(self) -> Lookups:
        """Those that the whole model does not prove to be in range at any size."""
        found = dict(pair for e in (lookups, row_lengths) for pair in _in_all_bodies(e, self.model))
        return {each: found[each] for each in unproven(found, self.model, SymbolicShapes({}))}


def _input_range(lookup: Lookup, graph: Graph, part: Graph) -> tuple[str, int, int] | None:
    """The input of `part` that is the lookup's index, with the least and most that it may be."""
    source = source_among(part.inputs, lookup.indices, graph)
    limit = lookup.limit(graph) if lookup.table else _LARGEST
    if not (source and limit) or lookup.ignored is not None:
        return None
    return source, -limit * lookup.may_be_negative, limit - 1


def _check_the_same_ops(part: Graph, pending: _Pending, checks: IndexChecks) -> None:
    """Takes from `pending` the lookups that the engine still has as the same op."""
    by_node = {name: tuple(found) for name, found in pending.items()}
    for each, graph in chain(_in_all_bodies(lookups, part), _in_all_bodies(row_lengths, part)):
        if each.table in each.node.writes:
            continue
        for original in (e for name in each.node.origins for e in by_node.get(name, ())):
            if (original.node.op, original.position) != (each.node.op, each.position):
                continue
            wrap = graph.producer(each.indices, "Where")
            # A converter has added the length to the negative ones, so none may be left.
            is_wrapped = wrap and not by_node.keys().isdisjoint(wrap.origins)
            checks.before[each.node] = _from_zero(each) if is_wrapped else each
            name = original.node.name
            pending[name] = [other for other in pending[name] if other is not original]


def _check_by_name(graph: Graph, pending: _Pending, checks: IndexChecks) -> None:
    """Takes from `pending` the lookups whose tensors the graph has, whatever op reads them now."""
    at_hand = {name for node in graph.nodes for name in (*node.reads, *node.writes)}
    for origin in dict.fromkeys(name for node in graph.nodes for name in node.origins):
        for each in [each for each in pending.get(origin, ()) if each.indices in at_hand]:
            sized = [each.table, *([each.span] if isinstance(each.span, str) else [])]
            if not each.table or each.limit(graph) is not None or at_hand.issuperset(sized):
                pending[origin].remove(each)
                checks.after[graph.nodes[-1]].append(each)
            elif not each.may_be_negative:
                checks.after[graph.nodes[-1]].append(replace(each, table=""))


def _in_all_bodies(find: _Finder, outer: Graph) -> Iterator[tuple[Lookup, Graph]]:
    return ((each, graph) for graph in _with_bodies(outer) for each in find(graph))


def _from_zero(lookup: Lookup) -> Lookup:
    return replace(lookup, may_be_negative=False)


def _with_bodies(graph: Graph) -> Iterator[Graph]:
    yield graph
    for node in graph.nodes:
        for body in node.bodies.values():
            yield from _with_bodies(graph.body(body))
