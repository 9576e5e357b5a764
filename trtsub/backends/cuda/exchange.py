"""Takes in a caller's device tensors, and puts results where they are wanted on the device."""

import contextlib
import os
import weakref
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from trtsub.backends.cuda.buffers import ALIGNMENT, Buffer, DeviceTensor
from trtsub.backends.cuda.device import Device
from trtsub.backends.cuda.device_arrays import DeviceArray, ForeignTensor, check_fit
from trtsub.backends.cuda.dlpack import View
from trtsub.backends.cuda.stream import Stream, stage
from trtsub.errors import EngineError, RequestError
from trtsub.values import Value

OutputBuffer = ForeignTensor | Buffer


class Exchange:
    def __init__(self, stream: Stream) -> None:
        self._stream, self._device = stream, stream.device
        self._buffers: dict[tuple[str, bool], Buffer] = defaultdict(lambda: Buffer(stream.device))
        self._bound_outputs: list[ForeignTensor] = []
        self._awaited: set[int | None] = set()

    def begin(self, output_buffers: Mapping[str, OutputBuffer]) -> None:
        self._awaited = {None}
        bound = {name: each for name, each in output_buffers.items() if type(each) is ForeignTensor}
        self._bound_outputs = list(bound.values())
        for name, each in bound.items():
            self._await(name, each)

    def take(self, name: str, foreign: ForeignTensor) -> DeviceTensor:
        stream, buffer, view = self._stream, self._buffers[name, True], foreign.view
        self._await(name, foreign)
        tensor = DeviceTensor(view.shape, view.dtype, view.address, buffer, view.dtype, kept=True)
        is_usable = foreign.is_bound and foreign.nbytes and not view.address % ALIGNMENT
        if not is_usable or any(map(foreign.overlaps, self._bound_outputs)):
            tensor.address = buffer.on_device(tensor.nbytes)
            if tensor.nbytes:
                stream.busy = True
                self._device.copy(tensor.address, view.address, tensor.nbytes, stream.handle)
        return tensor

    def put(self, name: str, value: Value, output_buffer: OutputBuffer) -> Value:
        if isinstance(output_buffer, ForeignTensor):
            check_fit(name, value, output_buffer)
            self._copy(name, self._as_it_is_wanted(value), output_buffer.view.address)
            return output_buffer
        value = self._as_it_is_wanted(value)
        if type(value) is not DeviceTensor:
            # It came from the CPU, which may well be where it is needed next.
            return value
        if not output_buffer.holds(value.nbytes):
            self._stream.wait()
        self._copy(name, value, address := output_buffer.on_device(value.nbytes))
        return DeviceTensor(
            value.shape, value.dtype, address, output_buffer, value.dtype, kept=True
        )

    def give(self, name: str, value: Value) -> Value:
        device, value = self._device, self._as_it_is_wanted(value)
        if not hasattr(value, "dtype") or value.dtype.kind not in "biuf":
            return value
        address = device.allocate(max(1, value.nbytes))
        array = DeviceArray(View(address, value.shape, value.dtype, None), device.ordinal)
        weakref.finalize(array, _free, device, address, os.getpid()).atexit = False
        self._copy(name, value, address)
        return array

    def close(self) -> None:
        for buffer in self._buffers.values():
            buffer.close()

    def _await(self, name: str, foreign: ForeignTensor) -> None:
        check_ordinal(name, foreign.ordinal, self._device)
        self._stream.open()
        if foreign.producer is not None and foreign.producer not in self._awaited:
            self._awaited.add(foreign.producer)
            self._device.synchronize_foreign(foreign.producer)

    def _as_it_is_wanted(self, value: Value) -> Any:
        is_odd = type(value) is DeviceTensor and (not value.address or value.dtype != value.wanted)
        return self._stream.read(value) if is_odd else value

    def _copy(self, name: str, value: Value, address: int) -> None:
        stream = self._stream
        stream.open()
        if value.nbytes and isinstance(value, np.ndarray):
            stream.busy = True
            staged = stage(value, value.dtype, self._buffers[name, False])
            self._device.upload(address, staged, stream.handle)
        elif value.nbytes and value.address != address:
            stream.busy = True
            self._device.copy(address, value.address, value.nbytes, stream.handle)


def check_ordinal(name: str, ordinal: int | None, device: Device) -> None:
    if ordinal not in (None, device.ordinal):
        raise RequestError(f"'{name}' is on GPU {ordinal}, and the session on {device.ordinal}.")


def _free(device: Device, address: int, pid: int) -> None:
    """CUDA's free waits for the device, so work that the caller has queued on it is safe."""
    if os.getpid() == pid:
        with contextlib.suppress(EngineError), device:
            device.free(address)
