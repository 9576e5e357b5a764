"""Rounds a matrix to int4, with a scale for each block of a column.

Each block's scale is the one with the least squared error, among a few clipping ranges. It needs no
samples. llama.cpp's quantizers search for their scales in this way too.
"""

import ml_dtypes
import numpy as np

from trtsub.values import Array

# The sizes that TensorRT fuses into a product, the best first.
_BLOCKS = 32, 16
# Which step a block's largest weight is put at, before it is clipped to the range -8 to 7.
_ENDS = 7.0, 7.5, 8.0, 8.5, 9.0
_COLUMNS_AT_ONCE = 256


def block_for(rows: int) -> int | None:
    return next((block for block in _BLOCKS if not rows % block), None)


def in_int4(matrix: Array, block: int, may_be_negative: bool) -> tuple[Array, Array]:
    """The steps and the scales. A negative scale lets a positive weight take the step -8."""
    starts = range(0, matrix.shape[1], _COLUMNS_AT_ONCE)
    parts = (matrix[:, n : n + _COLUMNS_AT_ONCE] for n in starts)
    found = [_rounded(each.reshape(-1, block, each.shape[1]), may_be_negative) for each in parts]
    steps, scales = (np.concatenate(each, -1) for each in zip(*found, strict=True))
    return steps.reshape(matrix.shape).astype(ml_dtypes.int4), scales[:, 0]


def _rounded(blocks: Array, may_be_negative: bool) -> tuple[Array, Array]:
    top, bottom = blocks.max(1, keepdims=True), blocks.min(1, keepdims=True)
    largest = np.maximum(top, -bottom)
    largest = np.where(top > -bottom, -largest, largest) if may_be_negative else largest
    # Scales are stored in fp16, and none may be zero.
    least = np.finfo(np.float16).smallest_subnormal
    largest = np.where(np.abs(largest) > least, largest, np.float32(1))
    best, best_gain = largest / 8, np.zeros_like(largest)
    for end in _ENDS:
        steps = np.rint(blocks * (end / largest)).clip(-8, 7)
        # For these steps, least squares gives the scale, and how much of the error it removes.
        products = np.einsum("bkn,bkn->bn", steps, blocks)[:, None]
        scale = products / np.einsum("bkn,bkn->bn", steps, steps)[:, None].clip(1)
        is_better = (gain := products * scale) > best_gain
        best, best_gain = np.where(is_better, scale, best), np.maximum(gain, best_gain)
    scale = np.copysign(np.abs(best).clip(least, 6e4), best).astype(np.float16).astype(np.float32)
    return np.rint(blocks / scale).clip(-8, 7).astype(np.int8), scale
