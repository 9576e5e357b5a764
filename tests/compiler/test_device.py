import pytest

import trtsub
from tests.standin.cudart import CudaRuntime, with_status
from tests.support import model
from trtsub.backends.cuda import cuda_driver
from trtsub.backends.protocol import Job
from trtsub.backends.tensorrt import RTX
from trtsub.backends.tensorrt.builder import TensorRTBuilder
from trtsub.backends.tensorrt.library import load_library
from trtsub.compiler.options import Options

PROTO = model("(float[2] x) => (float[2] y) { y = Relu(x) }")


def test_the_builder_works_on_the_gpu_that_was_chosen(gpu, monkeypatch, tmp_path):
    selected = []
    monkeypatch.setattr(cuda_driver, "_has_context", lambda ordinal: True)
    monkeypatch.setattr(CudaRuntime, "cudaGetDeviceCount", with_status(lambda self: 2))
    monkeypatch.setattr(CudaRuntime, "cudaSetDevice", with_status(lambda _, n: selected.append(n)))
    settings = Options.read({"device": 1}).build_settings
    builder = TensorRTBuilder(RTX.name, load_library(RTX.module), settings)
    assert not builder.attempt(Job(PROTO.SerializeToString(), tmp_path, {}, {})).failure
    assert (selected, settings.for_running.device) == ([1, 0, 1, 0], 1)
    with pytest.raises(trtsub.EngineError, match="no GPU 2"):
        RTX.builder(Options.read({"device": 2}).build_settings)


def test_openvino_has_no_gpu_to_choose():
    with pytest.raises(trtsub.OptionError, match="run on the CPU"):
        trtsub.explain(PROTO, backend="openvino", device=1)
