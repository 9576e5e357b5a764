"""Tells how fast each tensor grows with the size of a request's real numbers.

A tensor of degree 2 is four times as large if they are twice as large. With those numbers below
HUGE, such a tensor fits float32, and one of a higher degree may not.
"""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from trtsub.ir.index import Graph, Node
from trtsub.ir.op_facts import COPY_FIRST_INPUT

_SAFE_DEGREE = 2
_PRODUCTS = "Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul", "Mul", "PRelu"
# They sum the squares of their input, and give numbers of an ordinary size.
_NORMS = frozenset(
    """GroupNormalization InstanceNormalization LayerNormalization LpNormalization
    MeanVarianceNormalization RMSNormalization""".split()  # noqa: SIM905
)
# Their results have an ordinary size, whatever they read.
_ORDINARY = frozenset(
    """Acos Acosh Asin Asinh Atan Cos DequantizeLinear Erf GRU HardSigmoid Hardmax LSTM Log
    ReduceLogSum Sigmoid Sign Sin Softmax Softsign Tanh""".split()  # noqa: SIM905
)


class Degrees:
    """Records each tensor's degree. Call `add` for each node, in the graph's order."""

    def __init__(self, inputs: Iterable[str], graph: Graph) -> None:
        numbers = (name for name in inputs if graph.tensor(name).dtype != "bool")
        self._of: dict[str, float] = defaultdict(float, dict.fromkeys(numbers, 1))

    def enter_bodies(self, node: Node) -> None:
        degree = max((self._of[name] for name in node.reads), default=0)
        self._of.update((name, degree) for body in node.bodies.values() for name in body.inputs)

    def add(self, node: Node, graph: Graph) -> list[str]:
        """Returns those of its results that may overflow. The caller must keep them in range."""
        if node.bodies:
            results = (name for body in node.bodies.values() for name in body.outputs)
            degree = max(self._of[name] for name in results)
            # Each iteration may multiply what a loop carries once more.
            may_overflow = node.op != "If" and degree > 0
        else:
            degree = self._of_the_result(node, graph)
            has_squares = node.op in _NORMS or node.op == "ReduceL2"
            may_overflow = (2 * self._of[node.inputs[0]] if has_squares else degree) > _SAFE_DEGREE
        self._of.update(dict.fromkeys(node.writes, min(degree, _SAFE_DEGREE)))
        return [n for n in node.writes if may_overflow and "float" in graph.tensor(n).dtype]

    def is_above_one(self, name: str) -> bool:
        return self._of[name] > 1

    def _of_the_result(self, node: Node, graph: Graph) -> float:
        op, degrees = node.op, [self._of[name] for name in node.inputs]
        is_real = "float" in graph.tensor(node.writes[0]).dtype
        if op in _ORDINARY or op in _NORMS or clips_both_ends(node):
            return 0
        if not is_real:
            # Integers count only on their way to a Cast, as a request's features may be.
            return degrees[0] if op in COPY_FIRST_INPUT else 0
        if op == "Cast":
            return degrees[0]
        if op == "Mul" and (factor := _broadcast_factor(node, graph)) is not None:
            # It is taken for a mask or a gain. A model may apply one mask in each of its layers.
            return max(degrees) if degrees[factor] > 0 else sum(degrees)
        if op in _PRODUCTS:
            factors = len(degrees) if op == "Einsum" else 2
            return max([sum(degrees[:factors]), *degrees[factors:]])
        if op == "Div":
            return degrees[0] - degrees[1]
        if op == "Pow":
            powers = graph.constant(node.inputs[1])
            return degrees[0] * (1 if powers is None else float(powers.max(initial=-np.inf)))
        if op in ("Cosh", "Exp", "Sinh"):
            # Its result may be as large as a square, so a further product may overflow.
            return _SAFE_DEGREE if degrees[0] > 0 else 0
        if op == "ReduceProd":
            return degrees[0] * (_SAFE_DEGREE + 1)
        if power := {"Reciprocal": -1, "ReduceSumSquare": 2, "Sqrt": 0.5}.get(op):
            return degrees[0] * power
        reals = (name for name in node.reads if "float" in graph.tensor(name).dtype)
        return max((self._of[name] for name in reals), default=0)


def clips_both_ends(node: Node) -> bool:
    has_inputs = all(map(node.input, (1, 2)))
    return node.qualified_op == "Clip" and (has_inputs or {"min", "max"} <= node.attrs.keys())


def is_a_power(node: Node, graph: Graph) -> bool:
    """Whether it multiplies two computed numbers, of which neither is a mask or a gain."""
    if node.op != "Mul":
        return node.op == "Pow"
    return not any(map(graph.is_constant, node.inputs)) and _broadcast_factor(node, graph) is None


def _broadcast_factor(product: Node, graph: Graph) -> int | None:
    """The position of the input that has more axes of size 1 than the other, if one has."""
    shapes = [graph.tensor(name).shape for name in product.inputs]
    if shapes[0] is None or shapes[1] is None:
        return None
    first, second = (sum(size != 1 for size in shape or ()) for shape in shapes)
    return None if first == second else int(second < first)
