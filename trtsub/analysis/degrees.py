"""Tells how fast each tensor grows with the size of a request's real numbers.

A tensor of degree 2 is four times as large if they are twice as large. With those numbers below
HUGE, such a tensor fits float32, and one of a higher degree may not.
"""

from collections import defaultdict
from collections.abc import Iterable

from trtsub.ir.index import Graph, Node

_SAFE_DEGREE = 2
_PRODUCTS = "Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul", "Mul", "PRelu"
# They sum the squares of their input, and give numbers of an ordinary size.
_NORMS = frozenset(
    """GroupNormalization InstanceNormalization LayerNormalization LpNormalization
    MeanVarianceNormalization RMSNormalization""".split()  # noqa: SIM905
)
_BOUNDED = frozenset(
    """Acos Acosh Asin Asinh Atan Cos DequantizeLinear Erf GRU HardSigmoid Hardmax LSTM Log
    ReduceLogSum Sigmoid Sign Sin Softmax Softsign Tanh""".split()  # noqa: SIM905
)


class Degrees:
    def __init__(self, inputs: Iterable[str]) -> None:
        self._of: dict[str, float] = defaultdict(float, dict.fromkeys(inputs, 1))

    def may_overflow(self, node: Node, graph: Graph) -> bool:
        """Takes the nodes in order. The caller must see to the result of one that may overflow."""
        if "float" not in graph.tensor(node.writes[0]).dtype and not node.bodies:
            return False
        degree = self._of_the_result(node, graph)
        has_squares = node.op in _NORMS or node.op == "ReduceL2"
        inside = 2 * self._of[node.inputs[0]] if has_squares else degree
        inner = (name for body in node.bodies.values() for name in body.inputs)
        self._of.update(
            dict.fromkeys((*node.writes, *inner), degree if degree <= _SAFE_DEGREE else 1)
        )
        return inside > _SAFE_DEGREE

    def outgrows_the_request(self, name: str) -> bool:
        return self._of[name] > 1

    def _of_the_result(self, node: Node, graph: Graph) -> float:
        op, degrees = node.op, [self._of[name] for name in node.inputs]
        if op in _BOUNDED or op in _NORMS or (op == "Clip" and all(map(node.input, (1, 2)))):
            return 0
        if op == "Mul" and (factor := _broadcast_factor(node, graph)) is not None:
            # It is taken for a mask or a gain. A model may apply one mask in each of its layers.
            return max(degrees) if degrees[factor] > 0 else sum(degrees)
        if op in _PRODUCTS:
            factors = len(degrees) if op == "Einsum" else 2
            return max([sum(degrees[:factors]), *degrees[factors:]])
        if op == "Div":
            return degrees[0] - degrees[1]
        if op == "Pow":
            return degrees[0] * (graph.scalar(node.inputs[1]) or 1)
        if op in ("Cosh", "Exp", "Sinh"):
            # The result may be as large as float32 goes, so any further product may overflow.
            return _SAFE_DEGREE if degrees[0] > 0 else 0
        if op == "ReduceProd":
            return degrees[0] * (_SAFE_DEGREE + 1)
        if power := {"Reciprocal": -1, "ReduceSumSquare": 2, "Sqrt": 0.5}.get(op):
            return degrees[0] * power
        reals = (name for name in node.reads if "float" in graph.tensor(name).dtype)
        return max((self._of[name] for name in reals), default=0)


def _broadcast_factor(product: Node, graph: Graph) -> int | None:
    """The position of the input that has more axes of size 1 than the other, if one has."""
    shapes = [graph.tensor(name).shape for name in product.inputs]
    if shapes[0] is None or shapes[1] is None:
        return None
    first, second = (sum(size != 1 for size in shape or ()) for shape in shapes)
    return None if first == second else int(second < first)
