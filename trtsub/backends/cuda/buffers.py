"""Memory that a lane keeps from one request to the next, and the tensors that live in it."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from trtsub.backends.cuda.device import Device

# What TensorRT asks of each address that it is given.
ALIGNMENT = 256


def _with_headroom(size: int, had: int) -> int:
    """A request that grows a little each time must not allocate each time. Never 0: TensorRT
    wants an address of its own even for an empty tensor."""
    return max(1, size, had + had // 2)


class Buffer:
    """Device memory and its pinned twin. Each is made when first needed, and only grows."""

    def __init__(self, device: Device, least: int = 0) -> None:
        self._device, self._least = device, least
        # How often its device memory has been allocated.
        self.moves = 0
        self.address = self.size = 0
        self._pinned: Any = None

    def holds(self, size: int) -> bool:
        return bool(self.address) and size <= self.size

    def on_device(self, size: int) -> int:
        if size > self.size or not self.address:
            size = _with_headroom(max(size, self._least), self.size)
            self.moves += 1
            self._free_device()
            self.address, self.size = self._device.allocate(size), size
        return self.address

    def pinned(self, size: int) -> Any:
        had = 0 if self._pinned is None else self._pinned.size
        if size > had or not had:
            self._free_pinned()
            self._pinned = self._device.allocate_pinned(_with_headroom(size, had))
        return self._pinned[:size]

    def close(self) -> None:
        self._free_device()
        self._free_pinned()

    def _free_device(self) -> None:
        address, self.address, self.size = self.address, 0, 0
        if address:
            self._device.free(address)

    def _free_pinned(self) -> None:
        pinned, self._pinned = self._pinned, None
        if pinned is not None:
            self._device.free_pinned(pinned)


@dataclass(slots=True, eq=False)
class DeviceTensor:
    """A result that may still be on its way. `address` is 0 if TensorRT writes it to the host."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    address: int
    buffer: Buffer
    # The dtype that the model gives it, and whether the caller will keep it.
    wanted: np.dtype[Any]
    kept: bool
    # The lane's count of waits when the copy to the host was started.
    fetched_at: int | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize
