"""Decides where an engine must look for a NaN that it would lose, or an infinity that makes one.

A backend's Relu or maximum may turn a NaN into a number, which then passes for an answer. Looking
before each such op would be slow. So the engine looks where a NaN comes from: at its inputs, and
after the few ops that can make one of ordinary numbers. Where a Where follows, it looks after that,
so that a model which replaces its missing values stays on its engine.
"""

from collections.abc import Collection
from dataclasses import dataclass, field

from trtsub.analysis.growth import Growth
from trtsub.analysis.non_finite import made_by, own_infinities
from trtsub.ir.index import Graph, Node
from trtsub.ir.op_facts import ELEMENTWISE, READS_SHAPE_ONLY
from trtsub.passes.runtime_guards.input_limits import InputLimits, cheapest_limits
from trtsub.passes.runtime_guards.masked_rows import FixedMasks, Mask, MaskedRows, only_mask
from trtsub.passes.runtime_guards.nan_losses import (
    Losses,
    acts_on_each_value,
    passes_infinity,
    spoils_with_infinity,
)
from trtsub.passes.runtime_guards.request_values import INTEGERS
from trtsub.passes.tuning.attention import AttentionPattern, attentions
from trtsub.values import HUGE, NonFinite

_NONE, _NAN, _INFINITY = NonFinite(0), NonFinite.NAN, NonFinite.INFINITY
_HUGE, _PLUS_INFINITY = NonFinite.HUGE, NonFinite.PLUS_INFINITY
# A tensor that may be larger than this is taken for a product of two of the request's numbers.
_ABOVE_HUGE = HUGE * 2**10
# What a loop carries may be a sum over a thousand iterations, and still not count as growing.
_CARRIED, _GROWING = HUGE * 2**5, 1.001


@dataclass(frozen=True)
class NanWatch:
    # What each of these tensors must not hold.
    tensors: dict[str, NonFinite] = field(default_factory=dict)
    # By the result of an attention: its mask, which must not hide all of a row.
    masks: dict[str, Mask] = field(default_factory=dict)
    # For those that must not be huge: from which size on a number is.
    limits: dict[str, float] = field(default_factory=dict)
    # For some inputs of integers: the least and the greatest that they may be.
    ranges: dict[str, tuple[int, int]] = field(default_factory=dict)


@dataclass(frozen=True)
class Suspects:
    """An engine's graph, with what the choice of its watch depends on."""

    graph: Graph
    # Those of its inputs that depend on the values of the request.
    inputs: Collection[str]
    losses: Losses
    # The outputs that a later engine must not get a huge number in.
    passed_on: Collection[str]
    fixed_masks: FixedMasks
    # By the name of a layer's weights, as far as they have been read.
    gains: dict[str, float]


def nan_watch(suspects: Suspects) -> NanWatch:
    graph = suspects.graph

    def count_tests(limits: InputLimits) -> int:
        watch = _Sources(suspects, limits).watch
        return len(watch.tensors.keys() - graph.inputs) + len(set(watch.masks.values()))

    # Real numbers that no layer sums may be a mask, which is huge on purpose.
    summed = (n for n in suspects.inputs if _HUGE in suspects.losses.before_any_where[n])
    integers = (n for n in suspects.inputs if graph.tensor(n).dtype in INTEGERS)
    return _Sources(suspects, cheapest_limits(graph, [*summed, *integers], count_tests)).watch


