"""Goes back from a graph's outputs, and finds where a NaN would be lost or be made."""

from collections import defaultdict
from collections.abc import Collection

from trtsub.analysis.growth import clips_both_ends, is_a_power
from trtsub.analysis.non_finite import is_a_scaling, is_constant_nan
from trtsub.analysis.signs import Sign, sign_of
from trtsub.ir.index import Graph, Node
from trtsub.ir.op_facts import COMPARISONS, COPY_FIRST_INPUT, ELEMENTWISE, READS_SHAPE_ONLY
from trtsub.values import NonFinite

_NONE, _NAN, _INFINITY = NonFinite(0), NonFinite.NAN, NonFinite.INFINITY
_HUGE, _PLUS_INFINITY = NonFinite.HUGE, NonFinite.PLUS_INFINITY
_MOVES = COPY_FIRST_INPUT | frozenset(
    """Concat DepthToSpace GatherElements GatherND Pad SpaceToDepth Split TensorScatter
    Tile""".split()  # noqa: SIM905
)
# Any backend gives NaN for a NaN in these, since they only move values or do arithmetic on them.
KEEP_NAN = _MOVES | frozenset(
    """Abs Add AveragePool BatchNormalization Cast CastLike Ceil Conv ConvTranspose Cos CumSum Div
    Dropout Einsum Erf Floor Gelu Gemm GlobalAveragePool GroupNormalization InstanceNormalization
    LayerNormalization Log MatMul Mean Mul Neg Pow RMSNormalization Reciprocal ReduceL1 ReduceL2
    ReduceMean ReduceProd ReduceSum ReduceSumSquare Round Sigmoid Sin Sqrt Sub Sum Tanh
    Where""".split()  # noqa: SIM905
)
# A model may well give these an infinity, as a mask, and they give none back. Exp may, but it is
# watched for that in any case.
_TAKE_INFINITY = frozenset(
    "ArgMax ArgMin Erf Exp NonMaxSuppression QuantizeLinear Sigmoid Softmax Tanh".split()  # noqa: SIM905
)
# They make an ordinary number of a huge one, or else are watched for what they make.
_TAKE_HUGE = frozenset({"Cos", "Log", "Sin"})
_PASS_INFINITY = _MOVES | frozenset(
    """Abs Add Cast CastLike Clip Compress Exp GlobalMaxPool LogSoftmax Max MaxPool Min Neg
    ReduceLogSumExp ReduceMax ReduceMin Relu ScatterElements ScatterND Sub TopK Trilu
    Where""".split()  # noqa: SIM905
)


class Losses:
    """For each tensor: which values in it would end in a wrong answer."""

    def __init__(self, keeps_nan: Collection[str]) -> None:
        self._keeps_nan, self.keeps_nan_nowhere = keeps_nan, not keeps_nan
        self.anywhere: dict[str, NonFinite] = defaultdict(lambda: _NONE)
        # The same, without the paths on which a Where may replace the value before it spreads.
        self.before_any_where: dict[str, NonFinite] = defaultdict(lambda: _NONE)

    def follow_back(self, graph: Graph) -> None:
        for node in reversed(graph.nodes):
            if node.bodies:
                self._through_bodies(node, graph)
            elif node.qualified_op not in (*READS_SHAPE_ONLY, *COMPARISONS):
                self._through(node, graph)

    def happen_in(self, body: Graph) -> bool:
        """Whether a node of the body itself may lose a NaN."""
        alone = Losses(self._keeps_nan)
        alone.follow_back(body)
        return any(alone.anywhere.values())

    def _through(self, node: Node, graph: Graph) -> None:
        anywhere = direct = self._of_any(node.writes)
        if acts_on_each_value(node):
            direct = self._of_any(node.writes, self.before_any_where)
        for position, name in enumerate(node.inputs):
            if "float" not in graph.tensor(name).dtype or graph.is_constant(name):
                continue
            if position == 2 and _replaces_nan(node, graph):
                self.note(name, anywhere & ~_NAN, direct & ~_NAN)
            else:
                first, second = (self._before(node, position, graph, e) for e in (anywhere, direct))
                self.note(name, first, _NONE if node.op == "Where" else second)

    def _before(self, node: Node, position: int, graph: Graph, after: NonFinite) -> NonFinite:
        """What must not go into the node at that position, if `after` must not come out."""
        op, is_real = node.qualified_op, "float" in graph.tensor(node.writes[0]).dtype
        is_a_move = op.startswith("Scatter") and node.attrs.get("reduction", "none") == "none"
        is_a_move |= op == "Max" and len(node.reads) == 1
        # A backend may fold x - x and x / x into constants.
        is_arithmetic = is_real and not (op in ("Div", "Sub") and len(node.reads) == 1)
        keeps = is_a_move or (op in self._keeps_nan and is_arithmetic) or _is_guarded(node, graph)
        nan = after & _NAN if keeps else _NAN
        if node.op.endswith("Attention") and position == 3:
            # ONNX's own op gives zeros for a row of -inf, and a backend may do so for any NaN.
            return _NAN | _PLUS_INFINITY if op == "Attention" else nan
        if op in _TAKE_INFINITY or clips_both_ends(node):
            return nan
        # A model may mask with a huge number. That is harmless until a layer sums or squares it.
        huge = after & _HUGE if op not in _TAKE_HUGE else _NONE
        if passes_infinity(node, graph):
            may_change_sign = op in ("Abs", "Div", "Mul", "Neg") or (op, position) == ("Sub", 1)
            either = _INFINITY if may_change_sign and after & _PLUS_INFINITY else _NONE
            return nan | (after & (_INFINITY | _PLUS_INFINITY)) | either | huge
        if keeps and not after:
            return _NONE
        is_a_layer = not acts_on_each_value(node) or is_a_power(node, graph)
        return nan | _INFINITY | (_HUGE if is_a_layer else huge)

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


def passes_infinity(node: Node, graph: Graph) -> bool:
    is_real = "float" in graph.tensor(node.writes[0]).dtype
    return (node.qualified_op in _PASS_INFINITY and is_real) or is_a_scaling(node, graph)


def spoils_with_infinity(node: Node, graph: Graph) -> bool:
    """Whether an infinity in an input may give a NaN, as it does in a product with 0."""
    takes_one = node.qualified_op in _TAKE_INFINITY or node.op.endswith("Attention")
    is_real = "float" in graph.tensor(node.writes[0]).dtype
    if node.op in ("Div", "Mul") and sign_of(node.inputs[1], graph, Sign.POSITIVE) is Sign.POSITIVE:
        return False
    return is_real and not (takes_one or passes_infinity(node, graph))


def acts_on_each_value(node: Node) -> bool:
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
