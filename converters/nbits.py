import ml_dtypes
import numpy as np
import onnx_graphsurgeon as gs

from trtsub.converters.base import Converter
from trtsub.converters.surgery import Decline, Results, Rewrite, optional
from trtsub.values import Array


class MatMulNBits(Converter):
    """Weights of 2, 4 or 8 bits, as a MatMul that reads a DequantizeLinear of int4 or int8."""

    ops = ("com.microsoft::MatMulNBits",)
    opset = 21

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
        width, block = node.attrs["N"], node.attrs["block_size"]
        weights, scale = unpacked(packed.values, width, bits), scales.values.reshape(width, -1)
        rank = graph.rank(x)
        if short := weights.shape[1] - node.attrs["K"]:
            x = graph.op("Pad", x, [0, short], None, [rank - 1])
        # TensorRT wants positive scales. A negative one moves its sign into the weights, and
        # the one weight that is then out of range comes back through the zero point.
        flipped = scale < 0
        weights = np.where(flipped.repeat(block, axis=1), -1 - weights, weights)
        zero = np.zeros(scale.shape, np.float32)
        if zero_points is not None:
            given = zero_points.values
            is_packed = given.dtype == np.uint8
            centred = unpacked(given, width, bits) if is_packed else given - 2 ** (bits - 1)
            zero += centred.reshape(width, -1)[:, : scale.shape[1]]
        offsets = (flipped * -1.0 - zero) * scale
        weights = np.where((scale == 0).repeat(block, axis=1), 0, weights)
        magnitudes = np.where(scale == 0, 1, np.abs(scale)).astype(scale.dtype)
        y = graph.op("MatMul", x, _dequantized(graph, weights, magnitudes, bits))
        if offsets.any():
            # Each block's offset multiplies the sum of that block's inputs.
            blocks = graph.op("Reshape", x, [*[0] * (rank - 1), -1, block])
            sums = graph.op("ReduceSum", blocks, [-1], keepdims=0)
            y = graph.op("Add", y, graph.op("MatMul", sums, offsets.T.astype(scale.dtype)))
        return y if bias is None else graph.op("Add", y, bias)


def _dequantized(graph: Rewrite, weights: Array, scales: Array, bits: int) -> gs.Tensor:
    """The real weights, with a column for each output. The arguments have a row for each."""
    block = weights.shape[1] // scales.shape[1]
    if bits <= 4:
        narrow = weights.T.astype(ml_dtypes.int4)
        return graph.op("DequantizeLinear", narrow, scales.T, axis=0, block_size=block)
    # TensorRT has no blocks of int8, so each block becomes a row with a scale of its own.
    rows = graph.op("DequantizeLinear", weights.reshape(-1, block), scales.ravel(), axis=0)
    return graph.op("Transpose", graph.op("Reshape", rows, list(weights.shape)), perm=[1, 0])


def unpacked(packed: Array, rows: int, bits: int) -> Array:
    """The values in each byte, from the lowest bits on, as int8 less the middle of their range."""
    values = np.stack([(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)], axis=-1)
    signed: Array = (values - np.uint8(2 ** (bits - 1))).view(np.int8)
    return signed.reshape(rows, -1)
