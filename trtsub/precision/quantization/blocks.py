"""Rounds a matrix to int4, with a scale for each block of a column.

Each block's scale is the one with the least squared error, among a few clipping ranges. Where the
energy of each input channel is known, it weighs that channel's error, and the channels with the
most are first scaled up, as in AWQ.
"""

import ml_dtypes
import numpy as np

from trtsub.values import Array

# The sizes that TensorRT fuses into a product, the best first.
_BLOCKS = 32, 16
# Which step a block's largest weight is put at, before it is clipped to the range -8 to 7.
_ENDS = 7.0, 7.5, 8.0, 8.5, 9.0
_COLUMNS_AT_ONCE = 256
# The power of the energies that a channel is scaled by. With more, the others lose too much.
_STRENGTH = 0.2


def block_for(rows: int) -> int | None:
    return next((block for block in _BLOCKS if not rows % block), None)


def channel_factors(energy: Array, weight_energy: Array) -> Array:
    """What to multiply each row of a weight by, and to divide the product's input by.

    Both arguments are mean squares, for each input channel.
    """
    inputs, weights = (np.clip(e / (np.median(e) or 1), 1e-2, 1e6) for e in (energy, weight_energy))
    factors = (inputs / weights) ** _STRENGTH
    # Their reciprocals are stored in fp16.
    return np.asarray(1 / (1 / factors.clip(0.25, 16)).astype(np.float16).astype(np.float32))


def in_int4(
    matrix: Array, block: int, may_be_negative: bool, energy: Array | None = None
) -> tuple[Array, Array]:
    """The steps and the scales. A negative scale lets a positive weight take the step -8."""
    starts = range(0, matrix.shape[1], _COLUMNS_AT_ONCE)
    parts = (matrix[:, n : n + _COLUMNS_AT_ONCE] for n in starts)
    counts = np.ones(len(matrix)) if energy is None else energy / (energy.mean() or 1) + 1e-6
    counts = counts.astype(np.float32).reshape(-1, block, 1)
    found = [_rounded(e.reshape(-1, block, e.shape[1]), counts, may_be_negative) for e in parts]
    steps, scales = (np.concatenate(each, -1) for each in zip(*found, strict=True))
    return steps.reshape(matrix.shape).astype(ml_dtypes.int4), scales[:, 0]


def _rounded(blocks: Array, counts: Array, may_be_negative: bool) -> tuple[Array, Array]:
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
        counted = steps * counts
        products = np.einsum("bkn,bkn->bn", counted, blocks)[:, None]
        scale = products / np.einsum("bkn,bkn->bn", counted, steps)[:, None].clip(1e-12)
        is_better = (gain := products * scale) > best_gain
        best, best_gain = np.where(is_better, scale, best), np.maximum(gain, best_gain)
    scale = np.copysign(np.abs(best).clip(least, 6e4), best).astype(np.float16).astype(np.float32)
    return np.rint(blocks / scale).clip(-8, 7).astype(np.int8), scale
