"""Decides where an engine must look for a NaN that it would lose, or an infinity that makes one.

A backend's Relu or maximum may turn a NaN into a number, which then passes for an answer. Looking
before each such op would be slow. So the engine looks where a NaN comes from: at its inputs, and
after the few ops that can make one of ordinary numbers. Where a Where follows, it looks after that,
so that a model which replaces its missing values stays on its engine.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from trtsub.analysis.degrees import Degrees
from trtsub.analysis.non_finite import is_a_scaling, is_constant_infinity, is_constant_nan, made_by
from trtsub.ir.index import Graph, Node
from trtsub.ir.op_facts import COPY_FIRST_INPUT, ELEMENTWISE, READS_SHAPE_ONLY
from trtsub.passes.tuning.attention import AttentionPattern, attentions
from trtsub.values import HUGE, NonFinite

_NONE, _NAN, _INFINITY = NonFinite(0), NonFinite.NAN, NonFinite.INFINITY
_MOVES = COPY_FIRST_INPUT | frozenset(
    """Concat DepthToSpace GatherElements GatherND Pad SpaceToDepth Split TensorScatter
    Tile""".split()  # noqa: SIM905
)
_TESTS = "Equal", "Greater", "GreaterOrEqual", "IsInf", "IsNaN", "Less", "LessOrEqual"
# Any backend gives NaN for a NaN in these, since they only move values or do arithmetic on them.
KEEP_NAN = _MOVES | frozenset(
    """Abs Add AveragePool BatchNormalization Cast Ceil Conv ConvTranspose Cos CumSum Div Dropout
    Einsum Erf Floor Gelu Gemm GlobalAveragePool GroupNormalization InstanceNormalization
    LayerNormalization Log MatMul Mean Mul Neg Pow RMSNormalization Reciprocal ReduceL1 ReduceL2
    ReduceMean ReduceProd ReduceSum ReduceSumSquare Round Sigmoid Sin Sqrt Sub Sum Tanh
    Where""".split()  # noqa: SIM905
)
# A model may well give these an infinity, as a mask, and they give none back.
_TAKE_INFINITY = frozenset(
    "ArgMax ArgMin Erf NonMaxSuppression QuantizeLinear Sigmoid Softmax Tanh".split()  # noqa: SIM905
)
_PASS_INFINITY = _MOVES | frozenset(
    """Abs Add Cast Clip Compress Exp GlobalMaxPool LogSoftmax Max MaxPool Min Neg ReduceLogSumExp
    ReduceMax ReduceMin Relu ScatterElements ScatterND Sub TopK Where""".split()  # noqa: SIM905
)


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
    # The tensors in which a huge number counts as an infinity. Elsewhere, as after an Exp, a model
    # may well have one.
    bounded: set[str] = field(default_factory=set)


def nan_watch(
    graph: Graph, keeps_nan: Collection[str], inputs: Collection[str], model: "Losses | None"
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

    def __init__(self, losses: "Losses", inputs: Collection[str], graph: Graph) -> None:
        self._losses, self.watch = losses, NanWatch()
        # The tensors that depend on the values of the request.
        self._of_the_request = set(inputs)
        # Those that may hold what must not get past the next Where.
        self._before_a_where = set[str]()
        # Those that may hold an infinity, which is harmless so far.
        self._infinite = set[str]()
        reals = [each for each in inputs if "float" in graph.tensor(each).dtype]
        self._degrees = Degrees(reals)
        self.watch.bounded.update(reals)
        for name in reals:
            self._suspect(name, _NAN | _INFINITY)

    def follow(self, graph: Graph) -> None:
        by_softmax = {each.softmax: each for each in attentions(graph)}
        for node in (each for each in graph.nodes if each.op not in READS_SHAPE_ONLY):
            if is_of_the_request := not self._of_the_request.isdisjoint(node.reads):
                self._of_the_request.update(node.writes, *(e.inputs for e in node.bodies.values()))
            may_overflow = self._degrees.may_overflow(node, graph)
            for body in node.bodies.values():
                self.follow(graph.body(body))
            self._infinite.update(n for n in node.inputs if is_constant_infinity(n, graph))
            if _passes_infinity(node, graph) and not self._infinite.isdisjoint(node.inputs):
                self._infinite.update(node.writes)
            if node.op == "Where" and not self._before_a_where.isdisjoint(node.inputs[1:]):
                self._suspect(node.writes[0], _NAN | _INFINITY)
                # A huge constant may hide values from a maximum.
                if all(abs(graph.scalar(name) or 0) < HUGE for name in node.inputs[1:]):
                    self.watch.bounded.add(node.writes[0])
                continue
            if _acts_on_each_value(node) and not self._before_a_where.isdisjoint(node.reads):
                self._before_a_where.update(node.writes)
            if not is_of_the_request:
                continue
            made = made_by(node, graph, self._infinite)
            if may_overflow:
                # In a sum of products, infinities of both signs may meet.
                made |= _INFINITY if node.op in ELEMENTWISE else _NAN | _INFINITY
                self.watch.bounded.add(node.writes[0])
            if node not in by_softmax:
                self._suspect(node.writes[0], made)
            elif made & self._losses.anywhere[node.writes[0]]:
                self._suspect_masked_rows(by_softmax[node], graph)

    def suspect_huge(self, outputs: Iterable[str]) -> None:
        """The next engine takes its inputs to be no larger than a request's values."""
        for name in filter(self._degrees.outgrows_the_request, outputs):
            self._suspect(name, _INFINITY)
            self.watch.bounded.add(name)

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
        """The mask, if no other infinity gets into the scores, and its rows are the Softmax's."""
        steps = [(node, x) for node, x in attention.steps if node.writes[0] in self._infinite]
        if not steps or steps[0][1] in self._infinite or not _is_along_rows(attention, graph):
            return None
        (first, scores), *later = steps
        if not all(
            node.op in ("Cast", "Identity") or is_a_scaling(node, graph) for node, _ in later
        ):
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


