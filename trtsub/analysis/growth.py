"""Estimates how large each tensor gets if a request's numbers are as large as they may be.

That tells where float32 can overflow. A layer counts by its typical gain. Its worst gain would
give a bound, but one that a network without norms outgrows every few layers.
"""

import math
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field

import numpy as np

from trtsub.analysis.bounds import peak_of
from trtsub.analysis.quotients import as_a_normalization, least_magnitude
from trtsub.ir.index import Graph, Node
from trtsub.ir.op_facts import COPY_FIRST_INPUT, WHOLE_ATTENTION, size_inputs
from trtsub.values import HUGE

FP32_MAX = float(np.finfo(np.float32).max)
# An estimate of a sum of many terms may be this many times too small.
_MARGIN = 2.0**10
# So that any gain shows as growth in a loop, whose iterations may line up with the largest one.
_LEAST_GAIN_IN_A_LOOP = 2.0
_LAYERS = "Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"
_SUMS = "CumSum", "ReduceL1", "ReduceProd", "ReduceSum", "ReduceSumSquare"
_RECURRENT = "GRU", "LSTM", "RNN"
# They sum the squares of their input, and give numbers as large as their gain.
_NORMS = frozenset(
    """GroupNormalization InstanceNormalization LayerNormalization LpNormalization
    MeanVarianceNormalization RMSNormalization""".split()  # noqa: SIM905
)
# Their results have an ordinary magnitude, whatever they read.
_ORDINARY = frozenset(
    """Acos Acosh ArgMax ArgMin Asin Asinh Atan Cos Erf GRU HardSigmoid Hardmax LSTM Log NonZero
    NonMaxSuppression ReduceLogSum Shape Sigmoid Sign Sin Size Softmax Softsign Tanh""".split()  # noqa: SIM905
)
_LIKE_THE_FIRST_INPUT = COPY_FIRST_INPUT | {"Cast", "GatherElements", "GatherND", "Resize"}


@dataclass(frozen=True)
class WeightFacts:
    """What has been read of the large constants, by their names, so that each is read once."""

    peaks: dict[str, float] = field(default_factory=dict)
    gains: dict[str, float] = field(default_factory=dict)


