"""Shifts and bit masks by constants, as integer arithmetic.

Engines hold no uint16, uint32 or uint64, which BitShift needs. So the nodes from a Cast to such a
type up to the Cast back are converted together, and compute in int64.
"""

import re
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from trtsub.analysis.signs import may_be_negative
from trtsub.converters.base import BaseConverter, Fragment
from trtsub.converters.quantization.bytes import as_float, from_float
from trtsub.converters.surgery import Decline, Rewrite
from trtsub.ir.index import Graph, Node
from trtsub.values import Array

_BIT_OPS = "BitShift", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor"
_LACKING = "uint16", "uint32", "uint64"


class BitArithmetic(BaseConverter):
    """Shifts by a constant and masks with one, as Div, Mul and Mod."""

    ops = *_BIT_OPS, "Cast"
    last_resort = True

    def claim(self, node: Node, graph: Graph) -> Sequence[Node] | None:
        if graph.tensor(node.outputs[0]).dtype in _LACKING or node.domain:
            return None
        chain = [node]
        while graph.tensor(name := _varying(chain[-1], graph)).dtype in _LACKING:
            if (source := graph.producer(name, *_BIT_OPS, "Cast")) is None:
                return None
            chain.append(source)
        is_whole = "int" in graph.tensor(name).dtype or graph.tensor(name).dtype == "bool"
        if not is_whole or (node.op == "Cast" and len(chain) == 1):
            return None
        return chain[1:]

    def fragment(self, node: Node, claimed: Sequence[Node], graph: Graph) -> Fragment:
        name, rewrite = _varying([*claimed, node][0], graph), Rewrite([*claimed, node], graph, 17)
        is_signed = graph.tensor(name).dtype.startswith("int") and may_be_negative(name, graph)
        return Fragment(rewrite.export(self._computed(rewrite, rewrite.given(name), is_signed)), 17)

    def _computed(self, graph: Rewrite, source: gs.Tensor, is_signed: bool) -> gs.Tensor:
        steps = list(graph.nodes)
        is_bytes = source.dtype in (np.int8, np.uint8)
        x = graph.cast(as_float(graph, source) if is_bytes else source, np.int64)
        value = _Bits(graph, x, is_signed)
        for step in steps:
            value = value.after(step)
        node, result = steps[-1], steps[-1].outputs[0]
        if result.dtype in (np.int8, np.uint8):
            return from_float(graph, result, graph.cast(value.wrapped(result.dtype).x, np.float32))
        if value.may_be_negative and node.inputs[0].dtype == np.uint64 and result.dtype.kind == "f":
            raise Decline("a uint64 above 2**63 has no equal in int64")
        return graph.cast(value.x, result.dtype)


def _varying(node: Node, graph: Graph) -> str:
    """The one input that is no constant, or "". A shift's amount must be the constant."""
    names = [name for name in node.inputs if not graph.is_constant(name)]
    return (
        names[0] if len(names) == 1 and (node.op != "BitShift" or node.inputs[0] in names) else ""
    )


class _Bits:
    """An integer of any type, in int64. A uint64 from 2**63 on is negative there."""

    def __init__(self, graph: Rewrite, x: gs.Tensor, may_be_negative: bool) -> None:
        self._graph, self.x, self.may_be_negative = graph, x, may_be_negative

    def after(self, node: gs.Node) -> "_Bits":
        op, dtype = self._graph.op, node.outputs[0].dtype
        if node.op == "Cast":
            return self.wrapped(dtype) if dtype.kind == "u" else self
        if node.op == "BitwiseNot":
            return _Bits(self._graph, op("Sub", -1, self.x), True).wrapped(dtype)
        given = next(each.values for each in node.inputs if isinstance(each, gs.Constant))
        if node.op == "BitShift":
            return self._shifted(given, node.attrs["direction"], dtype)
        mask = given.astype(np.int64)
        both, is_signed = self._masked(mask), bool((mask < 0).any())
        if node.op == "BitwiseAnd":
            return _Bits(self._graph, both, is_signed and self.may_be_negative)
        either = op("Add", op("Sub", self.x, both), mask)
        result = either if node.op == "BitwiseOr" else op("Sub", either, both)
        return _Bits(self._graph, result, is_signed or self.may_be_negative)

    def wrapped(self, dtype: np.dtype[Any]) -> "_Bits":
        """As a Cast to that type leaves it."""
        if dtype.itemsize == 8:
            return self
        size, op = 2 ** (8 * dtype.itemsize), self._graph.op
        if dtype.kind == "u":
            return _Bits(self._graph, op("Mod", self.x, size), False)
        middle = size // 2
        return _Bits(
            self._graph, op("Sub", op("Mod", op("Add", self.x, middle), size), middle), True
        )

    def _shifted(self, amounts: Array, direction: str, dtype: np.dtype[Any]) -> "_Bits":
        if amounts.max(initial=0) >= min(8 * dtype.itemsize, 63):
            raise Decline("it shifts by 63 bits, or by all those of its type")
        op, factors = self._graph.op, np.asarray(2 ** amounts.astype(np.int64))
        if direction == "LEFT":
            return _Bits(self._graph, op("Mul", self.x, factors), True).wrapped(dtype)
        if not self.may_be_negative:
            return _Bits(self._graph, op("Div", self.x, factors), False)
        floored = op("Div", op("Sub", self.x, op("Mod", self.x, factors)), factors)
        # The shift fills with zeros, where the division has kept the sign.
        carried = np.array([2 ** (64 - n) % 2**64 for n in amounts.ravel().tolist()], np.uint64)
        correction = op(
            "Where", op("Less", self.x, 0), carried.view(np.int64).reshape(amounts.shape), 0
        )
        return _Bits(self._graph, op("Add", floored, correction), not amounts.all())

    def _masked(self, masks: Array) -> gs.Tensor:
        """The bits from `low` up to `high` are x mod 2**high, less x mod 2**low."""
        op = self._graph.op
        runs = [
            [found.span() for found in re.finditer("1+", f"{mask % 2**64:064b}"[::-1])]
            for mask in masks.ravel().tolist()
        ]

        def below(bits: list[int]) -> gs.Tensor:
            if 63 in bits:
                raise Decline("its mask parts the two highest bits")
            sizes = np.array([2 ** (n % 64) for n in bits]).reshape(masks.shape)
            rest = op("Mod", self.x, sizes)
            is_all = np.array(bits).reshape(masks.shape) == 64
            return op("Where", is_all, self.x, rest) if is_all.any() else rest

        parts = []
        for n in range(max(1, *map(len, runs))):
            lows, highs = zip(*(each[n] if n < len(each) else (0, 0) for each in runs), strict=True)
            high = below(list(highs))
            parts.append(op("Sub", high, below(list(lows))) if any(lows) else high)
        return reduce(partial(op, "Add"), parts)
