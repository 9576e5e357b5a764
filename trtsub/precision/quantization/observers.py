"""Fake quantization: observers that find a tensor's threshold, and round it to that grid."""

from abc import ABC, abstractmethod
from collections import deque
from typing import Any, Self

import numpy as np

from trtsub.errors import OptionError
from trtsub.options.readers import positive_number, whole_number
from trtsub.values import Array

# A scale below this is no longer a normal float32, and TensorRT refuses it.
_SMALLEST_SCALE = float(np.finfo(np.float32).tiny)


def scale_for(threshold: Any, bins: float) -> Array:
    """An all-zero tensor or channel is exact at any scale, so it gets that of a threshold of 1."""
    scale = np.asarray(threshold, np.float64) / bins
    return np.where(scale < _SMALLEST_SCALE, 1 / bins, scale).astype(np.float32)


class Observer(ABC):
    """Call it on a batch to observe it, and to get it back as quantization would leave it."""

    def __init__(self, bit_length: int = 8) -> None:
        self.bit_length = whole_number("bit_length", bit_length, least=2, most=16)
        # The largest magnitude that the grid holds. None before the first batch.
        self.threshold: Any = None
        self.frozen = False

    @property
    def bins(self) -> int:
        return int(2 ** (self.bit_length - 1) - 1)

    @property
    def scale(self) -> Array:
        """The scale of an ONNX QuantizeLinear."""
        return scale_for(self._observed(), self.bins)

    def observe(self, batch: Any) -> None:
        magnitudes = np.abs(np.asarray(batch, np.float32))
        if self.frozen or not magnitudes.size:
            return
        if not np.isfinite(magnitudes.max()):
            raise OptionError("The batch holds NaN or infinity, for which there is no scale.")
        self._update(magnitudes)

    def freeze(self) -> Self:
        """From now on it applies its scale, and no longer updates it."""
        self.frozen = True
        return self

    def quantize(self, batch: Any) -> Array:
        """The whole numbers, from -bins to bins. It does not observe the batch."""
        values = np.asarray(batch, np.float64)
        limit = self._along(self._observed(), values)
        return np.round(values.clip(-limit, limit) * self.bins / np.where(limit > 0, limit, 1))  # type: ignore[no-any-return]

    def __call__(self, batch: Any) -> Array:
        self.observe(batch)
        steps = self.quantize(batch)
        return np.asarray(steps * self._along(self.scale, steps), np.float32)

    @abstractmethod
    def _update(self, magnitudes: Array) -> None:
        """Sets `threshold`."""

    def _observed(self) -> Array:
        if self.threshold is None:
            raise OptionError(f"{type(self).__name__} has observed nothing yet.")
        return np.asarray(self.threshold, np.float64)

    def _along(self, parameter: Array, values: Array) -> Array:
        return parameter


class AbsMax(Observer):
    """The largest magnitude of the latest batch."""

    def _update(self, magnitudes: Array) -> None:
        self.threshold = float(magnitudes.max())


class ChannelWiseAbsMax(Observer):
    """The largest magnitude of each channel along `axis`, in the latest batch."""

    def __init__(self, bit_length: int = 8, axis: int = 0) -> None:
        super().__init__(bit_length)
        self.axis = axis

    def _update(self, magnitudes: Array) -> None:
        channels = np.moveaxis(magnitudes, self.axis, 0)
        self.threshold = channels.reshape(len(channels), -1).max(axis=1)

    def _along(self, parameter: Array, values: Array) -> Array:
        return parameter.reshape(-1, *[1] * (values.ndim - 1 - self.axis % values.ndim))


class RangeAbsMax(Observer):
    """The largest magnitude of the last `window_size` batches."""

    def __init__(self, bit_length: int = 8, window_size: int = 10_000) -> None:
        super().__init__(bit_length)
        self._window: deque[float] = deque(maxlen=whole_number("window_size", window_size, least=1))

    def _update(self, magnitudes: Array) -> None:
        self._window.append(float(magnitudes.max()))
        self.threshold = max(self._window)


class MovingAverageAbsMax(Observer):
    """A mean of the batches' largest magnitudes, in which each older one counts for less."""

    def __init__(self, bit_length: int = 8, moving_rate: float = 0.9) -> None:
        super().__init__(bit_length)
        self.moving_rate = (
            0 if moving_rate == 0 else positive_number("moving_rate", moving_rate, most=1)
        )
        self._state = self._accum = 0.0

    def _update(self, magnitudes: Array) -> None:
        self._state = self.moving_rate * self._state + 1
        self._accum = self.moving_rate * self._accum + float(magnitudes.max())
        self.threshold = self._accum / self._state


class OutputScale(MovingAverageAbsMax):
    """Records the moving average, while the tensor passes unchanged."""

    def __call__(self, batch: Any) -> Array:
        self.observe(batch)
        return np.asarray(batch)
