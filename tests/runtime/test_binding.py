"""io_binding, as code that was written for ONNX Runtime uses it."""

import numpy as np
import onnx
import onnxruntime
import pytest

import trtsub
from tests.standin.gpu import Work
from tests.support import assert_same, model, normal, reference, runs

PROTO = model("(float[N,4] x) => (float[N,4] y, float[N,4] z) { y = Tanh(x)  z = Neg(x) }")
SHAPES = {"x": ((1, 4), (3, 4), (8, 4))}
X = normal(3, 4)
COPIES = "upload", "download", "copy"


@pytest.fixture
def session(bundle, gpu):
    trtsub.compile(PROTO, bundle, shapes=SHAPES)
    gpu.know(bundle)
    with trtsub.load(bundle, fallback="silent") as opened:
        gpu.calls.clear()
        yield opened


@pytest.fixture
def on_gpu(gpu):
    """The address of new device memory, and a view of it. The default stream has yet to fill it."""
    gpu.thread.selected, held = 1, []

    def allocate(array, offset=0):
        held.append(gpu.allocate(array.nbytes + offset))
        view = gpu.bytes_at(held[-1] + offset, array.nbytes).view(array.dtype).reshape(array.shape)
        gpu.on_default_stream.append(Work(lambda: np.copyto(view, array)))
        return held[-1] + offset, view

    yield allocate
    for address in held:
        gpu.free(address)


def on_the_host(session, y):
    bound = session.io_binding()
    bound.bind_input("x", "cpu", 0, onnx.TensorProto.FLOAT, X.shape, X.ctypes.data)
    bound.bind_output("z")
    bound.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    bound.synchronize_inputs()
    session.run_with_iobinding(bound)
    bound.synchronize_outputs()
    first = [each.numpy().copy() for each in bound.get_outputs()]
    value, target = bound.get_outputs()[0], onnxruntime.OrtValue.ortvalue_from_numpy(y)
    bound.clear_binding_inputs()
    bound.clear_binding_outputs()
    bound.bind_ortvalue_input("x", value)
    bound.bind_ortvalue_output("y", target)
    session.run_with_iobinding(bound)
    return [*first, *bound.copy_outputs_to_cpu(), y]


@pytest.mark.parametrize("backend", ["tensorrt-rtx", "openvino"])
def test_host_memory_behaves_as_with_onnx_runtime(backend, bundle, gpu):
    trtsub.compile(PROTO, bundle, shapes=SHAPES, backend=backend)
    gpu.know(bundle)
    theirs = onnxruntime.InferenceSession(PROTO.SerializeToString())
    with trtsub.load(bundle, fallback="error") as ours:
        assert_same(*(on_the_host(each, np.zeros_like(X)) for each in (ours, theirs)))
    assert runs(ours) == {"engine_0": (2, 0)}


@pytest.mark.parametrize(("offset", "rows", "copies"), [(0, 3, 0), (4, 3, 2), (0, 9, 2)])
def test_aligned_device_buffers_are_used_in_place(offset, rows, copies, session, on_gpu, gpu):
    x = normal(rows, 4)
    (source, _), (target, y) = on_gpu(x, offset), on_gpu(np.zeros_like(x), offset)
    bound = session.io_binding()
    bound.bind_input("x", "cuda", 0, np.float32, x.shape, source)
    bound.bind_output("y", "cuda", 0, np.float32, x.shape, target)
    session.run_with_iobinding(bound)
    assert_same([y], [np.tanh(x)])
    assert sum(gpu.calls[each] for each in COPIES) == copies
    assert runs(session) == {"engine_0": (1, 0) if rows == 3 else (0, 1)}


def test_an_output_may_be_bound_over_its_input(session, on_gpu):
    address, y = on_gpu(X)
    bound = session.io_binding()
    bound.bind_input("x", "cuda", 0, np.float32, X.shape, address)
    bound.bind_output("z", "cuda", 0, np.float32, X.shape, address)
    bound.bind_output("y")
    session.run_with_iobinding(bound)
    assert_same([y, bound.copy_outputs_to_cpu()[1]], [-X, np.tanh(X)])
    assert runs(session) == {"engine_0": (1, 0)}


def test_an_output_on_the_device_is_an_ortvalue_that_binds_again(session):
    bound = session.io_binding()
    bound.bind_cpu_input("x", X)
    bound.bind_output("z", "cuda")
    session.run_with_iobinding(bound)
    (z,) = bound.get_outputs()
    assert (z.device_name(), z.shape(), z.data_type()) == ("cuda", [3, 4], "tensor(float)")
    bound.bind_ortvalue_input("x", z)
    bound.synchronize_inputs()
    session.run_with_iobinding(bound)
    assert_same([z.numpy(), *bound.copy_outputs_to_cpu()], [-X, X])
    assert runs(session) == {"engine_0": (2, 0)}


@pytest.mark.parametrize("where", ["cpu", "cuda"])
def test_a_buffer_of_the_wrong_shape_is_not_written(where, session, on_gpu, gpu):
    small = np.zeros((2, 4), np.float32)
    address, view = on_gpu(small) if where == "cuda" else (small.ctypes.data, small)
    bound = session.io_binding()
    bound.bind_cpu_input("x", X)
    bound.bind_output("y", where, 0, np.float32, small.shape, address)
    with pytest.raises(trtsub.RequestError, match=r"shape \[3, 4\], and its buffer"):
        session.run_with_iobinding(bound)
    assert not view.any() and gpu.calls["enqueue"] == 1


def test_only_the_outputs_that_are_asked_for_are_downloaded(session, gpu):
    assert_same(session.run(["z"], {"x": X}), [-X])
    assert gpu.calls["download"] == 1
    y, z = session.run(None, {"x": X}, device_outputs=["z"])
    assert (gpu.calls["download"], runs(session)) == (2, {"engine_0": (2, 0)})
    assert_same([y, session.run(["z"], {"x": z})[0]], [reference(PROTO, {"x": X})[0], X])
    with pytest.raises(trtsub.RequestError, match="no output 'Z'"):
        session.run(None, {"x": X}, device_outputs=["Z"])


def test_a_sequence_of_tensors_is_copied_as_a_list(bundle, gpu):
    proto = model(
        """(float[3,4] x, float[2] short) => (seq(float[]) both) {
            y = Tanh(x)  both = SequenceConstruct(y, short) }"""
    )
    trtsub.compile(proto, bundle, offload="all")
    gpu.know(bundle)
    with trtsub.load(bundle, fallback="error") as session:
        bound = session.io_binding()
        bound.bind_cpu_input("x", X)
        bound.bind_cpu_input("short", X[0, :2])
        bound.bind_output("both")
        session.run_with_iobinding(bound)
    assert_same(bound.copy_outputs_to_cpu(), [[np.tanh(X), X[0, :2]]])
    assert runs(session) == {"engine_0": (1, 0)}
    with pytest.raises(trtsub.RequestError, match="'both' is no tensor"):
        bound.get_outputs()