class Growth:
    """Call `add` for each node, in the graph's order."""

    def __init__(
        self, of_the_request: Container[str], known: Mapping[str, float], weights: WeightFacts
    ) -> None:
        """No tensor in `known` is larger than that."""
        self._of_the_request, self._known, self._weights = of_the_request, known, weights
        self._peaks: dict[str, float] = {}

    def peak(self, name: str, graph: Graph) -> float:
        """An input may be as large as its type allows, until `limit` says otherwise."""
        if name not in self._peaks:
            self.assume(name, self._of_a_constant(name, graph) if name else 0, graph)
        return self._peaks[name]

    def assume(self, name: str, peak: float, graph: Graph) -> None:
        largest = _largest(graph.tensor(name).dtype)
        self._peaks[name] = min(peak, largest, self._known.get(name, largest))

    def limit(self, name: str, peak: float, graph: Graph) -> None:
        self.assume(name, min(peak, self.peak(name, graph)), graph)

    def add(self, node: Node, graph: Graph, is_in_a_loop: bool) -> bool:
        """Returns whether its result may overflow float32. The node has no bodies."""
        dtype = graph.tensor(node.writes[0]).dtype
        # What is in fp16 has a watch of its own, so its weights need not be read.
        is_narrow = dtype in ("bool", "float16")
        peak = math.inf if is_narrow else self._of_the_result(node, graph, is_in_a_loop)
        for name in node.writes:
            self.assume(name, peak, graph)
        is_a_sum = node.op in (*_LAYERS, *_SUMS)
        return "float" in dtype and not is_narrow and peak * (_MARGIN if is_a_sum else 1) > FP32_MAX

    def too_large_inputs(self, node: Node, graph: Graph) -> list[str]:
        """The inputs that may overflow inside the node, although its result would not show it."""
        if node.op in _NORMS or node.op == "ReduceL2":
            factors = node.inputs[0], node.inputs[0]
        elif node.op.endswith(tuple(WHOLE_ATTENTION)) or node.op in _RECURRENT:
            factors = node.inputs[0], node.inputs[1]
        else:
            return []
        if math.prod(self.peak(name, graph) for name in factors) * _MARGIN <= FP32_MAX:
            return []
        return [name for name in factors if self.peak(name, graph) > HUGE]

    def _of_a_constant(self, name: str, graph: Graph) -> float:
        """Infinite for any other tensor, and for a large one of integers, whose type bounds it."""
        if (value := graph.tensor(name).value) is not None:
            return _finite_peak(value)
        is_unread = name not in self._weights.peaks and "float" in graph.tensor(name).dtype
        if is_unread and (value := graph.constant(name)) is not None:
            self._weights.peaks[name] = _finite_peak(value)
        return self._weights.peaks.get(name, math.inf)

    def _of_the_result(self, node: Node, graph: Graph, is_in_a_loop: bool) -> float:
        def peak(position: int) -> float:
            return self.peak(node.input(position), graph)

        op = node.op
        if op in _ORDINARY:
            return 1
        if op in _NORMS:
            return max(peak(1), peak(2), 1)
        if op in _LIKE_THE_FIRST_INPUT:
            return peak(0)
        if op in _LAYERS:
            return self._of_a_layer(node, graph, _LEAST_GAIN_IN_A_LOOP * is_in_a_loop)
        if op == "BatchNormalization":
            return peak(0) * _gain_of_a_batch_norm(node, graph, peak) + peak(2)
        if op in ("Add", "Sub", "Sum"):
            return math.hypot(*map(peak, range(len(node.inputs))))
        if quotient := as_a_normalization(node, graph):
            top, divisor, exponent = quotient
            return max(self.peak(top, graph) * _power(self.peak(divisor, graph), exponent), 1)
        if op in ("DequantizeLinear", "Mul"):
            return peak(0) * peak(1)
        if op == "PRelu":
            return peak(0) * max(peak(1), 1)
        if op in ("Div", "Reciprocal"):
            return (peak(0) if op == "Div" else 1) * self._inverse(node.inputs[-1], -1, graph)
        if op == "Pow":
            given = graph.constant(node.inputs[1])
            powers = [peak(1)] if given is None else np.unique(given).astype(float).tolist()
            base = node.inputs[0]
            each = (_power(peak(0), e) if e >= 0 else self._inverse(base, e, graph) for e in powers)
            return max(each, default=1)
        if op.startswith("Scatter") and node.attrs.get("reduction") == "mul" and peak(2) > 1:
            return math.inf
        if op in ("Cosh", "Exp", "Sinh"):
            # The watch knows that it may be infinite. Otherwise it may be as large as a square.
            return min(_power(math.e, peak(0)), HUGE**2)
        if op == "ReduceProd":
            return _power(max(peak(0), 1), _count_of_factors(node, graph))
        if power := {"ReduceSumSquare": 2, "Sqrt": 0.5}.get(op):
            return _power(peak(0), power)
        if clips_both_ends(node):
            ends = (abs(node.attrs.get(each, 0)) for each in ("min", "max"))
            return min(max(peak(1), peak(2), *ends), max(peak(0), 1))
        if op.endswith(tuple(WHOLE_ATTENTION)):
            return peak(2)
        shapes = size_inputs(node) if op != "Range" else ()
        is_real = "float" in graph.tensor(node.writes[0]).dtype
        values = (
            n
            for n in node.reads
            if n not in shapes and ("float" in graph.tensor(n).dtype) == is_real
        )
        return max((self.peak(name, graph) for name in values), default=1)

    def _inverse(self, name: str, exponent: float, graph: Graph) -> float:
        """The most that a negative power of the tensor can be."""
        if name not in self._of_the_request and not graph.is_constant(name):
            return _power(self.peak(name, graph), exponent)
        least = least_magnitude(name, graph)
        return _power(least, exponent) if least else math.inf

    def _of_a_layer(self, node: Node, graph: Graph, least_gain: float) -> float:
        count = len(node.inputs) if node.op == "Einsum" else 2
        product = abs(node.attrs.get("alpha", 1))
        for name in node.inputs[:count]:
            is_a_weight = graph.is_constant(name)
            product *= (
                max(self._gain(name, node, graph), least_gain)
                if is_a_weight
                else self.peak(name, graph)
            )
        bias = self.peak(node.input(count), graph) * abs(node.attrs.get("beta", 1))
        return math.hypot(product, bias)

    def _gain(self, name: str, layer: Node, graph: Graph) -> float:
        """The typical length of a row of weights, with half of the energy lost to an activation."""
        if name not in self._weights.gains:
            weights = np.asarray(graph.constant(name), np.float32)
            is_first = name == layer.inputs[0]
            has_results_first = layer.op == "Conv" or layer.attrs.get("transB") or is_first
            rows = weights.shape[0 if has_results_first else -1] if weights.ndim > 1 else 1
            rows = weights.shape[1] if layer.op == "ConvTranspose" else rows
            squares = float(np.vdot(weights, weights))
            if not math.isfinite(squares):
                squares = _finite_peak(weights) ** 2
            self._weights.gains[name] = math.sqrt(squares / max(2 * rows, 1))
        return self._weights.gains[name]


