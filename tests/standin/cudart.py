"""cuda.bindings.runtime, and the contexts of cuda.bindings.driver.

A test holds each signature to the real one.
"""

import functools
from types import SimpleNamespace

from cuda.bindings import driver
from cuda.bindings import runtime as real

from tests.standin import ptx
from tests.standin.gpu import PRIMARY_CONTEXT, CudaError, Work, require


def with_status(method):
    @functools.wraps(method)
    def call(*arguments):
        try:
            result = method(*arguments)
        except CudaError as error:
            return error.status, None
        return (real.cudaError_t.cudaSuccess, *(() if result is None else (result,)))

    return call


class CudaDriver:
    CUresult = driver.CUresult

    def __init__(self, gpu):
        self._gpu, self._thread = gpu, gpu.thread

    @with_status
    def cuStreamSynchronize(self, hStream):
        self._gpu.synchronize(hStream)

    @with_status
    def cuCtxSynchronize(self):
        self._gpu.synchronize_all()

    @with_status
    def cuDeviceGet(self, ordinal):
        require(ordinal == 0, "there is one device")
        return driver.CUdevice(0)

    @with_status
    def cuDevicePrimaryCtxRetain(self, dev):
        self._gpu.starting()
        return driver.CUcontext(PRIMARY_CONTEXT)

    @with_status
    def cuCtxGetCurrent(self):
        return driver.CUcontext(*self._thread.contexts[-1:])

    @with_status
    def cuCtxPushCurrent(self, ctx):
        self._thread.contexts.append(int(ctx))

    @with_status
    def cuCtxPopCurrent(self):
        return driver.CUcontext(self._thread.pop())

    @with_status
    def cuModuleLoadData(self, image):
        require(image.endswith(b"\0"), "PTX is a C string")
        self._gpu.count("load_module")
        return self._gpu.add_module(ptx.kernels_in(image.decode()))

    @with_status
    def cuModuleGetFunction(self, hmod, name):
        return self._gpu.modules[hmod][name.decode()]

    @with_status
    def cuModuleUnload(self, hmod):
        del self._gpu.modules[hmod]

    @with_status
    def cuLaunchKernel(
        self,
        f,
        gridDimX,
        gridDimY,
        gridDimZ,
        blockDimX,
        blockDimY,
        blockDimZ,
        sharedMemBytes,
        hStream,
        kernelParams,
        extra,
    ):
        self._gpu.count("launch_kernel")
        values = kernelParams[0]
        self._gpu.submit(
            hStream, Work(lambda: ptx.run(f, values, gridDimX, blockDimX, self._gpu), values)
        )


class CudaRuntime:
    def __init__(self, gpu):
        self._gpu = gpu

    def __getattr__(self, name):
        found = getattr(real, name)
        is_function = callable(found) and not isinstance(found, type)
        require(name == "cudaGetErrorString" or not is_function, f"the stand-in lacks {name}")
        return found

    @with_status
    def cudaGetDeviceCount(self):
        return 1

    @with_status
    def cudaGetDeviceProperties(self, device):
        major, minor = self._gpu.capability
        return SimpleNamespace(name=b"Stand-in", major=major, minor=minor)

    def cudaMemGetInfo(self):
        return real.cudaError_t.cudaSuccess, int(self._gpu.free_share * 2**34), 2**34

    @with_status
    def cudaGetLastError(self):
        return None

    @with_status
    def cudaMalloc(self, size):
        return self._gpu.allocate_for_driver(size)

    @with_status
    def cudaFree(self, devPtr):
        self._gpu.free(devPtr)

    @with_status
    def cudaHostAlloc(self, size, flags):
        return self._gpu.allocate_pinned(size).ctypes.data

    @with_status
    def cudaFreeHost(self, ptr):
        self._gpu.free(ptr, pinned=True)

    @with_status
    def cudaStreamCreateWithFlags(self, flags):
        require(flags == real.cudaStreamNonBlocking, "it would wait on the default stream")
        return real.cudaStream_t(self._gpu.create_stream())

    @with_status
    def cudaStreamDestroy(self, stream):
        self._gpu.destroy_stream(stream)

    @with_status
    def cudaMemcpyAsync(self, dst, src, count, kind, stream):
        source, target = kind.name.removeprefix("cudaMemcpy").split("To")
        self._gpu.copy(dst, src, count, stream, target == "Device", source == "Device")

    @with_status
    def cudaStreamSynchronize(self, stream):
        self._gpu.synchronize(stream)

    @with_status
    def cudaStreamBeginCapture(self, stream, mode):
        require(mode.name.endswith("ThreadLocal"), "a global capture disturbs other threads")
        self._gpu.begin_capture(stream)

    @with_status
    def cudaStreamEndCapture(self, stream):
        return self._gpu.end_capture(stream)

    @with_status
    def cudaGraphInstantiate(self, graph, flags):
        return self._gpu.add_graph(self._gpu.graphs[graph])

    @with_status
    def cudaGraphDestroy(self, graph):
        del self._gpu.graphs[graph]

    @with_status
    def cudaGraphLaunch(self, graphExec, stream):
        self._gpu.launch(graphExec, stream)

    @with_status
    def cudaGraphExecDestroy(self, graphExec):
        del self._gpu.graphs[graphExec]
