"""Decides where an engine must look for a NaN that it would lose, or an infinity that makes one.

A backend's Relu or maximum may turn a NaN into a number, which then passes for an answer. Looking
before each such op would be slow. So the engine looks where a NaN comes from: at its inputs, and
after the few ops that can make one of ordinary numbers. Where a Where follows, it looks after that,
so that a model which replaces its missing values stays on its engine.
"""

from collections import defaultdict
from collections.abc import Collection

import numpy as np

from trtsub.graph.index import Graph, Node
from trtsub.graph.op_facts import COPY_FIRST_INPUT, ELEMENTWISE, READS_SHAPE_ONLY
from trtsub.graph.signs import Sign, sign_of
from trtsub.values import NonFinite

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
# These make no NaN of an infinity, and so a model may use one as a mask before them.
_ABSORB_INFINITY = frozenset(
    """ArgMax ArgMin Attention Erf NonMaxSuppression QuantizeLinear Sigmoid Softmax Tanh
    trt::TRT_Attention""".split()  # noqa: SIM905
)
_PASS_INFINITY = _MOVES | frozenset(
    """Abs Add Cast Clip Compress Exp GlobalMaxPool LogSoftmax Max MaxPool Min Neg ReduceLogSumExp
    ReduceMax ReduceMin Relu ScatterElements ScatterND Sub TopK Where""".split()  # noqa: SIM905
)


def nan_watch(
    graph: Graph, keeps_nan: Collection[str], inputs: Collection[str], later: "Losses | None"
) -> dict[str, NonFinite]:
    """What each tensor must not hold. Of the graph's inputs, only `inputs` are suspected.

    With `later`, the losses of the whole model, its outputs are safe for the next engines too.
    """
    losses, watched = Losses(keeps_nan), dict[str, NonFinite]()
    if later:
        for name in graph.outputs:
            losses.note(name, later.anywhere[name], later.before_any_where[name])
    losses.follow_back(graph)
    # What depends on the request's values, and what may hold a NaN that only a Where passes on.
    of_the_request, unwatched = set(inputs), set[str]()

    def suspect(name: str, kinds: NonFinite) -> None:
        if found := kinds & losses.before_any_where[name]:
            watched[name] = found
        if kinds & losses.anywhere[name] & ~found:
            unwatched.add(name)

    def follow(part: Graph) -> None:
        for node in part.nodes:
            if node.op in READS_SHAPE_ONLY:
                continue
            if is_of_the_request := not of_the_request.isdisjoint(node.reads):
                of_the_request.update(node.writes, *(e.inputs for e in node.bodies.values()))
            for body in node.bodies.values():
                follow(part.body(body))
            if node.op == "Where" and not unwatched.isdisjoint(node.inputs[1:]):
                suspect(node.writes[0], _NAN | _INFINITY)
                continue
            if _acts_on_each_value(node) and not unwatched.isdisjoint(node.reads):
                unwatched.update(node.writes)
            if is_of_the_request and losses.anywhere[node.writes[0]]:
                suspect(node.writes[0], _made_by(node, part))

    for name in inputs:
        suspect(name, _NAN | _INFINITY)
    follow(graph)
    return watched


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
        far = near = self._of_any(node.writes)
        if _acts_on_each_value(node):
            near = self._of_any(node.writes, self.before_any_where)
        for position, name in enumerate(node.inputs):
            if "float" not in graph.tensor(name).dtype or graph.is_constant(name):
                continue
            if position == 2 and _replaces_nan(node, graph):
                self.note(name, far & _INFINITY, near & _INFINITY)
            else:
                direct = _NONE if node.op == "Where" else self._before(node, graph, near)
                self.note(name, self._before(node, graph, far), direct)

    def _before(self, node: Node, graph: Graph, after: NonFinite) -> NonFinite:
        """What must not go into the node, if `after` must not come out."""
        op, is_real = node.qualified_op, "float" in graph.tensor(node.writes[0]).dtype
        is_a_move = op.startswith("Scatter") and node.attrs.get("reduction", "none") == "none"
        keeps = (
            is_a_move or (op in self._keeps_nan and is_real) or _has_its_nan_restored(node, graph)
        )
        nan = after & _NAN if keeps else _NAN
        if op in _ABSORB_INFINITY:
            return nan
        is_scaling = op in ("Div", "Mul") and any(
            map(graph.is_constant, node.inputs[op == "Div" :])
        )
        if (op in _PASS_INFINITY and is_real) or is_scaling:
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


def _acts_on_each_value(node: Node) -> bool:
    return node.qualified_op in ELEMENTWISE or node.qualified_op in _MOVES


def _made_by(node: Node, graph: Graph) -> NonFinite:
    """What the node can make of finite numbers of an ordinary size."""
    op = node.qualified_op
    if "float" not in graph.tensor(node.writes[0]).dtype:
        return _NONE
    if op in ("Acos", "Acosh", "Asin", "Atanh"):
        return _NAN
    if op in ("Cosh", "Exp", "Sinh"):
        return _INFINITY
    if op in ("Div", "Mod", "Reciprocal"):
        divisor = node.inputs[-1]
        is_safe = graph.is_constant(divisor) or sign_of(divisor, graph) is Sign.POSITIVE
        return _NONE if is_safe else _NAN | _INFINITY
    if op == "Pow" and (power := graph.constant(node.inputs[1])) is not None:
        if (power >= 0).all() and (power % 1 == 0).all():
            return _NONE
        op = "Sqrt" if (power >= 0).all() else op
    if op in ("Log", "Pow", "ReduceLogSum", "Sqrt"):
        sign, at_zero = sign_of(node.inputs[0], graph), _NONE if op == "Sqrt" else _INFINITY
        return {Sign.POSITIVE: _NONE, Sign.NOT_NEGATIVE: at_zero, Sign.ANY: _NAN | at_zero}[sign]
    return _NAN if any(_is_nan(name, graph) for name in node.inputs) else _NONE


def _replaces_nan(node: Node, graph: Graph) -> bool:
    """Whether it is Where(IsNaN(x), other, x), in either spelling of that test."""
    if node.op != "Where":
        return False
    negation = graph.producer(node.inputs[0], "Not")
    test = graph.producer((negation or node).inputs[0], "Equal" if negation else "IsNaN")
    return test is not None and test.reads == (node.inputs[2],)


def _has_its_nan_restored(node: Node, graph: Graph) -> bool:
    """Whether the converter KeptNan has put nodes after it that give the NaN back."""
    readers = graph.readers(node.writes[0])
    if len(readers) != 1 or node.writes[0] in graph.outputs:
        return False
    if node.op == "Softmax":
        rows = graph.producer(readers[0].input(1), "ReduceSum")
        choice = rows and graph.producer(rows.inputs[0], "Where")
        return bool(choice and _is_nan(choice.inputs[1], graph))
    is_guarded = readers[0].op == "Where" and graph.producer(readers[0].inputs[0], "And", "Equal")
    return bool(is_guarded) and node.op in ELEMENTWISE and _is_nan(readers[0].inputs[2], graph)


def _is_nan(name: str, graph: Graph) -> bool:
    value = graph.tensor(name).value
    return value is not None and value.dtype.kind == "f" and bool(np.isnan(value).any())
