"""A CUDA error says what to do about it."""

import tomllib
from pathlib import Path

import pytest
from cuda.bindings.runtime import cudaError_t

import trtsub
from trtsub.backends.cuda import cuda_driver
from trtsub.backends.cuda.drivers import DRIVERS, open_device
from trtsub.backends.tensorrt import library

PROJECT = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
# Those of which NVIDIA's driver_types.h says that the process must be relaunched.
# The first is the former name of 719.
STICKY = 53, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911


@pytest.mark.parametrize("driver", DRIVERS)
def test_only_a_sticky_error_asks_for_a_restart(driver, gpu):
    asking = []
    with (device := open_device(driver, 0)):
        for gpu.sticky_error in filter(None, cudaError_t):
            with pytest.raises(trtsub.EngineError) as raised:
                device.allocate(4)
            if "restart the process" in str(raised.value):
                asking.append(int(gpu.sticky_error))
    assert sorted(asking) == [each for each in STICKY if each in set(cudaError_t)]


def test_a_sticky_error_that_tensorrt_meets_first_asks_for_it_too(gpu):
    loaded = library.load_library("tensorrt")
    loaded.errors.append("Cuda Runtime (an illegal memory access was encountered)")
    with pytest.raises(trtsub.EngineError, match=r"start the engine: .* restart the process"):
        loaded.check(False, "start the engine")


@pytest.mark.parametrize(("version", "advice"), [(12040, "`cuda12` extra"), (11080, "the driver")])
def test_an_old_driver_is_told_what_helps(version, advice, gpu):
    cuda_driver.cudart.cudaGetDeviceCount = lambda: (cudaError_t.cudaErrorInsufficientDriver, None)
    cuda_driver.cudart.cudaDriverGetVersion = lambda: (cudaError_t.cudaSuccess, version)
    with pytest.raises(trtsub.EngineError, match=rf"CUDA {version // 1000}\..*{advice}\.$"):
        open_device("cuda-bindings", 0)
    assert "cuda-bindings>=12.9,<13" in PROJECT["optional-dependencies"]["cuda12"]


def test_a_driver_that_is_too_old_only_for_tensorrt_is_told_the_same(gpu):
    loaded, gpu.failures["start"] = library.load_library("tensorrt"), 1
    loaded.errors.append("CUDA driver version is insufficient for CUDA runtime version")
    with pytest.raises(trtsub.EngineError, match=r"start its Runtime: .*`cuda12` extra"):
        loaded.create("Runtime")
