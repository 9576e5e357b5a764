"""Decides where an engine must look for a NaN that it would lose, or an infinity that makes one.

A backend's Relu or maximum may turn a NaN into a number, which then passes for an answer. Looking
before each such op would be slow. So the engine looks where a NaN comes from: at its inputs, and
after the few ops that can make one of ordinary numbers. Where a Where follows, it looks after that,
so that a model which replaces its missing values stays on its engine.
"""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from itertools import dropwhile

from trtsub.analysis.degrees import Degrees
from trtsub.analysis.non_finite import is_a_scaling, is_constant_infinity, made_by
from trtsub.ir.index import Graph, Node
from trtsub.ir.op_facts import ELEMENTWISE, READS_SHAPE_ONLY
from trtsub.passes.runtime_guards.nan_losses import Losses, acts_on_each_value, passes_infinity
from trtsub.passes.tuning.attention import AttentionPattern, attentions, is_along_rows
from trtsub.values import HUGE, NonFinite

_NONE, _NAN, _INFINITY = NonFinite(0), NonFinite.NAN, NonFinite.INFINITY
_HUGE = NonFinite.HUGE
_MASKING = "Add", "Sub", "Where"


@dataclass(frozen=True)
class Mask:
    """What makes an attention's scores -inf."""

    tensor: str
    # For a condition: its value where a score stays. None for numbers that are added to the scores.
    keeps_on: bool | None


@dataclass(frozen=True)
class NanWatch:
    # What each of these tensors must not hold.
    tensors: dict[str, NonFinite] = field(default_factory=dict)
    # By the result of an attention: its mask, which must not hide all of a row.
    masks: dict[str, Mask] = field(default_factory=dict)
    # The tensors that may be a product of two of the request's numbers. Their limit is HUGE ** 2.
    squares: set[str] = field(default_factory=set)


def nan_watch(
    graph: Graph, keeps_nan: Collection[str], inputs: Collection[str], model: Losses | None
) -> NanWatch:
    """Of the graph's inputs, only `inputs` are suspected.

    With the losses of the whole `model`, the outputs are safe for the next engines too.
    """
    losses = Losses(keeps_nan)
    if model:
        for name in graph.outputs:
            losses.note(name, model.anywhere[name], model.before_any_where[name])
    losses.follow_back(graph)
    sources = _Sources(losses, inputs, graph)
    sources.follow(graph)
    sources.suspect_huge(name for name in graph.outputs if model and model.anywhere[name])
    return sources.watch


