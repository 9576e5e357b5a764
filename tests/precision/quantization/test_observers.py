"""The expected values are worked out from the formulas, in the comments."""

import numpy as np
import pytest

import trtsub
from tests.support import normal
from trtsub.precision import (
    AbsMax,
    ChannelWiseAbsMax,
    LeastSquaredError,
    MovingAverageAbsMax,
    OutputScale,
    Percentile,
    RangeAbsMax,
)


def thresholds(observer, maxima):
    found = []
    for largest in maxima:
        observer.observe([largest / 2, -largest])
        found.append(observer.threshold)
    return found


def test_abs_max():
    observer = AbsMax(bit_length=3)
    # bins = 3 and s = 6, so q = round(x / 2).
    np.testing.assert_allclose(observer([-6, -2.9, 0.9, 5.1]), [-6, -2, 0, 6])
    assert (observer.quantize([-6, -2.9, 0.9, 50]).tolist(), observer.scale) == ([-3, -1, 0, 3], 2)
    assert thresholds(observer, [4, 1]) == [4, 1]


def test_channel_wise_abs_max_and_an_all_zero_channel():
    weights = np.float32([[1, -3, 0], [-0.4, 1.4, 0]])
    observer = ChannelWiseAbsMax(bit_length=3, axis=1)
    # s = 1, 3 and 0, so the steps are 1/3 and 1, and anything.
    np.testing.assert_allclose(observer(weights), [[1, -3, 0], [-1 / 3, 1, 0]], 1e-6)
    assert observer.threshold.tolist() == [1, 3, 0]
    assert (observer.scale > 0).all()


def test_range_abs_max():
    assert thresholds(RangeAbsMax(window_size=2), [5, 1, 2, 1, 1]) == [5, 5, 2, 2, 1]


@pytest.mark.parametrize("kind", [MovingAverageAbsMax, OutputScale])
def test_moving_average(kind):
    # state = 1, 1.5, 1.75 and accum = 2, 5, 3.5.
    assert thresholds(kind(moving_rate=0.5), [2, 4, 1]) == pytest.approx([2, 5 / 1.5, 2])


def test_the_output_scale_passes_the_tensor_unchanged():
    assert OutputScale(bit_length=2)(normal(9)).tolist() == normal(9).tolist()


@pytest.mark.parametrize(
    "kind", [AbsMax, RangeAbsMax, MovingAverageAbsMax, Percentile, LeastSquaredError]
)
def test_a_frozen_observer_applies_its_scale(kind):
    observer = kind()
    observer.observe([127.0])
    np.testing.assert_allclose(observer.freeze()([1000, 3.4]), [127, 3], 1e-6)
    assert observer.threshold == 127


def test_percentile_across_batches_that_grow():
    observer = Percentile(percentile=90)
    for start in 0, 100, 200, 300:
        observer.observe(np.arange(start, start + 100) + 1)
    assert observer.threshold == pytest.approx(360, abs=0.2)


def test_least_squared_error_beats_the_maximum():
    values = np.random.default_rng(0).laplace(size=100_000)
    errors = [
        np.square(kind(bit_length=4)(values) - values).mean()
        for kind in (LeastSquaredError, AbsMax)
    ]
    assert errors[0] < errors[1] / 2


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: AbsMax(1),
        lambda: RangeAbsMax(window_size=0),
        lambda: MovingAverageAbsMax(moving_rate=2),
        lambda: AbsMax().scale,
        lambda: AbsMax()([np.nan]),
    ],
)
def test_misuse(misuse):
    with pytest.raises(trtsub.OptionError):
        misuse()
