"""The device, through NVIDIA's cuda-bindings."""

import ctypes
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from cuda.bindings import runtime as cudart

from trtsub.backends.cuda.device import check_ordinal
from trtsub.backends.protocol import NoDevice
from trtsub.errors import EngineError

_TO_DEVICE = cudart.cudaMemcpyKind.cudaMemcpyHostToDevice
_ON_DEVICE = cudart.cudaMemcpyKind.cudaMemcpyDeviceToDevice
_TO_HOST = cudart.cudaMemcpyKind.cudaMemcpyDeviceToHost


def _call(function: Any, *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status:
        # CUDA remembers the error, and TensorRT would take it for one of its own.
        cudart.cudaGetLastError()
        raise EngineError(f"{function.__name__} failed: {_explain(status)}")
    return results[0] if results else None


def _explain(status: Any) -> str:
    return str(cudart.cudaGetErrorString(status)[1].decode())


class CudaDevice:
    def __init__(self, ordinal: int) -> None:
        status, count = cudart.cudaGetDeviceCount()
        if status == cudart.cudaError_t.cudaErrorInsufficientDriver:
            if version := cudart.cudaDriverGetVersion()[1]:
                raise EngineError(
                    f"The NVIDIA driver has CUDA {version // 1000}.{version % 1000 // 10}, which "
                    "is too old for the installed cuda-bindings. Update the driver."
                )
            raise NoDevice("no NVIDIA driver is installed")
        no_gpu = cudart.cudaError_t.cudaErrorNoDevice, cudart.cudaError_t.cudaErrorStubLibrary
        if status and status not in no_gpu:
            raise EngineError(f"CUDA does not start: {_explain(status)}")
        check_ordinal(ordinal, 0 if status else count)
        properties = _call(cudart.cudaGetDeviceProperties, ordinal)
        self.ordinal = ordinal
        self.name: str = properties.name.decode().rstrip("\0")
        self.capability = f"sm{properties.major}{properties.minor}"
        self._thread = threading.local()

    def __enter__(self) -> None:
        previous = vars(self._thread).setdefault("previous", [])
        current = _call(cudart.cudaGetDevice)
        _call(cudart.cudaSetDevice, self.ordinal)
        previous.append(current)

    def __exit__(self, *error: object) -> None:
        # The caller's own CUDA code expects its device back. Device 0 is also what a thread
        # that chose none reports, and choosing it would start a context there.
        previous = self._thread.previous.pop()
        if previous != self.ordinal and (previous or _has_context(0)):
            _call(cudart.cudaSetDevice, previous)

    def allocate(self, size: int) -> int:
        return int(_call(cudart.cudaMalloc, size))

    def free(self, address: int) -> None:
        _call(cudart.cudaFree, address)

    def allocate_pinned(self, size: int) -> Any:
        address = _call(cudart.cudaHostAlloc, size, cudart.cudaHostAllocDefault)
        return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(int(address)))

    def free_pinned(self, memory: Any) -> None:
        _call(cudart.cudaFreeHost, memory.ctypes.data)

    def create_stream(self) -> int:
        return int(_call(cudart.cudaStreamCreateWithFlags, cudart.cudaStreamNonBlocking))

    def destroy_stream(self, stream: int) -> None:
        _call(cudart.cudaStreamDestroy, stream)

    def upload(self, address: int, pinned: Any, stream: int) -> None:
        _call(cudart.cudaMemcpyAsync, address, pinned.ctypes.data, pinned.size, _TO_DEVICE, stream)

    def download(self, pinned: Any, address: int, stream: int) -> None:
        _call(cudart.cudaMemcpyAsync, pinned.ctypes.data, address, pinned.size, _TO_HOST, stream)

    def copy(self, target: int, source: int, size: int, stream: int) -> None:
        _call(cudart.cudaMemcpyAsync, target, source, size, _ON_DEVICE, stream)

    def synchronize_foreign(self, stream: int | None) -> None:
        _call(cudart.cudaDeviceSynchronize) if stream is None else self.synchronize(stream)

    def synchronize(self, stream: int) -> None:
        _call(cudart.cudaStreamSynchronize, stream)

    def capture(self, stream: int, enqueue: Callable[[], bool]) -> "_Graph | None":
        # In the global mode, another thread's allocation would break this capture.
        mode = cudart.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal
        _call(cudart.cudaStreamBeginCapture, stream, mode)
        try:
            enqueued = enqueue()
        finally:
            status, graph = cudart.cudaStreamEndCapture(stream)
        if status:
            cudart.cudaGetLastError()
            return None
        try:
            return _Graph(_call(cudart.cudaGraphInstantiate, graph, 0)) if enqueued else None
        except EngineError:
            return None
        finally:
            _call(cudart.cudaGraphDestroy, graph)
            cudart.cudaGetLastError()


def _has_context(ordinal: int) -> bool:
    from cuda.bindings import driver

    status, _, active = driver.cuDevicePrimaryCtxGetState(ordinal)
    return not status and bool(active)


@dataclass(frozen=True)
class _Graph:
    handle: Any

    def launch(self, stream: int) -> None:
        _call(cudart.cudaGraphLaunch, self.handle, stream)

    def destroy(self) -> None:
        _call(cudart.cudaGraphExecDestroy, self.handle)
