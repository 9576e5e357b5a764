"""Observers that may clip outliers, from a histogram of every magnitude seen."""

from abc import abstractmethod

import numpy as np

from trtsub.options.readers import positive_number
from trtsub.precision.quantization.observers import Observer
from trtsub.values import Array

_BUCKETS = 4096
_CANDIDATES = 128


class _Histogram(Observer):
    def __init__(self, bit_length: int = 8) -> None:
        super().__init__(bit_length)
        self._counts = np.zeros(_BUCKETS)
        self._span = self._largest = 0.0

    def _update(self, magnitudes: Array) -> None:
        self._largest = max(self._largest, float(magnitudes.max()))
        self._span = self._span or self._largest
        while self._span < self._largest:
            self._span *= 2
            self._counts = np.pad(self._counts.reshape(-1, 2).sum(axis=1), (0, _BUCKETS // 2))
        if not self._span:
            self.threshold = 0.0
            return
        # A zero is exact on every grid, so it has no say.
        buckets = (magnitudes[magnitudes > 0] / np.float32(self._span) * _BUCKETS).astype(np.intp)
        self._counts += np.bincount(buckets.clip(max=_BUCKETS - 1), minlength=_BUCKETS)
        edges = np.arange(1, _BUCKETS + 1) * (self._span / _BUCKETS)
        self.threshold = min(self._largest, self._choose(edges))

    @abstractmethod
    def _choose(self, edges: Array) -> float:
        """`edges` holds the upper edge of each bucket."""


class Percentile(_Histogram):
    """The magnitude that this share of the nonzero ones stay under."""

    def __init__(self, bit_length: int = 8, percentile: float = 99.999) -> None:
        super().__init__(bit_length)
        self.percentile = positive_number("percentile", percentile, most=100)

    def _choose(self, edges: Array) -> float:
        below = self._counts.cumsum()
        return float(edges[np.searchsorted(below, below[-1] * (self.percentile / 100))])


class LeastSquaredError(_Histogram):
    """The threshold at which rounding and clipping, together, cost the least squared error."""

    def _choose(self, edges: Array) -> float:
        used = self._counts > 0
        centres = (edges - edges[0] / 2)[used]
        thresholds = np.linspace(0, self._largest, _CANDIDATES + 1)[1:, None]
        steps = thresholds / self.bins
        errors = centres - np.minimum(np.round(centres / steps), self.bins) * steps
        return float(thresholds[np.argmin(errors**2 @ self._counts[used]), 0])