def _gain_of_a_batch_norm(node: Node, graph: Graph, peak: Callable[[int], float]) -> float:
    scale, variance = (graph.constant(node.inputs[each]) for each in (1, 4))
    if scale is None or variance is None:
        return peak(1)
    spread = np.maximum(variance.astype(float) + node.attrs.get("epsilon", 1e-5), 1e-76)
    return math.sqrt(np.mean(scale.astype(float) ** 2 / spread))


def _count_of_factors(product: Node, graph: Graph) -> float:
    """Infinite unless the sizes of the axes that a ReduceProd takes are fixed."""
    shape, given = graph.tensor(product.inputs[0]).shape, graph.constant(product.input(1))
    axes = product.attrs.get("axes", ()) if given is None else given.tolist()
    if shape is None:
        return math.inf
    return math.prod(shape[axis] or math.inf for axis in axes or range(len(shape)))


def _power(peak: float, exponent: float) -> float:
    with np.errstate(all="ignore"):
        return float(np.float64(peak or 1) ** exponent)


def _finite_peak(values: np.typing.NDArray[np.generic]) -> float:
    """An infinity in a constant is a mask, which the watch follows by itself."""
    if math.isfinite(peak := peak_of(values)) or values.dtype.kind in "OSU":
        return peak
    wide = values.astype(np.float32)
    return peak_of(wide[np.isfinite(wide)])


def _largest(dtype: str) -> float:
    if dtype.startswith(("int", "uint")):
        return 2.0 ** int(dtype.split("int")[1])
    return {"bool": 1, "float16": 65504}.get(dtype, 2.0**16 if "float8" in dtype else FP32_MAX)


def clips_both_ends(node: Node) -> bool:
    has_inputs = all(map(node.input, (1, 2)))
    return node.qualified_op == "Clip" and (has_inputs or {"min", "max"} <= node.attrs.keys())


def is_a_power(node: Node, graph: Graph) -> bool:
    """Whether it multiplies two computed numbers, of which neither is a mask or a gain."""
    if node.op != "Mul":
        return node.op == "Pow"
    return not any(map(graph.is_constant, node.inputs)) and not broadcast_factor(node, graph)


def broadcast_factor(product: Node, graph: Graph) -> str:
    """The input that has more axes of peak 1 than the other, if one has."""
    shapes = [graph.tensor(name).shape for name in product.inputs]
    if shapes[0] is None or shapes[1] is None:
        return ""
    first, second = (sum(peak != 1 for peak in shape or ()) for shape in shapes)
    return "" if first == second else product.inputs[second < first]
