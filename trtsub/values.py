"""The types of the values that go into a model, pass between its segments, and come out of it."""

import math
from collections.abc import Callable
from enum import IntFlag
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
# One input or output: an array, a list or a map of those, or a tensor on the GPU. Any library's
# tensor may be one, so no narrower type fits.
Value = Any
# A request, or its answer, by the names of the tensors.
Feed = dict[str, Value]


def is_finite(value: Value) -> bool:
    """False only for an array of real numbers that holds NaN or an infinity."""
    is_real = isinstance(value, np.ndarray) and value.dtype.kind == "f"
    return not is_real or bool(np.isfinite(value).all())


# A product of two numbers below this fits float32, with a factor of 2^28 to spare for the weights.
HUGE = 2.0**50
_SMALL = 10_000


class NonFinite(IntFlag):
    NAN = 1
    INFINITY = 2
    # A number beyond HUGE, of which a layer or two may make an infinity.
    HUGE = 4
    # For a mask, in which -inf is harmless.
    PLUS_INFINITY = 8

    def test(self) -> Callable[[Array], bool]:
        """Tells whether an array holds such a value."""
        limit = HUGE if self & NonFinite.HUGE else math.inf
        if self == NonFinite.NAN:
            return _has_a_nan
        if not self & (NonFinite.INFINITY | NonFinite.HUGE):
            return lambda array: array.size > 0 and not array.item(array.argmax()) < math.inf
        if not self & NonFinite.NAN:
            return lambda array: bool((np.abs(array) >= np.float32(limit)).any())

        def has_one(array: Array) -> bool:
            # One call clears a small array. For a large one, BLAS may start threads.
            if array.size < _SMALL and float(np.vdot(array, array)) < HUGE:
                return False
            return not (array.item(array.argmax()) < limit and array.item(array.argmin()) > -limit)

        return has_one


# This runs on each request. On a small array, argmax is several times as quick as max or isnan,
# and it takes a NaN for the largest value.
def _has_a_nan(array: Array) -> bool:
    return array.size > 0 and math.isnan(array.item(array.argmax()))


def has_nan(feed: Feed) -> bool:
    reals = (e for e in feed.values() if isinstance(e, np.ndarray) and e.dtype.kind == "f")
    return any(map(_has_a_nan, reals))
