"""Bounds a tensor's magnitude from the weights alone, so that the bound holds for every request.

A norm's result is bounded whatever goes into it. So is what a few layers make of that, such as a
transformer's keys and logits. The bounds assume that the tensors they start from are finite.
"""

import math
from typing import NamedTuple

import numpy as np

from trtsub.analysis.norms import NORM_OPS, Norm, norm_ending_in
from trtsub.ir.index import Graph, Node
from trtsub.ir.op_facts import COPY_FIRST_INPUT
from trtsub.values import Array

# A bound from further back would be too loose to be of use.
_MOST_NODES_BACK = 24
_WITHIN_ONE = "Cos", "Erf", "HardSigmoid", "Sigmoid", "Sin", "Softmax", "Softsign", "Tanh"
_NO_LARGER = COPY_FIRST_INPUT | {"AveragePool", "GlobalAveragePool", "MaxPool", "Neg", "ReduceMean"}
_NO_LARGER |= {"Gelu", "HardSwish", "Relu", "Split", "Swish"}
_OF_A_TYPE = {"bool": 1, "int4": 8, "uint4": 15, "int8": 128, "uint8": 255, "float8_e4m3fn": 448}


class _Bound(NamedTuple):
    # Of any one value, and of the root mean square of any row.
    peak: float
    rms: float

    @staticmethod
    def of_each(peak: float) -> "_Bound":
        return _Bound(peak, peak)

    def times(self, factor: float) -> "_Bound":
        # Infinity times zero would be NaN, which no comparison notices.
        return _Bound(self.peak * factor, self.rms * factor) if factor and self.peak else _ZERO

    def plus(self, other: "_Bound") -> "_Bound":
        return _Bound(self.peak + other.peak, self.rms + other.rms)


_ZERO, _NONE = _Bound.of_each(0), _Bound.of_each(math.inf)


class Bounds:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._found = graph, dict[str, _Bound]()

    def peak(self, name: str) -> float:
        """Infinite where no bound is known, and for a constant that is not finite."""
        return self._of(name, _MOST_NODES_BACK).peak

    def _of(self, name: str, budget: int) -> _Bound:
        graph = self._graph
        if name not in self._found:
            if largest := _OF_A_TYPE.get(graph.tensor(name).dtype):
                self._found[name] = _Bound.of_each(largest)
            elif (value := graph.constant(name)) is not None:
                self._found[name] = _Bound.of_each(peak_of(value))
            elif (node := graph.producer(name)) and budget:
                self._found[name] = self._of_result(node, budget - 1)
        return self._found.get(name, _NONE) if name else _ZERO

    def _of_result(self, node: Node, budget: int) -> _Bound:
        def of(position: int) -> _Bound:
            return self._of(node.input(position), budget)

        op = node.qualified_op
        if norm := norm_ending_in(self._graph, node):
            length = self._row_length(norm)
            plain = _Bound(math.sqrt(length), 1) if length < math.inf else _NONE
            return plain.times(of(1).peak).plus(of(2)) if op in NORM_OPS else plain
        if op in _WITHIN_ONE:
            return _Bound.of_each(1)
        if op in ("Cast", "Identity"):
            return of(0)
        if op in _NO_LARGER:
            return _Bound.of_each(of(0).peak)
        if op == "Clip" and all(map(node.input, (1, 2))):
            return _Bound.of_each(max(of(1).peak, of(2).peak))
        if op == "Concat":
            return _Bound.of_each(max(of(n).peak for n in range(len(node.inputs))))
        if op in ("Add", "Sub"):
            return of(0).plus(of(1))
        if op == "Mul":
            return min(of(0).times(of(1).peak), of(1).times(of(0).peak), key=lambda e: e.rms)
        if op == "Div" and (divisor := self._graph.constant(node.inputs[1])) is not None:
            least = float(np.abs(divisor).min(initial=np.inf))
            return of(0).times(1 / least) if least > 0 else _NONE
        if op == "DequantizeLinear":
            return of(0).plus(of(2)).times(of(1).peak)
        if op == "RotaryEmbedding":
            return _Bound.of_each(of(0).peak).times(of(1).peak + of(2).peak)
        if op in ("Conv", "Gemm", "MatMul") and (gain := self._gain(node, budget)) < math.inf:
            size = of(0).peak if op == "Conv" or node.attrs.get("transA") else of(0).rms
            product = _Bound.of_each(size).times(gain * abs(node.attrs.get("alpha", 1)))
            return product.plus(_Bound.of_each(of(2).peak).times(abs(node.attrs.get("beta", 1))))
        return _NONE

    def _gain(self, layer: Node, budget: int) -> float:
        """By Cauchy and Schwarz, no result is more than this times its input's root mean square."""
        graph, name = self._graph, layer.inputs[1]
        name = cast.inputs[0] if (cast := graph.producer(name, "Cast")) else name
        dims = graph.tensor(name).dims
        if not dims or (layer.op != "Conv" and len(dims) != 2):
            return math.inf
        has_a_row_for_each_result = layer.op == "Conv" or layer.attrs.get("transB")
        terms = math.prod(dims[1:]) if has_a_row_for_each_result else dims[0]
        if (weights := graph.constant(name)) is None:
            return terms * self._of(name, budget).peak
        matrix = weights.reshape(dims[0], -1).astype(np.float32)
        squares = np.einsum("ij,ij->" + "ji"[bool(has_a_row_for_each_result)], matrix, matrix)
        return math.sqrt(terms * peak_of(squares))

    def _row_length(self, norm: Norm) -> float:
        """Infinite unless the norm is over the last axis alone, and that size is known."""
        graph, mean = self._graph, norm.mean
        shape = graph.tensor(norm.input).shape or ()
        if mean.op in NORM_OPS:
            axes = [mean.attrs.get("axis", -1)]
            shape = (*shape[:-1], graph.tensor(mean.inputs[1]).size) if shape else ()
        else:
            given = graph.constant(mean.input(1))
            axes = mean.attrs.get("axes", []) if given is None else given.tolist()
        is_last = shape and axes in ([-1], [len(shape) - 1])
        return (shape[-1] or math.inf) if is_last else math.inf


def peak_of(values: Array) -> float:
    if values.dtype == np.float16:
        # NumPy is slow in float16. Without their sign, the bits are in the order of the magnitudes.
        values = (values.view(np.uint16) & 0x7FFF).max(initial=0).astype(np.uint16).view(np.float16)
    if values.dtype.kind not in "fiu":
        return math.inf
    peak = max(float(values.max(initial=0)), -float(values.min(initial=0)))
    return math.inf if math.isnan(peak) else peak
