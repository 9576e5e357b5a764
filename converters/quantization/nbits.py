"""Products with weights that are quantized in blocks, in the form that TensorRT fuses.

That is a MatMul that reads a DequantizeLinear of int4, with no zero point and with its blocks along
the axis that is summed. Any other form is expanded to floats in every run.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import onnx_graphsurgeon as gs

from trtsub.converters.base import Converter
from trtsub.converters.surgery import Decline, Results, Rewrite, optional
from trtsub.ir.index import Graph, Node
from trtsub.values import Array

_SIGNED_BY = {"int4": 0, "int8": 0, "uint4": 8, "uint8": 128}


@dataclass(frozen=True)
class _Blocks:
    """Each has a row for each output. A weight is its step less its zero, times its scale."""

    steps: Array
    scale: Array
    zero: Array
    bits: int


class _BlockedProduct(Converter):
    opset = 21

    def __init__(self, takes_negative_scales: bool = False, has_int4: bool = True) -> None:
        """For a target without int4, the weights become real numbers."""
        self._takes_negative_scales, self._has_int4 = takes_negative_scales, has_int4

    def _product(self, graph: Rewrite, x: gs.Tensor, rank: int, blocks: _Blocks) -> gs.Tensor:
        steps, scale, zero = blocks.steps, blocks.scale, blocks.zero.astype(np.float32)
        block = steps.shape[1] // scale.shape[1]
        if not self._has_int4:
            real = (steps.reshape(*scale.shape, block) - zero[..., None]) * scale[..., None]
            return graph.op("MatMul", x, real.reshape(steps.shape).T.astype(scale.dtype))
        if not self._takes_negative_scales:
            # The sign moves into the weights. The one that is then out of range comes back
            # through the zero point.
            flipped = scale < 0
            steps = np.where(flipped.repeat(block, axis=1), -1 - steps, steps)
            scale, zero = np.abs(scale), np.where(flipped, -1 - zero, zero)
        planes = [(steps, 1)]
        if blocks.bits > 4:
            # TensorRT has no blocks of int8, so each byte is 16 * high + low + 8.
            planes, zero = [(steps >> 4, 16), ((steps & 15) - 8, 1)], zero - 8
        is_empty, y = scale == 0, None
        for plane, factor in planes:
            narrow = np.where(is_empty.repeat(block, axis=1), 0, plane).T.astype(ml_dtypes.int4)
            scales = np.where(is_empty, 1, factor * scale).T.astype(scale.dtype)
            weights = graph.op("DequantizeLinear", narrow, scales, axis=0, block_size=block)
            part = graph.op("MatMul", x, weights)
            y = part if y is None else graph.op("Add", y, part)
        assert y is not None
        if (offsets := -zero * scale).any():
            # Each block's offset multiplies the sum of that block's inputs.
            by_block = graph.op("Reshape", x, [*[0] * (rank - 1), scale.shape[1], block])
            sums = graph.op("ReduceSum", by_block, [-1], keepdims=0)
            y = graph.op("Add", y, graph.op("MatMul", sums, offsets.T.astype(scale.dtype)))
        return y


class MatMulNBits(_BlockedProduct):
    """Weights of 2, 4 or 8 bits, as a MatMul that reads a DequantizeLinear of int4."""

    ops = ("com.microsoft::MatMulNBits",)

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        x, packed, scales = node.inputs[:3]
        zero_points, groups, bias = (optional(node.inputs, n) for n in range(3, 6))
        stored = [each for each in (packed, scales, zero_points) if each is not None]
        if (bits := node.attrs.get("bits", 4)) not in (2, 4, 8):
            raise Decline(f"it covers 2, 4 and 8 bits, not {bits}")
        if groups is not None or node.attrs.get("weight_prepacked"):
            raise Decline("it does not cover g_idx, or prepacked weights")
        if not all(isinstance(each, gs.Constant) for each in stored):
            raise Decline("its weights are not constants")
        width, rank = node.attrs["N"], graph.rank(x)
        steps, scale = unpacked(packed.values, width, bits), scales.values.reshape(width, -1)
        if short := steps.shape[1] - node.attrs["K"]:
            x = graph.op("Pad", x, [0, short], None, [rank - 1])
        zero = np.zeros(scale.shape, np.float32)
        if zero_points is not None:
            given = zero_points.values
            is_packed = given.dtype == np.uint8
            centred = unpacked(given, width, bits) if is_packed else given - 2 ** (bits - 1)
            zero += centred.reshape(width, -1)[:, : scale.shape[1]]
        y = self._product(graph, x, rank, _Blocks(steps, scale, zero, bits))
        return y if bias is None else graph.op("Add", y, bias)


class BlockedWeights(_BlockedProduct):
    """A MatMul of weights in blocks that have a zero point, no sign, or 8 bits."""

    ops = ("MatMul",)

    def claim(self, node: Node, graph: Graph) -> Sequence[Node] | None:
        swap = graph.producer(node.inputs[1], "Transpose")
        source = graph.producer((swap or node).inputs[0 if swap else 1], "DequantizeLinear")
        if not (source and _is_blocked(source, graph) and graph.tensor(source.inputs[0]).rank == 2):
            return None
        summed = int(swap is not None and swap.attrs.get("perm", [1, 0]) == [1, 0])
        if source.attrs.get("axis", 1) % 2 != summed:
            return None
        scale, zero = (graph.constant(source.input(n)) for n in (1, 2))
        assert scale is not None
        is_ready = (
            self._has_int4
            and graph.tensor(source.inputs[0]).dtype == "int4"
            and not (swap or (zero is not None and zero.astype(np.int8).any()))
            and (scale != 0 if self._takes_negative_scales else scale > 0).all()
        )
        return None if is_ready else [source, *([swap] if swap else ())]

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        source, x = graph.nodes[0], node.inputs[0]
        steps, scale, zero = (
            each if source.attrs.get("axis", 1) % 2 else each.T for each in _signed(source)
        )
        rank, length = graph.rank(x), scale.shape[1] * source.attrs["block_size"]
        if short := length - steps.shape[1]:
            x, steps = (
                graph.op("Pad", x, [0, short], None, [rank - 1]),
                np.pad(steps, [(0, 0), (0, short)]),
            )
        bits = 4 if "4" in source.inputs[0].dtype.name else 8
        return self._product(graph, x, rank, _Blocks(steps, scale, zero, bits))


class ExpandedBlocks(Converter):
    """Weights in blocks that no MatMul reads, as arithmetic on their steps."""

    ops = ("DequantizeLinear",)
    last_resort = True
    opset = 21

    def claim(self, node: Node, graph: Graph) -> Sequence[Node] | None:
        return () if _is_blocked(node, graph) else None

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        steps, scale, zero = _signed(node)
        axis = node.attrs.get("axis", 1)
        blocks = np.arange(steps.shape[axis]) // node.attrs["block_size"]
        # TensorRT lets nothing else read an int8 constant.
        real = graph.op("DequantizeLinear", steps, np.float32(1), np.int8(0))
        zeros, scales = (
            graph.op("Gather", each.astype(np.float32), blocks, axis=axis) for each in (zero, scale)
        )
        return graph.cast(graph.op("Mul", graph.op("Sub", real, zeros), scales), scale.dtype)


def _is_blocked(node: Node, graph: Graph) -> bool:
    return (
        bool(node.attrs.get("block_size"))
        and graph.tensor(node.inputs[0]).dtype in _SIGNED_BY
        and graph.tensor(node.inputs[1]).dtype == graph.tensor(node.outputs[0]).dtype
        and all(map(graph.is_constant, node.reads))
    )


def _signed(node: gs.Node) -> tuple[Array, Array, Array]:
    """A DequantizeLinear's steps as int8, its scales, and the zero points that go with those."""
    stored, scale, zero = node.inputs[0].values, node.inputs[1].values, optional(node.inputs, 2)
    middle = _SIGNED_BY[stored.dtype.name]
    given = np.zeros(scale.shape, np.int16) if zero is None else zero.values.astype(np.int16)
    return (stored.astype(np.int16) - middle).astype(np.int8), scale, given - middle


def unpacked(packed: Array, rows: int, bits: int) -> Array:
    """The values in each byte, from the lowest bits on, as int8 less the middle of their range."""
    values = np.stack([(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)], axis=-1)
    signed: Array = (values - np.uint8(2 ** (bits - 1))).view(np.int8)
    return signed.reshape(rows, -1)
