"""The device, through pycuda."""

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from trtsub.backends.cuda.cuda_driver import ForeignStreams
from trtsub.backends.cuda.device import check_ordinal, cuda_failure
from trtsub.backends.runtime_protocol import NoDevice
from trtsub.errors import EngineError


class PyCudaDevice(ForeignStreams):
    def __init__(self, ordinal: int) -> None:
        try:
            self._cuda = cuda = importlib.import_module("pycuda.driver")
        except ImportError as error:
            raise NoDevice(f"pycuda finds no NVIDIA driver ({error})") from error
        try:
            cuda.init()
        except cuda.Error as error:
            if "no CUDA-capable device" in str(error):
                raise NoDevice("no NVIDIA GPU was found") from error
            raise EngineError(f"CUDA does not start: {error}") from error
        check_ordinal(ordinal, self._call(cuda.Device.count))
        device = self._call(cuda.Device, ordinal)
        self.ordinal = ordinal
        self.name: str = device.name()
        self.capability = "sm{}{}".format(*device.compute_capability())
        # TensorRT works in the primary context. pycuda.autoinit would make another.
        self._context = self._call(device.retain_primary_context)
        # pycuda frees what is no longer referenced.
        self._allocations: dict[int, Any] = {}
        self._streams: dict[int, Any] = {}

    def __enter__(self) -> None:
        self._call(self._context.push)

    def __exit__(self, *error: object) -> None:
        self._call(self._cuda.Context.pop)

    def allocate(self, size: int) -> int:
        allocation = self._call(self._cuda.mem_alloc, size)
        self._allocations[int(allocation)] = allocation
        return int(allocation)

    def free(self, address: int) -> None:
        self._call(self._allocations.pop(address).free)

    def allocate_pinned(self, size: int) -> Any:
        return self._call(self._cuda.pagelocked_empty, size, np.uint8)

    def free_pinned(self, memory: Any) -> None:
        self._call(memory.base.free)

    def create_stream(self) -> int:
        non_blocking = 1
        stream = self._call(self._cuda.Stream, non_blocking)
        self._streams[stream.handle] = stream
        return int(stream.handle)

    def destroy_stream(self, stream: int) -> None:
        del self._streams[stream]

    def upload(self, address: int, pinned: Any, stream: int) -> None:
        self._call(self._cuda.memcpy_htod_async, address, pinned, self._streams[stream])

    def download(self, pinned: Any, address: int, stream: int) -> None:
        self._call(self._cuda.memcpy_dtoh_async, pinned, address, self._streams[stream])

    def copy(self, target: int, source: int, size: int, stream: int) -> None:
        self._call(self._cuda.memcpy_dtod_async, target, source, size, self._streams[stream])

    def synchronize(self, stream: int) -> None:
        self._call(self._streams[stream].synchronize)

    def capture(self, stream: int, enqueue: Callable[[], bool]) -> None:
        """pycuda has no graph capture."""

    def _call(self, function: Any, *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except self._cuda.Error as error:
            raise cuda_failure(str(error)) from error
