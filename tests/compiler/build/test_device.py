from unittest.mock import Mock

import pytest

import trtsub
from tests.standin.cudart import CudaDriver, CudaRuntime, with_status
from tests.support import model
from trtsub.backends.cuda import cuda_driver
from trtsub.backends.protocol import Job
from trtsub.backends.tensorrt import RTX
from trtsub.backends.tensorrt.builder import TensorRTBuilder
from trtsub.backends.tensorrt.library import load_library
from trtsub.compiler.options import Options

PROTO = model("(float[2] x) => (float[2] y) { y = Relu(x) }")


def test_the_builder_works_on_the_gpu_that_was_chosen(gpu, monkeypatch, tmp_path):
    contexts = []

    def context_of(_, ordinal):
        contexts.append(ordinal)
        return cuda_driver.driver.CUresult.CUDA_SUCCESS, ordinal

    monkeypatch.setattr(CudaRuntime, "cudaGetDeviceCount", with_status(lambda self: 2))
    monkeypatch.setattr(CudaDriver, "cuDeviceGet", context_of)
    pushes = Mock(side_effect=cuda_driver.driver.cuCtxPushCurrent)
    monkeypatch.setattr(cuda_driver.driver, "cuCtxPushCurrent", pushes)
    settings = Options.for_compile({"device": 1}).build_settings
    builder = TensorRTBuilder(RTX.name, load_library(RTX.module), settings)
    assert not builder.attempt(Job(PROTO.SerializeToString(), tmp_path, {}, {})).failure
    assert (contexts, pushes.call_count, settings.for_running.device) == ([1], 2, 1)
    with pytest.raises(trtsub.EngineError, match="no GPU 2"):
        RTX.builder(Options.for_compile({"device": 2}).build_settings)


def test_openvino_has_no_gpu_to_choose():
    with pytest.raises(trtsub.OptionError, match="run on the CPU"):
        trtsub.explain(PROTO, backend="openvino", device=1)
