"""Takes in a caller's device tensors, and hands out results on the device."""

import contextlib
import os
from collections import defaultdict
from functools import partial
from typing import Any

import numpy as np

from trtsub.backends.cuda.buffers import Buffer, DeviceTensor
from trtsub.backends.cuda.device import Device
from trtsub.backends.cuda.device_arrays import DeviceArray, ForeignTensor
from trtsub.backends.cuda.dlpack import View
from trtsub.backends.cuda.stream import Stream, stage
from trtsub.errors import EngineError, RequestError


class Exchange:
    def __init__(self, stream: Stream) -> None:
        self._stream, self._device = stream, stream.device
        self._buffers: dict[tuple[str, bool], Buffer] = defaultdict(lambda: Buffer(stream.device))

    def take(self, name: str, foreign: ForeignTensor) -> DeviceTensor:
        """A copy on the device: its address is aligned, and stays the same for a CUDA graph."""
        stream, buffer = self._stream, self._buffers[name, True]
        if foreign.ordinal not in (None, self._device.ordinal):
            raise RequestError(
                f"Input '{name}' is on GPU {foreign.ordinal}, and the session is not."
            )
        stream.open()
        view, producer = foreign.on_stream(stream.handle)
        if producer is not None:
            self._device.synchronize_foreign(producer)
        tensor = DeviceTensor(view.shape, view.dtype, 0, buffer, view.dtype, kept=True)
        tensor.address = buffer.on_device(tensor.nbytes)
        if tensor.nbytes:
            stream.busy = True
            self._device.copy(tensor.address, view.address, tensor.nbytes, stream.handle)
        return tensor

    def give(self, name: str, value: Any) -> Any:
        stream, device = self._stream, self._device
        if type(value) is DeviceTensor and (not value.address or value.dtype != value.wanted):
            value = stream.read(value)
        if not hasattr(value, "dtype") or value.dtype.kind not in "biuf":
            return value
        stream.open()
        address = device.allocate(max(1, value.nbytes))
        view = View(address, value.shape, value.dtype, None)
        array = DeviceArray(view, device.ordinal, partial(_free, device, address, os.getpid()))
        stream.busy = True
        if value.nbytes and isinstance(value, np.ndarray):
            device.upload(
                address, stage(value, value.dtype, self._buffers[name, False]), stream.handle
            )
        elif value.nbytes:
            device.copy(address, value.address, value.nbytes, stream.handle)
        return array

    def close(self) -> None:
        for buffer in self._buffers.values():
            buffer.close()


def _free(device: Device, address: int, pid: int) -> None:
    """CUDA's free waits for the device, so work that the caller has queued on it is safe."""
    if os.getpid() == pid:
        with contextlib.suppress(EngineError), device:
            device.free(address)
