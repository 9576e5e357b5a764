"""The one measure of error. It is that of the worst row or channel, so that none hides another.

Each value's difference is taken relative to its own size, or to the typical size of its row or
channel if that is larger. A part's error is the root mean square of those. For integers and the
like, it is the share of values that differ.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from trtsub.options.precision import Precision
from trtsub.values import Array, Value

ATOL = 1e-5
# A part with fewer values has no typical size, and its error is spread over this many.
FEWEST = 8
# An output may be this much smaller or larger as a whole, if it has a value of at least that size.
_MOST_OFF_SCALE, _LEAST_WITH_A_SCALE = 0.4, 1e-3
Axes = tuple[int, ...]


def floor_for(usual_tolerance: float) -> float:
    """Rounding spreads its error over all values, so a coarser type cannot resolve small ones."""
    return min(1.0, 50 * usual_tolerance)


@dataclass(frozen=True)
class Measure:
    tolerance: float = Precision.FP32.tolerance
    atol: float = ATOL
    # No part counts as smaller than this share of its tensor's typical size.
    floor: float = floor_for(Precision.FP32.tolerance)

    def error(self, got: Array, expected: Array) -> float:
        return self.errors(got, expected)[0]

    def errors(self, got: Array, expected: Array) -> tuple[float, float]:
        """Of the worst row or channel, and of the whole. Infinite if the shape or type differs."""
        if (got.shape, got.dtype) != (expected.shape, expected.dtype):
            return math.inf, math.inf
        found, are_amounts = differences(got, expected, self.scale(expected)), is_amount(expected)
        whole = part_errors(found, tuple(range(found.ndim)), are_amounts)
        return worst_part(found, are_amounts), float(whole)

    def scale(self, expected: Array) -> Array | None:
        """What each value's difference is divided by. None for values that must be equal."""
        if not is_amount(expected):
            return None
        sizes = np.abs(expected.astype(np.float64))
        sizes = np.where(np.isfinite(sizes), sizes, np.nan)
        is_ordinary = sizes < _least_mask(sizes)
        if (count := np.count_nonzero(is_ordinary)) == 0:
            return np.asarray(np.nan_to_num(sizes) + self.atol / self.tolerance)
        ordinary = np.where(is_ordinary, sizes, 0)
        squares = ordinary**2
        overall = math.sqrt(squares.sum() / count)
        typical = np.asarray(overall)
        for axes in parts(expected.shape):
            if math.prod(expected.shape[axis] for axis in axes) >= FEWEST:
                counts = is_ordinary.sum(axes, keepdims=True)
                of_part = np.sqrt(squares.sum(axes, keepdims=True) / np.maximum(counts, 1))
                typical = np.minimum(typical, np.where(counts >= FEWEST, of_part, overall))
        least = self.floor * (overall if overall <= 1 else min(overall, _small_size(ordinary)))
        return np.asarray(np.fmax(sizes, np.maximum(typical, least)) + self.atol / self.tolerance)


def is_off_scale(got: Value, expected: Value) -> bool:
    """Whether the output as a whole is much smaller or larger than it should be, as if halved.

    The error of a row is a mean over all its values, so it shows little of that if few are large.
    """
    if not (isinstance(got, np.ndarray) and isinstance(expected, np.ndarray)):
        return False
    if got.shape != expected.shape or "float" not in expected.dtype.name:
        return False
    sizes = np.nan_to_num(np.abs(expected.astype(np.float64)), posinf=0)
    counts = (sizes > 0) & (sizes < _least_mask(sizes))
    if sizes.max(initial=0, where=counts) < _LEAST_WITH_A_SCALE:
        return False
    ours, theirs = got[counts].astype(np.float64), expected[counts].astype(np.float64)
    return bool(abs((ours * theirs).sum() / (theirs * theirs).sum() - 1) > _MOST_OFF_SCALE)


def is_amount(array: Array) -> bool:
    """Bytes are pixels or quantized values. Wider integers are indices, labels and counts."""
    return "float" in array.dtype.name or array.dtype.name in ("int8", "uint8")


def differences(got: Array, expected: Array, scale: Array | None) -> Array:
    """For each value. It is infinite where only one of the two is NaN or an infinity."""
    if scale is None:
        return np.asarray(got != expected, np.float64)
    got, expected = got.astype(np.float64), expected.astype(np.float64)
    with np.errstate(all="ignore"):
        found = np.asarray(np.abs(got - expected) / scale)
    if (is_nan := np.isnan(found)).any():
        is_same = (got == expected) | (np.isnan(got) & np.isnan(expected))
        found = np.where(is_nan, np.where(is_same, 0, math.inf), found)
    return found


def parts(shape: tuple[int, ...]) -> Iterator[Axes]:
    """For each way to part a tensor, the axes that one part spans: channels, and then rows."""
    long = tuple(axis for axis, size in enumerate(shape) if size > 1)
    yield from (tuple(each for each in long if each != axis) for axis in long)
    if len(long) != 2:
        yield long[-1:]


def part_errors(errors: Array, axes: Axes, are_amounts: bool) -> Array:
    count = max(math.prod(errors.shape[axis] for axis in axes), min(FEWEST, errors.size), 1)
    with np.errstate(over="ignore"):
        mean = (errors**2).sum(axes) / count
    return np.asarray(np.sqrt(mean) if are_amounts else mean)


def worst_part(errors: Array, are_amounts: bool) -> float:
    each_way = (part_errors(errors, axes, are_amounts) for axes in parts(errors.shape))
    return max(float(each.max(initial=0)) for each in each_way)


def _small_size(sizes: Array) -> float:
    """The typical size that the smallest tenth suggests, as for scores beside pixel positions.

    For normally distributed values, that is about their deviation. Scores reach 1.
    """
    return max(1.0, 8 * float(np.quantile(sizes[sizes > 0], 0.1)))


def _least_mask(sizes: Array) -> float:
    """Large values that lie far above all the others, as a masked logit does, start here."""
    if not (sizes >= 32).any():
        return math.inf
    least = np.frexp(np.finfo(np.float64).smallest_subnormal)[1]
    histogram = np.bincount(np.frexp(sizes[sizes > 0])[1] - least)
    exponents, counts = np.flatnonzero(histogram) + least, histogram[histogram > 0]
    if exponents[0] > 13 and (sizes == 0).any():
        # An additive mask has nothing but zeros beside its large values.
        return 2.0 ** (int(exponents[0]) - 1)
    gaps = np.diff(exponents) - 1
    # A few small values may lie far below the rest by chance, but not many.
    is_gap = (exponents[1:] > 5) & (gaps >= 3) & (gaps * np.cumsum(counts)[:-1] >= 7)
    return 2.0 ** (int(exponents[1:][is_gap][0]) - 1) if is_gap.any() else math.inf
