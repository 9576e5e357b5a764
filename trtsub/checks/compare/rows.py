"""Matches the rows of an output that TopK, NMS or a threshold has ordered and picked.

Rows whose scores are nearly equal may swap places, and one at the edge may come or go. The
variants show where: they are the original's answers with its scores nudged.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trtsub.output_error import Measure, differences
from trtsub.values import Array


@dataclass(frozen=True)
class _Rows:
    values: Array
    scale: Array | None

    def errors(self, rows: Array, at: slice = slice(None)) -> Array:
        """The error of each of these rows, against one other row or against as many."""
        scale = None if self.scale is None else self.scale[at]
        with np.errstate(over="ignore"):
            mean = (differences(rows, self.values[at], scale) ** 2).mean(axis=1)
        return np.asarray(mean if scale is None else np.sqrt(mean))

    def nearest(self, row: Array) -> float:
        return float(self.errors(row[None]).min(initial=math.inf))

    def in_place(self, other: "_Rows", count: int) -> Array:
        """For each of the first `count` positions. It is infinite where one has no row."""
        shared = slice(min(len(self.values), len(other.values)))
        found = self.errors(other.values[shared], shared)
        return np.concatenate([found, np.full(max(0, count - len(found)), math.inf)])


def error_of_matched_rows(
    got: Array, wanted: Array, variants: Sequence[Array], measure: Measure
) -> float:
    """Along the axis that matches best. The axes before it are a batch, whose rows stay apart."""
    best = math.inf
    for axis in range(wanted.ndim):

        def others(array: Array, axis: int = axis) -> tuple[int, ...]:
            return array.shape[:axis] + array.shape[axis + 1 :]

        if others(got) != others(wanted) or not all(others(wanted)) or best <= measure.tolerance:
            continue
        arrays = got, wanted, *(e for e in variants if others(e) == others(wanted))
        each_batch = zip(*(_rows(each, axis, measure) for each in arrays), strict=True)
        worst = 0.0
        for ours, theirs, *nudged in each_batch:
            worst = max(worst, _error(ours, theirs, nudged, measure.tolerance))
            if worst > measure.tolerance:
                break
        best = min(best, worst)
    return best


def _rows(array: Array, axis: int, measure: Measure) -> list[_Rows]:
    shape = math.prod(array.shape[:axis]), array.shape[axis], math.prod(array.shape[axis + 1 :])
    scale = measure.scale(array)
    scales = [None] * shape[0] if scale is None else scale.reshape(shape)
    return list(map(_Rows, array.reshape(shape), scales))


def _error(got: _Rows, wanted: _Rows, variants: Sequence[_Rows], tolerance: float) -> float:
    count = max(len(got.values), len(wanted.values))
    errors = wanted.in_place(got, count)
    if (errors <= tolerance).all():
        return float(errors.max(initial=0))
    is_unsteady = np.zeros(count, bool)
    for each in variants:
        # Past the end of both, they agree.
        longer = min(count, max(len(each.values), len(wanted.values)))
        is_unsteady[:longer] |= wanted.in_place(each, count)[:longer] > tolerance
    for position in np.flatnonzero(errors > tolerance):
        if not is_unsteady[position]:
            return float(errors[position])
        found = 0.0
        if position < len(got.values):
            # The row that stands here must be one that the original can give.
            found = wanted.nearest(row := got.values[position])
            if found > tolerance:
                found = min(each.nearest(row) for each in variants)
        if (
            position < len(wanted.values)
            and got.nearest(row := wanted.values[position]) > tolerance
        ):
            # The row that stood here is lost, which the original must be able to do too.
            is_at_the_edge = any(each.nearest(row) > tolerance for each in variants)
            found = found if is_at_the_edge else math.inf
        if found > tolerance:
            return found
        errors[position] = found
    return float(errors.max())