class _Sources:
    """Goes forward, and watches each NaN or infinity that would be lost where it first appears."""

    def __init__(self, suspects: Suspects, given: InputLimits) -> None:
        graph, self._losses = suspects.graph, suspects.losses
        self.watch = NanWatch(ranges=dict.fromkeys(sorted(given.masks), (0, 1)))
        # The tensors that depend on the values of the request.
        self._of_the_request = set(suspects.inputs)
        # Those that may hold what must not get past the next Where.
        self._before_a_where = set[str]()
        # Those that may hold an infinity, which is harmless so far.
        self._infinite = set[str]()
        # Those of them in which it comes from an exponential, and so is no mask.
        self._exploded = set[str]()
        self._growth = Growth(given.sizes, suspects.gains)
        self._rows = MaskedRows(
            self._of_the_request, self._infinite, self._growth, suspects.fixed_masks
        )
        for name in graph.inputs:
            if name not in suspects.inputs:
                self._growth.assume(name, 1, graph)
                continue
            limit = given.limits.get(name)
            if "float" in graph.tensor(name).dtype:
                self._suspect(name, _NAN | _INFINITY | _HUGE, graph, limit or HUGE)
            elif limit:
                self.watch.ranges[name] = -limit, limit
        self._follow(graph, is_in_a_loop=False)
        for name in suspects.passed_on:
            # The next engine takes its inputs to be no larger than a request's values.
            if self._growth.size(name, graph) > _ABOVE_HUGE:
                self._suspect(name, _HUGE, graph, limit=HUGE)

    def _follow(self, graph: Graph, is_in_a_loop: bool) -> None:
        by_softmax = {each.softmax: each for each in attentions(graph)}
        for node in graph.nodes:
            if node.op in READS_SHAPE_ONLY:
                self._growth.assume(node.writes[0], 1, graph)
                continue
            if not self._of_the_request.isdisjoint(node.reads):
                self._of_the_request.update(node.writes, *(e.inputs for e in node.bodies.values()))
            if node.op == "If":
                self._follow_branches(node, graph, is_in_a_loop)
            elif node.bodies:
                self._follow_a_loop(node, graph)
            else:
                self._follow_growth(node, graph, is_in_a_loop)
                self._follow_non_finite(node, graph, by_softmax.get(node))

    def _follow_branches(self, node: Node, graph: Graph, is_in_a_loop: bool) -> None:
        for body in node.bodies.values():
            self._follow(graph.body(body), is_in_a_loop)
        branches = (body.outputs for body in node.bodies.values())
        for name, *results in zip(node.outputs, *branches, strict=True):
            self._take_over(name, results, graph)

    def _follow_a_loop(self, node: Node, graph: Graph) -> None:
        """If the body gives back no more than it gets, no count of iterations overflows."""
        growth, body = self._growth, graph.body(node.bodies["body"])
        is_a_loop = node.op == "Loop"
        inputs, results = node.bodies["body"].inputs[2 * is_a_loop :], body.outputs[is_a_loop:]
        given = node.inputs[-len(inputs) :] if inputs else ()
        count = len(inputs) - node.attrs.get("num_scan_inputs", 0)
        growth.assume(body.inputs[0], 1, graph)
        for position, (name, start) in enumerate(zip(inputs, given, strict=True)):
            self._take_over(name, [start], graph)
            if position < count and "float" in graph.tensor(name).dtype:
                growth.assume(name, max(growth.size(start, graph), _CARRIED), graph)
        self._follow(body, is_in_a_loop=True)
        growing = [
            result
            for name, result in zip(inputs[:count], results, strict=False)
            if "float" in graph.tensor(name).dtype
            and growth.size(result, graph) > growth.size(name, graph) * _GROWING
        ]
        # A test in the body costs each iteration, so it comes after the loop if it can.
        is_watched_inside = self._losses.happen_in(body)
        for name in growing if is_watched_inside else ():
            self._suspect(name, _NAN | _INFINITY | _HUGE, graph, limit=HUGE)
        for name, result in zip(node.outputs, results, strict=False):
            self._take_over(name, [result], graph)
            if growing and not is_watched_inside and "float" in graph.tensor(name).dtype:
                growth.assume(name, float("inf"), graph)
                self._suspect(name, _NAN | _INFINITY | _HUGE, graph)

    def _take_over(self, name: str, sources: Collection[str], graph: Graph) -> None:
        """For a tensor that is one of those, on the other side of a body's edge."""
        self._growth.assume(name, max(self._growth.size(e, graph) for e in sources), graph)
        if not self._infinite.isdisjoint(sources):
            self._infinite.add(name)

    def _follow_growth(self, node: Node, graph: Graph, is_in_a_loop: bool) -> None:
        for name in self._growth.too_large_inputs(node, graph):
            self._suspect(name, _INFINITY | _HUGE, graph, limit=HUGE)
        if not self._growth.add(node, graph, is_in_a_loop):
            return
        result = node.writes[0]
        self._rows.overflowed.add(result)
        if node.op == "Add" and all(self._rows.is_a_mask(name, graph) for name in node.inputs):
            # Two masks of the lowest number give -inf, which is as harmless as one on purpose.
            is_given = not self._infinite.isdisjoint(node.inputs)
            self._suspect(result, _PLUS_INFINITY if is_given else _NONE, graph)
            self._infinite.add(result)
        else:
            # In a sum of products, infinities of both signs may meet.
            made = _NONE if node.op in ELEMENTWISE else _NAN
            self._suspect(result, made | _INFINITY | _HUGE, graph)

    def _follow_non_finite(
        self, node: Node, graph: Graph, attention: AttentionPattern | None
    ) -> None:
        result = node.writes[0]
        self._infinite.update(on_purpose := own_infinities(node, graph))
        reads_infinity = not self._infinite.isdisjoint(node.inputs)
        if reads_infinity and passes_infinity(node, graph):
            self._infinite.update(node.writes)
        if node.op == "Where" and not self._before_a_where.isdisjoint(node.inputs[1:]):
            # A huge constant may hide values from a maximum.
            is_a_mask = any(abs(graph.scalar(name) or 0) >= HUGE for name in node.inputs[1:])
            large = _NONE if on_purpose else _INFINITY if is_a_mask else _INFINITY | _HUGE
            self._suspect(result, _NAN | large, graph)
            return
        if acts_on_each_value(node) and not self._before_a_where.isdisjoint(node.reads):
            self._before_a_where.update(node.writes)
        made = made_by(node, graph, self._infinite)
        if result not in self._of_the_request:
            # The Log of ones and zeros is one more way to write a causal mask.
            self._infinite.update([result] if node.op == "Log" and _INFINITY in made else [])
            return
        if reads_infinity and spoils_with_infinity(node, graph):
            made |= _NAN | _INFINITY
        if node.op not in ("LogSoftmax", "Softmax"):
            self._suspect_the_result(node, made, graph)
        elif made & self._losses.anywhere[result] and self._rows.may_be_hidden(node, graph):
            self._suspect_masked_rows(node, attention, graph)

    def _suspect_the_result(self, node: Node, made: NonFinite, graph: Graph) -> None:
        result = node.writes[0]
        if _INFINITY in made and node.op in ("Div", "Pow", "Reciprocal"):
            # A tiny divisor makes any number.
            self._growth.assume(result, max(self._growth.size(result, graph), HUGE), graph)
        self._suspect(result, made | (_HUGE if _INFINITY in made else _NONE), graph)
        exploded = [name in self._exploded for name in node.inputs]
        if result in self._infinite and (any(exploded) or node.op in ("Cosh", "Exp", "Sinh")):
            self._exploded.add(result)
        # Beside a quantizer, OpenVINO may clamp the result, which turns a NaN into -inf. So an
        # infinity counts too, unless the node reads a mask that has one on purpose.
        may_be_clamped = self._losses.keeps_nan_nowhere and self._infinite.isdisjoint(node.inputs)
        # A fused multiply and add gives an infinity too, where two of them would have cancelled.
        if (may_be_clamped or all(exploded)) and result in self.watch.tensors:
            self.watch.tensors[result] |= _INFINITY

    def _suspect_masked_rows(
        self, softmax: Node, attention: AttentionPattern | None, graph: Graph
    ) -> None:
        """A look at an attention's weights would keep it from fusing, so it goes elsewhere.

        The layers of a model share their mask, which makes that the cheapest place.
        """
        if attention is None:
            self._suspect_the_result(softmax, _NAN, graph)
            return
        result, mask = attention.products[1].outputs[0], only_mask(attention, graph, self._infinite)
        # If a Where may replace the NaN, only the result tells whether it has.
        if mask and _NAN in self._losses.before_any_where[softmax.writes[0]]:
            self.watch.masks[result] = mask
        else:
            self._suspect(result, _NAN, graph)

    def _suspect(self, name: str, kinds: NonFinite, graph: Graph, limit: float = HUGE**2) -> None:
        """A number is huge from `limit` on. Only a product's may be above HUGE."""
        if not kinds:
            return
        kinds |= _PLUS_INFINITY if _INFINITY in kinds else _NONE
        if found := kinds & self._losses.before_any_where[name]:
            self.watch.tensors[name] = found | self.watch.tensors.get(name, _NONE)
        if _HUGE in found:
            if self._growth.size(name, graph) <= _ABOVE_HUGE:
                limit = min(limit, HUGE)
            self.watch.limits[name] = min(limit, self.watch.limits.get(name, limit))
            self._growth.limit(name, limit, graph)
        if kinds & self._losses.anywhere[name] & ~found:
            self._before_a_where.add(name)
        if _INFINITY in kinds & ~found:
            self._infinite.add(name)
