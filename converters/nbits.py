from typing import Any

import ml_dtypes
import numpy as np
import onnx_graphsurgeon as gs

from trtsub.converters.base import Converter
from trtsub.converters.surgery import Decline, Rewrite, optional
from trtsub.graph.tensors import Array

_CENTRE = 8


class MatMulNBits(Converter):
    """4-bit weights, as a MatMul that reads a blocked DequantizeLinear of int4."""

    ops = ("com.microsoft::MatMulNBits",)
    opset = 21

    def convert(self, node: Any, graph: Rewrite) -> Any:
        x, packed, scales, zero_points, groups, bias = (optional(node.inputs, n) for n in range(6))
        stored = [each for each in (packed, scales, zero_points) if each is not None]
        if node.attrs.get("bits", 4) != 4:
            raise Decline(f"it covers 4 bits, not {node.attrs['bits']}")
        if groups is not None or node.attrs.get("weight_prepacked"):
            raise Decline("it does not cover g_idx, or prepacked weights")
        if not all(isinstance(each, gs.Constant) for each in stored):
            raise Decline("its weights are not constants")
        width, block = node.attrs["N"], node.attrs["block_size"]
        weights, scale = _nibbles(packed.values, width) - _CENTRE, scales.values.reshape(width, -1)
        rank = graph.rank(x)
        if short := weights.shape[1] - node.attrs["K"]:
            x = graph.op("Pad", x, [0, short], None, [rank - 1])
        # TensorRT wants positive scales. A negative one moves its sign into the weights, and
        # the one weight that int4 then lacks, +8, comes back through the zero point.
        flipped = scale < 0
        weights = np.where(flipped.repeat(block, axis=1), -1 - weights, weights)
        zero = np.zeros(scale.shape, np.float32)
        if zero_points is not None:
            given = zero_points.values
            unpacked = (
                _nibbles(given, width) if given.dtype == np.uint8 else given.reshape(width, -1)
            )
            zero += unpacked[:, : scale.shape[1]] - _CENTRE
        offsets = (flipped * -1.0 - zero) * scale
        weights = np.where((scale == 0).repeat(block, axis=1), 0, weights)
        magnitudes = np.where(scale == 0, 1, np.abs(scale)).astype(scale.dtype)
        real = graph.op(
            "DequantizeLinear",
            weights.T.astype(ml_dtypes.int4),
            magnitudes.T,
            axis=0,
            block_size=block,
        )
        y = graph.op("MatMul", x, real)
        if offsets.any():
            # Each block's offset multiplies the sum of that block's inputs.
            blocks = graph.op("Reshape", x, [*[0] * (rank - 1), -1, block])
            sums = graph.op("ReduceSum", blocks, [-1], keepdims=0)
            y = graph.op("Add", y, graph.op("MatMul", sums, offsets.T.astype(scale.dtype)))
        return y if bias is None else graph.op("Add", y, bias)


def _nibbles(packed: Array, rows: int) -> Array:
    """Two values a byte, the low one first."""
    return np.stack([packed & 0x0F, packed >> 4], axis=-1).reshape(rows, -1).astype(np.int8)
