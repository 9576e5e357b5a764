"""The device, through NVIDIA's cuda-bindings."""

import ctypes
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from cuda.bindings import driver
from cuda.bindings import runtime as cudart

from trtsub.backends.cuda.device import DEFAULT_STREAM, check_ordinal, cuda_failure
from trtsub.backends.cuda.hosts import for_cuda_12
from trtsub.backends.runtime_protocol import NoDevice
from trtsub.errors import EngineError

_TO_DEVICE = cudart.cudaMemcpyKind.cudaMemcpyHostToDevice
_ON_DEVICE = cudart.cudaMemcpyKind.cudaMemcpyDeviceToDevice
_TO_HOST = cudart.cudaMemcpyKind.cudaMemcpyDeviceToHost
# CUDA fails both a capture and a device-wide synchronize that meet, whichever sessions they serve.
_CAPTURING = threading.Lock()


def _call(function: Any, *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status:
        # CUDA remembers the error, and TensorRT would take it for one of its own.
        cudart.cudaGetLastError()
        raise cuda_failure(f"{function.__name__} failed: {_explain(status)}")
    return results[0] if results else None


def call_driver(function: str, *arguments: Any) -> Any:
    return _call(getattr(driver, function), *arguments)


def _explain(status: Any) -> str:
    is_drivers = isinstance(status, driver.CUresult)
    words = (driver.cuGetErrorString if is_drivers else cudart.cudaGetErrorString)(status)[1]
    return str(words.decode() if words else status.name)


def free_share() -> float:
    """The share of the current device's memory that no process has taken."""
    status, free, total = cudart.cudaMemGetInfo()
    return 0.0 if status else float(free / total)


class ForeignStreams:
    """Waits for other libraries' work. pycuda's device needs it too, as pycuda has no such call."""

    def synchronize_foreign(self, stream: int | None) -> None:
        if stream is not None:
            _call(driver.cuStreamSynchronize, stream)
            return
        with _CAPTURING:
            _call(driver.cuCtxSynchronize)

    def synchronize_callers_work(self) -> None:
        if int(_call(driver.cuCtxGetCurrent)):
            self.synchronize_foreign(DEFAULT_STREAM)


class CudaDevice(ForeignStreams):
    def __init__(self, ordinal: int) -> None:
        status, count = cudart.cudaGetDeviceCount()
        if status == cudart.cudaError_t.cudaErrorInsufficientDriver:
            if version := cudart.cudaDriverGetVersion()[1]:
                advice = for_cuda_12() if version // 1000 == 12 else "Update the driver."
                raise EngineError(
                    f"The NVIDIA driver has CUDA {version // 1000}.{version % 1000 // 10}, which "
                    f"is too old for the installed cuda-bindings. {advice}"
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

    @cached_property
    def _context(self) -> Any:
        """The one that TensorRT, PyTorch and CuPy work in. It takes memory, so it starts late."""
        return _call(driver.cuDevicePrimaryCtxRetain, _call(driver.cuDeviceGet, self.ordinal))

    def __enter__(self) -> None:
        # cudaSetDevice would replace the caller's context, such as pycuda.autoinit's, for good.
        _call(driver.cuCtxPushCurrent, self._context)

    def __exit__(self, *error: object) -> None:
        _call(driver.cuCtxPopCurrent)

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

    def synchronize(self, stream: int) -> None:
        _call(cudart.cudaStreamSynchronize, stream)

    def capture(self, stream: int, enqueue: Callable[[], bool]) -> "_Graph | None":
        # In the global mode, another thread's allocation would break this capture.
        mode = cudart.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal
        with _CAPTURING:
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


@dataclass(frozen=True)
class _Graph:
    handle: Any

    def launch(self, stream: int) -> None:
        _call(cudart.cudaGraphLaunch, self.handle, stream)

    def destroy(self) -> None:
        _call(cudart.cudaGraphExecDestroy, self.handle)
