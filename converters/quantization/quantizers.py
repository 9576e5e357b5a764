"""Q/DQ in TensorRT's symmetric int8.

A zero point only shifts the grid: with z as the zero point in int8 terms, quantizing x is
quantizing x + z * scale symmetrically. So no value is lost.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from trtsub.converters.base import Converter
from trtsub.converters.quantization.bytes import OFFSET, as_float, as_int8, from_float, from_int8
from trtsub.converters.surgery import Decline, Operand, Results, Rewrite, optional
from trtsub.ir.index import Graph, Node
from trtsub.values import Array

_QUANTIZERS = "DequantizeLinear", "QuantizeLinear"


@dataclass(frozen=True)
class Grid:
    """A quantizer's constant parameters, shaped to broadcast against its data."""

    scale: Array
    zero_point: Array
    axis: int | None
    unsigned: bool

    @staticmethod
    def of(node: gs.Node, graph: Rewrite) -> "Grid":
        scale, zero = node.inputs[1].values, optional(node.inputs, 2)
        zero_point = (
            np.zeros(scale.shape, np.int64) if zero is None else zero.values.astype(np.int64)
        )
        axis, shape = None, []
        if scale.size > 1:
            rank = graph.rank(node.inputs[0])
            axis = node.attrs.get("axis", 1) % rank
            shape = [-1, *[1] * (rank - 1 - axis)]
        return Grid(
            scale.reshape(shape),
            zero_point.reshape(shape),
            axis,
            _quantized(node).dtype == np.uint8,
        )

    @property
    def shift(self) -> Array:
        """What to add to a real value to put it on the symmetric grid."""
        return np.asarray((self.zero_point - OFFSET * self.unsigned) * self.scale, self.scale.dtype)

    def real(self, quantized: Array) -> Array:
        return np.asarray((quantized - self.zero_point) * self.scale, self.scale.dtype)

    def symmetric(self, graph: Rewrite, op: str, tensor: Operand) -> gs.Tensor:
        scale = self.scale if self.axis is None else self.scale.ravel()
        return graph.op(op, tensor, scale, np.zeros(scale.shape, np.int8), axis=self.axis)


def has_constant_grid(node: Node, graph: Graph, dtypes: Sequence[str] = ("int8", "uint8")) -> bool:
    return (
        graph.tensor(_quantized(node)).dtype in dtypes
        # A shift would overflow, or swallow the value, in 16 bits.
        and graph.tensor(node.input(1)).dtype == "float32"
        and not node.attrs.get("block_size")
        and all(graph.is_constant(name) for name in node.inputs[1:] if name)
    )


def is_shifted(node: Node, graph: Graph) -> bool:
    centre = OFFSET * (graph.tensor(_quantized(node)).dtype == "uint8")
    zero_point = graph.constant(node.input(2))
    return bool(np.any((0 if zero_point is None else zero_point) != centre))


def _quantized(node: Node | gs.Node) -> Any:
    return node.inputs[0] if node.op == "DequantizeLinear" else node.outputs[0]


class SymmetricQuantizers(Converter):
    """Moves Q/DQ with uint8, a zero point or an int32 bias onto TensorRT's symmetric int8 grid."""

    ops = _QUANTIZERS
    last_resort = True
    opset = 19

    def claim(self, node: Node, graph: Graph) -> Sequence[Node] | None:
        is_bias = graph.is_constant(node.inputs[0]) and has_constant_grid(node, graph, ["int32"])
        return (
            ()
            if is_bias or (has_constant_grid(node, graph) and not _rounds_shifted(node, graph))
            else None
        )

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        x, grid = node.inputs[0], Grid.of(node, graph)
        if node.op == "DequantizeLinear" and x.dtype == np.int32:
            return grid.real(x.values)
        if node.op == "QuantizeLinear":
            shifted = graph.op("Add", x, grid.shift) if grid.shift.any() else x
            return from_int8(graph, node.outputs[0], grid.symmetric(graph, node.op, shifted))
        if isinstance(x, gs.Constant):
            centred = x.values.astype(np.int16) - grid.zero_point.astype(np.int16)
            if np.array_equal(centred, centred.astype(np.int8)):
                return grid.symmetric(graph, node.op, centred.astype(np.int8))
        real = grid.symmetric(graph, node.op, as_int8(graph, x))
        return graph.op("Sub", real, grid.shift) if grid.shift.any() else real


