from string import ascii_lowercase

import numpy as np
import onnx_graphsurgeon as gs

from trtsub.converters.base import Converter
from trtsub.converters.surgery import Decline, Results, Rewrite, optional
from trtsub.values import Array

# Its complex matrix takes 64 MB.
_LONGEST = 2048


class MatrixDft(Converter):
    """A product with the transform's matrix. As an Einsum, it is no layer to be quantized."""

    ops = ("DFT",)
    opset = 18
    last_resort = True

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        x, rank = node.inputs[0], graph.rank(node.inputs[0])
        usual_axis = node.attrs.get("axis", 1 if graph.source_opset < 20 else -2)
        axis, length = _constant(node, 2, usual_axis) % rank, _constant(node, 1, 0)
        is_inverse, is_half = (bool(node.attrs.get(key)) for key in ("inverse", "onesided"))
        from_half = is_inverse and is_half
        length = length or (2 * graph.fixed(x, axis) - 2 if from_half else graph.fixed(x, axis))
        if length > _LONGEST:
            raise Decline(f"a length of {length:,} needs too large a matrix; {_LONGEST:,} passes")
        used, size = length // 2 + 1 if from_half else length, graph.shape(x)[axis]
        if from_half and size != used:
            raise Decline("ONNX and ONNX Runtime disagree on a half spectrum of another length")
        if size is None:
            x = graph.op("Pad", x, [0, used], None, [axis])
        if size is None or size > used:
            x, size = graph.op("Slice", x, [0], [used], [axis]), used
        matrix = _matrix(length, is_inverse, is_half)[:size, : graph.fixed(node.inputs[0], -1)]
        before, after = ascii_lowercase[:axis], ascii_lowercase[axis : rank - 2]
        equation = f"{before}w{after}x,wxyz->{before}y{after}z"
        with graph.in_fp32():
            x = graph.cast(x, np.float32)
            y = graph.op("Einsum", x, matrix.astype(np.float32), equation=equation)
        return graph.cast(y, node.inputs[0].dtype)


def _constant(node: gs.Node, position: int, default: int) -> int:
    if (tensor := optional(node.inputs, position)) is None:
        return default
    if not hasattr(tensor, "values"):
        raise Decline(f"'{tensor.name}' is not a constant")
    return int(tensor.values.item())


def _matrix(length: int, is_inverse: bool, is_half: bool) -> Array:
    """The DFT as a matrix, with the axes: input, its real or imaginary part, output,
    and its part.
    """
    whole, half = np.arange(length), np.arange(length // 2 + 1)
    inputs = half if is_half and is_inverse else whole
    outputs = half if is_half and not is_inverse else whole
    roots = np.exp((2j if is_inverse else -2j) * np.pi * whole / length).astype(np.complex64)
    twiddles = (roots / length if is_inverse else roots)[np.outer(inputs, outputs) % length]
    if is_half and is_inverse:
        # Each frequency but the first and the middle one stands for its mirror image too.
        twiddles[2 * inputs % length > 0] *= 2
    parts = np.stack([twiddles, twiddles * 1j], axis=1)
    return np.stack([parts.real] if is_half and is_inverse else [parts.real, parts.imag], axis=-1)
