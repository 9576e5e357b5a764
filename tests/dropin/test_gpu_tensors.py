"""A drop-in session's tensors on the GPU, on the stand-in."""

import numpy as np
import pytest
from onnxruntime.capi import onnxruntime_inference_collection as onnxruntime

import trtsub
from tests.runtime.test_binding import on_gpu  # noqa: F401
from tests.standin.gpu import Work
from tests.support import assert_same, model, normal
from trtsub.dropin import caller
from trtsub.dropin.bundles.background_compiler import BackgroundCompiler

PROTO, X = model("(float[N,4] x) => (float[N,4] y) { y = Add(x, x) }"), normal(3, 4)


@pytest.fixture(params=["engines", "onnxruntime"])
def opened(request, bundle, gpu):
    """Opens a session in which that side answers."""
    rows = 3 if request.param == "engines" else 1
    trtsub.compile(PROTO, bundle, shapes={"x": (rows, 4)}, offload="all")
    gpu.know(bundle)
    return lambda **options: trtsub.InferenceSession(bundle, offload="all", **options)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("provider", ["CUDAExecutionProvider", "TensorrtExecutionProvider"])
def test_the_users_stream_is_awaited(provider, opened, on_gpu, gpu):  # noqa: F811
    (address, x), stream = on_gpu(0 * X), gpu.create_stream()
    gpu.synchronize(1)
    with opened(providers=[(provider, {"user_compute_stream": stream})]) as session:
        for factor in 1, 2, 3:
            binding = session.io_binding()
            binding.bind_input("x", "cuda", 0, np.float32, X.shape, address)
            binding.bind_output("y")
            gpu.submit(stream, Work(lambda factor=factor: np.copyto(x, factor * X)))
            session.run_with_iobinding(binding)
            assert_same(binding.copy_outputs_to_cpu(), [2 * factor * X])
    gpu.destroy_stream(stream)


def test_an_output_on_the_gpu_is_fed_back_and_updated(opened):
    with opened() as session:
        binding = session.io_binding()
        binding.bind_cpu_input("x", X)
        binding.bind_output("y", "cuda")
        session.run_with_iobinding(binding)
        (y,) = binding.get_outputs()
        assert_same(session.run(None, {"x": y}), [4 * X])
        y.update_inplace(-X)
        assert_same([session.run_with_ort_values(None, {"x": y})[0].numpy()], [-2 * X])
        with pytest.raises(trtsub.RequestError, match="cannot take float32 of shape"):
            y.update_inplace(X[:1])
        del y, binding


def test_the_callers_cuda_session_gets_the_gpu_memory_itself(on_gpu, gpu, monkeypatch):  # noqa: F811
    (source, _), (target, y) = on_gpu(X), on_gpu(0 * X)
    gpu.synchronize(1)
    bound = {}

    class CudaBinding:
        """ONNX Runtime's, as far as a session with the CUDA provider needs it."""

        def __init__(self, session):
            self.get_outputs = list

        def bind_input(self, name, device_type, device_id, element_type, shape, buffer_ptr):
            assert (device_type, device_id) == ("cuda", 0)
            bound[name] = gpu.bytes_at(buffer_ptr, X.nbytes).view(element_type).reshape(shape)

        bind_output = bind_input

    class CudaSession(onnxruntime.InferenceSession):
        def get_providers(self):
            return ["CUDAExecutionProvider"]

        def run_with_iobinding(self, binding, options):
            bound["y"][...] = 2 * bound["x"]

    monkeypatch.setattr(caller, "_ORIGINAL", CudaSession)
    monkeypatch.setattr(caller, "onnxruntime", type("Module", (), {"IOBinding": CudaBinding}))
    monkeypatch.setattr(BackgroundCompiler, "start", lambda self: None)
    with trtsub.InferenceSession(PROTO.SerializeToString(), backend="openvino") as session:
        binding = session.io_binding()
        binding.bind_input("x", "cuda", 0, np.float32, X.shape, source)
        binding.bind_output("y", "cuda", 0, np.float32, X.shape, target)
        for _ in range(400):
            session.run_with_iobinding(binding)
        assert_same([y], [2 * X])
        # Only the few requests that may become samples are downloaded.
        assert gpu.calls["upload"] == 0 and 0 < gpu.calls["download"] < 60