class ShiftedRounding(SymmetricQuantizers):
    """Rounds onto the shifted grid of a quantizer that has a zero point."""

    inexact = "a value halfway between two steps may round the other way"

    def claim(self, node: Node, graph: Graph) -> Sequence[Node] | None:
        # From one grid to another, such values are common, so that is left to exact arithmetic.
        if not has_constant_grid(node, graph) or graph.producer(node.inputs[0], "DequantizeLinear"):
            return None
        return () if _rounds_shifted(node, graph) else None


def _rounds_shifted(node: Node, graph: Graph) -> bool:
    return node.op == "QuantizeLinear" and is_shifted(node, graph)


class QuantizerArithmetic(Converter):
    """Q/DQ that TensorRT has no form for, such as with a computed scale, as float arithmetic."""

    ops = _QUANTIZERS
    last_resort = True

    def claim(self, node: Node, graph: Graph) -> Sequence[Node] | None:
        return () if graph.tensor(_quantized(node)).dtype in ("int8", "uint8", "int32") else None

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        if node.attrs.get("block_size"):
            raise Decline("it does not cover blocks")
        x, y, zero = node.inputs[0], node.outputs[0], optional(node.inputs, 2)
        scale = graph.cast(node.inputs[1], np.float32)
        zero_point = np.float32(0) if zero is None else as_float(graph, zero)
        shape = []
        if graph.rank(node.inputs[1]) and graph.shape(node.inputs[1])[0] != 1:
            shape = [-1, *[1] * (graph.rank(x) - 1 - node.attrs.get("axis", 1) % graph.rank(x))]
        scale, zero_point = (graph.op("Reshape", each, shape) for each in (scale, zero_point))
        if node.op == "DequantizeLinear":
            centred = graph.op("Sub", as_float(graph, x), zero_point)
            return graph.cast(graph.op("Mul", centred, scale), y.dtype)
        steps = graph.op("Round", graph.op("Div", graph.cast(x, np.float32), scale))
        limits = np.float32(np.iinfo(y.dtype).min), np.float32(np.iinfo(y.dtype).max)
        return from_float(graph, y, graph.op("Clip", graph.op("Add", steps, zero_point), *limits))


class OtherGrids(Converter):
    """A pair of Q/DQ of 16 bits, or of 4 with a zero point, as Div, Round, Clip and Mul."""

    ops = ("DequantizeLinear",)
    last_resort = True

    def claim(self, node: Node, graph: Graph) -> Sequence[Node] | None:
        quantizer = graph.producer(
            node.inputs[0], "QuantizeLinear", "com.microsoft::QuantizeLinear"
        )
        pair = [node, *([quantizer] if quantizer else ())]
        is_known = all(
            has_constant_grid(each, graph, ("int4", "int16", "uint4", "uint16")) for each in pair
        )
        return pair[1:] if is_known and (quantizer or graph.is_constant(node.inputs[0])) else None

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        stored, grid = node.inputs[0], Grid.of(node, graph)
        if isinstance(stored, gs.Constant):
            return grid.real(stored.values.astype(np.int64))
        quantizer, count = graph.nodes[0], 2 ** (4 if "4" in stored.dtype.name else 16)
        least = 0 if stored.dtype.name.startswith("u") else -count // 2
        first = Grid.of(quantizer, graph)
        with graph.in_fp32():
            steps = graph.op("Round", graph.op("Div", quantizer.inputs[0], first.scale))
            steps = graph.op("Add", steps, first.zero_point.astype(np.float32))
            steps = graph.op("Clip", steps, np.float32(least), np.float32(least + count - 1))
            return graph.op(
                "Mul", graph.op("Sub", steps, grid.zero_point.astype(np.float32)), grid.scale
            )
