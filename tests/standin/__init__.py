"""A strict stand-in for a GPU, at the level of the bindings, so that the real drivers run on it.

It computes each engine's ONNX through the bound addresses, defers all stream work until a
synchronize, poisons fresh memory, and raises Violation on what CUDA or TensorRT forbid.
An engine's profile is the one that the real builder was given.
"""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType


def install(monkeypatch, rtx=True, gpu=None):
    # Late, because each worker imports this package for `builds`, and needs none of these.
    from tests.standin.cudart import CudaDriver, CudaRuntime
    from tests.standin.gpu import Gpu
    from tests.standin.pycuda import driver_module
    from tests.standin.tensorrt import TensorRTModule
    from trtsub.backends.cuda import cuda_driver
    from trtsub.backends.tensorrt import library

    gpu = gpu or Gpu()
    monkeypatch.setattr(cuda_driver, "cudart", CudaRuntime(gpu))
    monkeypatch.setattr(cuda_driver, "driver", CudaDriver(gpu))
    package = ModuleType("pycuda")
    package.__spec__ = ModuleSpec("pycuda", None)
    monkeypatch.setitem(sys.modules, "pycuda", package)
    monkeypatch.setitem(sys.modules, "pycuda.driver", driver_module(gpu))
    wrapped = library.wrap_library(TensorRTModule(gpu, rtx))
    monkeypatch.setattr(library, "load_library", lambda module: wrapped)
    return gpu
