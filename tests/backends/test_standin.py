"""The stand-in has the real bindings' names and signatures, and is as strict as it claims."""

import inspect
import re

import numpy as np
import pytest
import tensorrt_rtx
from cuda.bindings import driver, runtime

from tests.standin import context, cudart, tensorrt
from tests.standin.gpu import POISON, Violation
from trtsub.backends.cuda.drivers import open_device


def public_methods(kind):
    return [name for name, each in vars(kind).items() if name[0] != "_" and callable(each)]


def parameters(kind, name):
    return list(inspect.signature(getattr(kind, name)).parameters)[1:]


@pytest.mark.parametrize(
    ("fake", "module", "name"),
    [
        (fake, module, name)
        for fake, module in ((cudart.CudaRuntime, runtime), (cudart.CudaDriver, driver))
        for name in public_methods(fake)
        if name.startswith("cu")
    ],
)
def test_cuda_functions(fake, module, name):
    declared = getattr(module, name).__doc__.splitlines()[0].partition("(")[2].rstrip(")")
    real = [each.split(":")[0].split()[-1].lstrip("*") for each in declared.split(",") if each]
    assert parameters(fake, name) == real


@pytest.mark.parametrize(
    ("fake", "real"),
    [
        (tensorrt.Runtime, tensorrt_rtx.Runtime),
        (tensorrt.Engine, tensorrt_rtx.ICudaEngine),
        (tensorrt.RuntimeConfig, tensorrt_rtx.IRuntimeConfig),
        (tensorrt.RuntimeCache, tensorrt_rtx.IRuntimeCache),
        (context.ExecutionContext, tensorrt_rtx.IExecutionContext),
    ],
)
def test_tensorrt_methods(fake, real):
    for name in public_methods(fake):
        overloads = re.findall(rf"{name}\(self: (.*)\) ->", getattr(real, name).__doc__)
        assert parameters(fake, name) in [re.findall(r", (\w+): ", each) for each in overloads], (
            name
        )


def test_tensorrt_attributes():
    assert {"num_io_tensors", "device_memory_size_v2"} <= set(dir(tensorrt_rtx.ICudaEngine))
    assert "cuda_graph_strategy" in dir(tensorrt_rtx.IRuntimeConfig)
    for callback in "reallocate_output_async", "notify_shape":
        assert callback in tensorrt_rtx.IOutputAllocator.__doc__


def test_work_is_deferred_and_misuse_is_caught(gpu):
    device = open_device("cuda-bindings", 0)
    with pytest.raises(Violation, match="device set"):
        device.allocate(4)
    with device:
        address, pinned, stream = (
            device.allocate(4),
            device.allocate_pinned(4),
            device.create_stream(),
        )
        pinned[:] = 1
        device.download(pinned, address, stream)
        assert pinned.tolist() == [1] * 4
        with pytest.raises(Violation, match="pending"):
            device.free(address)
        with pytest.raises(Violation, match="pinned"):
            device.upload(address, np.zeros(4, np.uint8), stream)
        with pytest.raises(Violation, match="default stream"):
            device.upload(address, pinned, 0)
        device.synchronize(stream)
        assert pinned.tolist() == [POISON] * 4
        device.free(address)
        device.free_pinned(pinned)
        device.destroy_stream(stream)
