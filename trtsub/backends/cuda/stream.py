"""A CUDA stream that synchronizes only when the host needs what is still on its way."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from trtsub.backends.cuda.buffers import Buffer, DeviceTensor
from trtsub.backends.cuda.device import Device
from trtsub.backends.runtime_protocol import DeviceFault
from trtsub.errors import EngineError


class Stream:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.handle = 0
        # How often it has waited, and the number of the latest wait that failed.
        self.waits = self._failed_wait = 0
        self.busy = False
        # For the request in flight: the outputs that it wants on the host, or in a buffer.
        self.for_host: Collection[str] = ()
        self.output_buffers: Mapping[str, Any] = {}

    def open(self) -> None:
        self.handle = self.handle or self.device.create_stream()

    def wait(self) -> None:
        if self.busy:
            self.busy = False
            self.waits += 1
            try:
                self.device.synchronize(self.handle)
            except EngineError as error:
                self._failed_wait = self.waits
                raise DeviceFault(str(error)) from error

    def has_finished(self, started_at: int) -> bool:
        """Whether work that was started at that count of waits is known to have run."""
        return self._failed_wait <= started_at < self.waits

    def upload(self, array: Any, dtype: np.dtype[Any], buffer: Buffer) -> int:
        size = array.size * dtype.itemsize
        address = buffer.on_device(size)
        if size:
            self.busy = True
            self.device.upload(address, stage(array, dtype, buffer), self.handle)
        return address

    def fetch(self, tensor: DeviceTensor) -> None:
        """Starts the copy to the host."""
        size = tensor.nbytes
        if size and tensor.address:
            self.busy = True
            self.device.download(tensor.buffer.pinned(size), tensor.address, self.handle)
        tensor.fetched_at = self.waits

    def read(self, tensor: DeviceTensor) -> Any:
        if tensor.fetched_at is None:
            self.fetch(tensor)
        if tensor.fetched_at == self.waits:
            # A sequence's state outlives a failed wait, and its copy may never have arrived.
            fetched_at, tensor.fetched_at = tensor.fetched_at, None
            self.wait()
            tensor.fetched_at = fetched_at
        staged = tensor.buffer.pinned(tensor.nbytes).view(tensor.dtype).reshape(tensor.shape)
        return staged.astype(tensor.wanted, copy=tensor.kept)

    def close(self) -> None:
        handle, self.handle = self.handle, 0
        if handle:
            self.device.destroy_stream(handle)


def stage(array: Any, dtype: np.dtype[Any], buffer: Buffer) -> Any:
    """Copies an array, whatever its strides, into pinned memory. Returns those bytes."""
    pinned = buffer.pinned(array.size * dtype.itemsize)
    pinned.view(dtype).reshape(array.shape)[...] = array
    return pinned
