"""Decides where an engine must look for a NaN that it would lose, or an infinity that makes one.

A backend's Relu or maximum may turn a NaN into a number, which then passes for an answer. Looking
before each such op would be slow. So the engine looks where a NaN comes from: at its inputs, and
after the few ops that can make one of ordinary numbers. Where a Where follows, it looks after that,
so that a model which replaces its missing values stays on its engine.
"""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

from trtsub.analysis.growth import WeightFacts
from trtsub.analysis.non_finite import made_by, own_infinities
from trtsub.ir.index import Graph, Node
from trtsub.ir.op_facts import READS_SHAPE_ONLY
from trtsub.passes.runtime_guards.fixed_masks import FixedMasks
from trtsub.passes.runtime_guards.input_limits import InputLimits, cheapest_limits
from trtsub.passes.runtime_guards.masked_rows import may_be_hidden, only_mask
from trtsub.passes.runtime_guards.nan_losses import (
    Losses,
    acts_on_each_value,
    passes_infinity,
    spoils_with_infinity,
)
from trtsub.passes.runtime_guards.overflow_sources import follow_a_loop, follow_growth
from trtsub.passes.runtime_guards.watchlist import ABOVE_HUGE, NanWatch, Watchlist
from trtsub.passes.tuning.attention import AttentionPattern, attentions
from trtsub.values import HUGE, NonFinite

_NONE, _NAN, _INFINITY = NonFinite(0), NonFinite.NAN, NonFinite.INFINITY
_HUGE = NonFinite.HUGE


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
    weights: WeightFacts


def nan_watch(suspects: Suspects) -> NanWatch:
    graph = suspects.graph

    def count_tests(limits: InputLimits) -> int:
        watch = _Sources(suspects, limits).watch
        return len(watch.tensors.keys() - graph.inputs) + len(set(watch.masks.values()))

    # Real numbers that no layer sums may be a mask, which is huge on purpose.
    summed = (n for n in suspects.inputs if _HUGE in suspects.losses.before_any_where[n])
    integers = (n for n in suspects.inputs if "int" in graph.tensor(n).dtype)
    return _Sources(suspects, cheapest_limits(graph, [*summed, *integers], count_tests)).watch


class _Sources:
    """Goes forward, and watches each NaN or infinity that would be lost where it first appears."""

    def __init__(self, suspects: Suspects, given: InputLimits) -> None:
        graph, self._losses, self._fixed = suspects.graph, suspects.losses, suspects.fixed_masks
        self._found = found = Watchlist(
            self._losses, suspects.inputs, given.peaks, suspects.weights
        )
        self.watch = found.watch
        # The tensors in which an infinity comes from an exponential, and so is no mask.
        self._exploded = set[str]()
        self.watch.ranges.update(given.masks)
        for name in graph.inputs:
            limit = given.limits.get(name)
            if name not in suspects.inputs:
                found.growth.assume(name, 1, graph)
            elif "float" in graph.tensor(name).dtype:
                found.suspect(name, _NAN | _INFINITY | _HUGE, graph, limit or HUGE)
            elif limit:
                self.watch.ranges[name] = -limit, limit
        self._follow(graph, is_in_a_loop=False)
        for name in suspects.passed_on:
            # The next engine takes its inputs to be no larger than a request's values.
            if found.growth.peak(name, graph) > ABOVE_HUGE:
                found.suspect(name, _HUGE, graph, limit=HUGE)

    def _follow(self, graph: Graph, is_in_a_loop: bool) -> None:
        found, by_softmax = self._found, {each.softmax: each for each in attentions(graph)}
        for node in graph.nodes:
            if node.op in READS_SHAPE_ONLY:
                found.growth.assume(node.writes[0], 1, graph)
                continue
            if not found.of_the_request.isdisjoint(node.reads):
                found.of_the_request.update(node.writes, *(e.inputs for e in node.bodies.values()))
            if node.op == "If":
                self._follow_branches(node, graph, is_in_a_loop)
            elif node.bodies:
                follow_a_loop(node, graph, found, partial(self._follow, is_in_a_loop=True))
            else:
                follow_growth(node, graph, found, is_in_a_loop)
                self._follow_non_finite(node, graph, by_softmax.get(node))

    def _follow_branches(self, node: Node, graph: Graph, is_in_a_loop: bool) -> None:
        for body in node.bodies.values():
            self._follow(graph.body(body), is_in_a_loop)
        branches = (body.outputs for body in node.bodies.values())
        for name, *results in zip(node.outputs, *branches, strict=True):
            self._found.take_over(name, results, graph)

    def _follow_non_finite(
        self, node: Node, graph: Graph, attention: AttentionPattern | None
    ) -> None:
        found, result = self._found, node.writes[0]
        found.infinite.update(on_purpose := own_infinities(node, graph))
        reads_infinity = not found.infinite.isdisjoint(node.inputs)
        if reads_infinity and (passes_infinity(node, graph) or node.op in ("Div", "Mul", "Sum")):
            found.infinite.update(node.writes)
        if node.op == "Where" and not found.before_a_where.isdisjoint(node.inputs[1:]):
            # A huge constant may hide values from a maximum.
            is_a_mask = any(abs(graph.scalar(name) or 0) >= HUGE for name in node.inputs[1:])
            large = _NONE if on_purpose else _INFINITY if is_a_mask else _INFINITY | _HUGE
            found.suspect(result, _NAN | large, graph)
            return
        if acts_on_each_value(node) and not found.before_a_where.isdisjoint(node.reads):
            found.before_a_where.update(node.writes)
        made = made_by(node, graph, found.infinite)
        if result not in found.of_the_request:
            # The Log of ones and zeros is one more way to write a causal mask.
            found.infinite.update([result] if node.op == "Log" and _INFINITY in made else [])
            return
        if reads_infinity and spoils_with_infinity(node, graph):
            made |= _NAN if result in found.infinite else _NAN | _INFINITY
        if node.op not in ("LogSoftmax", "Softmax"):
            self._suspect_the_result(node, made, graph)
        elif made & self._losses.anywhere[result] and may_be_hidden(
            node, graph, found, self._fixed
        ):
            self._suspect_masked_rows(node, attention, graph)

    def _suspect_the_result(self, node: Node, made: NonFinite, graph: Graph) -> None:
        found, result = self._found, node.writes[0]
        found.suspect(result, made | (_HUGE if _INFINITY in made else _NONE), graph)
        exploded = [name in self._exploded for name in node.inputs]
        if result in found.infinite and (any(exploded) or node.op in ("Cosh", "Exp", "Sinh")):
            self._exploded.add(result)
        # Beside a quantizer, OpenVINO may clamp the result, which turns a NaN into -inf. So an
        # infinity counts too, unless the node reads a mask that has one on purpose.
        may_be_clamped = self._losses.keeps_nan_nowhere and found.infinite.isdisjoint(node.inputs)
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
        result, mask = (
            attention.products[1].outputs[0],
            only_mask(attention, graph, self._found.infinite),
        )
        # If a Where may replace the NaN, only the result tells whether it has.
        if mask and _NAN in self._losses.before_any_where[softmax.writes[0]]:
            self.watch.masks[result] = mask
        else:
            self._found.suspect(result, _NAN, graph)