class _Sources:
    """Goes forward, and watches each NaN or infinity that would be lost where it first appears."""

    def __init__(self, losses: Losses, inputs: Collection[str], graph: Graph) -> None:
        self._losses, self.watch = losses, NanWatch()
        # The tensors that depend on the values of the request.
        self._of_the_request = set(inputs)
        # Those that may hold what must not get past the next Where.
        self._before_a_where = set[str]()
        # Those that may hold an infinity, which is harmless so far.
        self._infinite = set[str]()
        self._degrees = Degrees(inputs, graph)
        for name in (each for each in inputs if "float" in graph.tensor(each).dtype):
            self._suspect(name, _NAN | _INFINITY | _HUGE)

    def follow(self, graph: Graph) -> None:
        by_softmax = {each.softmax: each for each in attentions(graph)}
        for node in (each for each in graph.nodes if each.op not in READS_SHAPE_ONLY):
            if is_of_the_request := not self._of_the_request.isdisjoint(node.reads):
                self._of_the_request.update(node.writes, *(e.inputs for e in node.bodies.values()))
            self._degrees.enter_bodies(node)
            for body in node.bodies.values():
                self.follow(graph.body(body))
            for name in self._degrees.add(node, graph):
                # In a sum of products, infinities of both signs may meet.
                self._suspect(name, _INFINITY | _HUGE | (_NONE if node.op in ELEMENTWISE else _NAN))
            self.watch.squares.update(filter(self._degrees.is_above_one, node.writes))
            self._infinite.update(n for n in node.inputs if is_constant_infinity(n, graph))
            if passes_infinity(node, graph) and not self._infinite.isdisjoint(node.inputs):
                self._infinite.update(node.writes)
            if node.op == "Where" and not self._before_a_where.isdisjoint(node.inputs[1:]):
                # A huge constant may hide values from a maximum.
                is_a_mask = any(abs(graph.scalar(name) or 0) >= HUGE for name in node.inputs[1:])
                self._suspect(node.writes[0], _NAN | _INFINITY | (_NONE if is_a_mask else _HUGE))
                continue
            if acts_on_each_value(node) and not self._before_a_where.isdisjoint(node.reads):
                self._before_a_where.update(node.writes)
            made = made_by(node, graph, self._infinite) if is_of_the_request else _NONE
            if node not in by_softmax:
                self._suspect_the_result(node, made)
            elif made & self._losses.anywhere[node.writes[0]]:
                self._suspect_masked_rows(by_softmax[node], graph)

    def suspect_huge(self, outputs: Iterable[str]) -> None:
        """The next engine takes its inputs to be no larger than a request's values."""
        for name in filter(self._degrees.is_above_one, outputs):
            self._suspect(name, _HUGE)
            self.watch.squares.discard(name)

    def _suspect_the_result(self, node: Node, made: NonFinite) -> None:
        result = node.writes[0]
        self._suspect(result, made | (_HUGE if _INFINITY in made else _NONE))
        # Beside a quantizer, OpenVINO may clamp the result, which turns a NaN into -inf. So an
        # infinity counts too, unless the node reads a mask that has one on purpose.
        may_be_clamped = self._losses.keeps_nan_nowhere and self._infinite.isdisjoint(node.inputs)
        if may_be_clamped and result in self.watch.tensors:
            self.watch.tensors[result] |= _INFINITY

    def _suspect_masked_rows(self, attention: AttentionPattern, graph: Graph) -> None:
        """A look at the weights would keep the attention from fusing, so it goes elsewhere.

        The layers of a model share their mask, which makes that the cheapest place.
        """
        result, mask = attention.products[1].outputs[0], self._only_mask(attention, graph)
        if mask and mask.tensor not in self._of_the_request:
            return
        # If a Where may replace the NaN, only the result tells whether it has.
        if mask and _NAN in self._losses.before_any_where[attention.softmax.writes[0]]:
            self.watch.masks[result] = mask
        else:
            self._suspect(result, _NAN)

    def _only_mask(self, attention: AttentionPattern, graph: Graph) -> Mask | None:
        """The mask, if nothing else is added to the scores, and its rows are the Softmax's."""
        steps = list(dropwhile(lambda step: step[0].op not in _MASKING, attention.steps))
        rank = graph.tensor(attention.softmax.inputs[0]).rank or 0
        if not steps or steps[0][1] in self._infinite or not is_along_rows(attention.softmax, rank):
            return None
        (first, scores), *later = steps
        if not all(node.op in ("Cast", "Identity") or _shrinks(node, graph) for node, _ in later):
            return None
        other = first.inputs[-2 if first.inputs[-1] == scores else -1]
        if first.op == "Add":
            found = Mask(other, None)
        elif first.op == "Where" and graph.scalar(other) == -math.inf:
            found = Mask(first.inputs[0], keeps_on=first.inputs[1] == scores)
        else:
            return None
        return found if graph.tensor(found.tensor).rank else None

    def _suspect(self, name: str, kinds: NonFinite) -> None:
        if found := kinds & self._losses.before_any_where[name]:
            self.watch.tensors[name] = found | self.watch.tensors.get(name, _NONE)
        if kinds & self._losses.anywhere[name] & ~found:
            self._before_a_where.add(name)
        if _INFINITY in kinds & ~found:
            self._infinite.add(name)


def _shrinks(node: Node, graph: Graph) -> bool:
    """Whether it scales numbers down, so that the least finite one does not become -inf."""
    factor = (
        next(filter(None, map(graph.scalar, node.inputs)), 0) if is_a_scaling(node, graph) else 0
    )
    return factor >= 1 if node.op == "Div" else 0 < factor <= 1