class Losses:
    """For each tensor: which values in it would end in a wrong answer."""

    def __init__(self, keeps_nan: Collection[str]) -> None:
        self._keeps_nan = keeps_nan
        self.anywhere: dict[str, NonFinite] = defaultdict(lambda: _NONE)
        # The same, without the paths on which a Where may replace the value before it spreads.
        self.before_any_where: dict[str, NonFinite] = defaultdict(lambda: _NONE)

    def follow_back(self, graph: Graph) -> None:
        for node in reversed(graph.nodes):
            if node.bodies:
                self._through_bodies(node, graph)
            elif node.qualified_op not in (*READS_SHAPE_ONLY, *_TESTS):
                self._through(node, graph)

    def _through(self, node: Node, graph: Graph) -> None:
        anywhere = direct = self._of_any(node.writes)
        if _acts_on_each_value(node):
            direct = self._of_any(node.writes, self.before_any_where)
        for position, name in enumerate(node.inputs):
            if "float" not in graph.tensor(name).dtype or graph.is_constant(name):
                continue
            if position == 2 and _replaces_nan(node, graph):
                self.note(name, anywhere & _INFINITY, direct & _INFINITY)
            else:
                first, second = (self._before(node, position, graph, e) for e in (anywhere, direct))
                self.note(name, first, _NONE if node.op == "Where" else second)

    def _before(self, node: Node, position: int, graph: Graph, after: NonFinite) -> NonFinite:
        """What must not go into the node at that position, if `after` must not come out."""
        op, is_real = node.qualified_op, "float" in graph.tensor(node.writes[0]).dtype
        is_a_move = op.startswith("Scatter") and node.attrs.get("reduction", "none") == "none"
        # A backend may fold x - x and x / x into constants.
        is_arithmetic = is_real and not (op in ("Div", "Sub") and len(node.reads) == 1)
        keeps = is_a_move or (op in self._keeps_nan and is_arithmetic) or _is_guarded(node, graph)
        nan = after & _NAN if keeps else _NAN
        is_bounded = op == "Clip" and all(map(node.input, (1, 2)))
        if op in _TAKE_INFINITY or is_bounded or (node.op.endswith("Attention") and position == 3):
            return nan
        if _passes_infinity(node, graph):
            return nan | (after & _INFINITY)
        return nan | (_INFINITY if after or not keeps else _NONE)

    def _through_bodies(self, node: Node, graph: Graph) -> None:
        """A loop may carry any of its body's results into any of its inputs."""
        inner = [name for body in node.bodies.values() for name in body.inputs]
        found, earlier = self._of_any(node.writes), None
        while found != earlier:
            for body in node.bodies.values():
                for name in body.outputs:
                    self.note(name, found, found)
                self.follow_back(graph.body(body))
            earlier, found = found, found | self._of_any(inner)
        for name in node.inputs:
            if "float" in graph.tensor(name).dtype:
                self.note(name, found, found)

    def note(self, name: str, anywhere: NonFinite, before_any_where: NonFinite) -> None:
        self.anywhere[name] |= anywhere
        self.before_any_where[name] |= before_any_where

    def _of_any(self, names: Collection[str], of: dict[str, NonFinite] | None = None) -> NonFinite:
        found = _NONE
        for name in names:
            found |= (self.anywhere if of is None else of)[name]
        return found


def _is_along_rows(attention: AttentionPattern, graph: Graph) -> bool:
    softmax = attention.softmax
    axis = softmax.attrs.get("axis", 1 if softmax.opset < 13 else -1)
    return axis in (-1, (graph.tensor(softmax.inputs[0]).rank or 0) - 1)


def _passes_infinity(node: Node, graph: Graph) -> bool:
    is_real = "float" in graph.tensor(node.writes[0]).dtype
    return (node.qualified_op in _PASS_INFINITY and is_real) or is_a_scaling(node, graph)


def _acts_on_each_value(node: Node) -> bool:
    return node.qualified_op in ELEMENTWISE or node.qualified_op in _MOVES


def _replaces_nan(node: Node, graph: Graph) -> bool:
    """Whether it is Where(IsNaN(x), other, x)."""
    return node.op == "Where" and _tested_for_nan(node, graph) == (node.inputs[2],)


def _tested_for_nan(where: Node, graph: Graph) -> tuple[str, ...]:
    """The x of a Where whose condition is IsNaN(x) or Not(Equal(x, x)). Otherwise nothing."""
    negation = graph.producer(where.inputs[0], "Not")
    test = graph.producer((negation or where).inputs[0], "Equal" if negation else "IsNaN")
    return test.reads if test and len(test.reads) == 1 else ()


def _is_guarded(node: Node, graph: Graph) -> bool:
    """Whether what it gives for a NaN is replaced, by the model or by the converter KeptNan."""
    readers = graph.readers(node.writes[0])
    if len(readers) != 1 or node.writes[0] in graph.outputs:
        return False
    (reader,) = readers
    if node.op == "Softmax":
        rows = graph.producer(reader.input(1), "ReduceSum")
        choice = rows and graph.producer(rows.inputs[0], "Where")
        return bool(choice and is_constant_nan(choice.inputs[1], graph))
    if reader.op != "Where" or node.op not in ELEMENTWISE:
        return False
    if tested := _tested_for_nan(reader, graph):
        varying = tuple(name for name in node.reads if not graph.is_constant(name))
        return tested == varying and reader.inputs[1] != node.writes[0]
    test = graph.producer(reader.inputs[0], "And", "Equal")
    return bool(test) and is_constant_nan(reader.inputs[2], graph)
