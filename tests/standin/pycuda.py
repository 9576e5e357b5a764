"""pycuda.driver, which cannot be imported without NVIDIA's driver."""

from types import SimpleNamespace

import numpy as np

from tests.standin.gpu import PRIMARY_CONTEXT, CudaError, require


def driver_module(gpu):
    class Context:
        def push(self):
            gpu.thread.contexts.append(PRIMARY_CONTEXT)

        @staticmethod
        def pop():
            gpu.thread.pop()

    class Device:
        def __init__(self, number):
            require(number == 0, "there is one device")

        @staticmethod
        def count():
            return 1

        def name(self):
            return "Stand-in"

        def compute_capability(self):
            return gpu.capability

        def retain_primary_context(self):
            return Context()

    class DeviceAllocation:
        def __init__(self, size):
            self._address = gpu.allocate_for_driver(size)

        def __int__(self):
            return self._address

        def free(self):
            gpu.free(self._address)

    class PagelockedHostAllocation:
        def __init__(self, size):
            self.__array_interface__ = gpu.allocate_pinned(size).__array_interface__

        def free(self):
            gpu.free(self.__array_interface__["data"][0], pinned=True)

    class Stream:
        def __init__(self, flags=0):
            self.handle = gpu.create_stream()

        def synchronize(self):
            gpu.synchronize(self.handle)

        def __del__(self):
            if hasattr(self, "handle"):
                gpu.destroy_stream(self.handle)

    return SimpleNamespace(
        Error=CudaError,
        Context=Context,
        Device=Device,
        Stream=Stream,
        init=lambda: None,
        mem_alloc=DeviceAllocation,
        pagelocked_empty=lambda shape, dtype: np.asarray(PagelockedHostAllocation(shape)),
        memcpy_htod_async=lambda dest, src, stream: gpu.copy(
            dest, src.ctypes.data, src.nbytes, stream.handle, True, False
        ),
        memcpy_dtoh_async=lambda dest, src, stream: gpu.copy(
            dest.ctypes.data, src, dest.nbytes, stream.handle, False, True
        ),
        memcpy_dtod_async=lambda dest, src, size, stream: gpu.copy(
            dest, src, size, stream.handle, True, True
        ),
    )
