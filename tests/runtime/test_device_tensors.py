import asyncio
import gc
import threading
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import trtsub
from tests.runtime.test_concurrency import OPTIONS, PROTO
from tests.standin.gpu import Work
from tests.support import assert_same, model, normal, reference
from trtsub.backends.cuda import dlpack

X = normal(3, 4)


@pytest.fixture
def pending(gpu):
    """Device memory that another library's stream has yet to fill with X."""
    gpu.thread.selected = 1
    address, stream = gpu.allocate(X.nbytes), gpu.create_stream()
    gpu.submit(
        stream, Work(lambda: np.copyto(gpu.bytes_at(address, X.nbytes), X.view(np.uint8).ravel()))
    )
    yield address, stream
    gpu.drain(stream)
    gpu.free(address)
    gpu.destroy_stream(stream)


def by_interface(address, stream, **more):
    found = {
        "shape": X.shape,
        "typestr": "<f4",
        "data": (address, False),
        "stream": stream,
        "version": 3,
    }
    return SimpleNamespace(__cuda_array_interface__=found | more)


def by_dlpack(gpu, address, producer):
    def export(stream):
        # PyTorch asks that its GPU is selected, and knows only this thread's stream.
        assert gpu.thread.selected and threading.current_thread() is threading.main_thread()
        gpu.submit(stream, Work(lambda: gpu.drain(producer)))
        return dlpack.write(dlpack.View(address, X.shape, X.dtype, None), (2, 0), None)

    return SimpleNamespace(__dlpack__=export, __dlpack_device__=lambda: (2, 0))


@pytest.mark.parametrize("driver", ["cuda-bindings", "pycuda"])
@pytest.mark.parametrize("protocol", ["interface", "dlpack"])
def test_device_in_and_device_out_touch_no_host_memory(protocol, driver, pending, bundle, gpu):
    trtsub.compile(PROTO, bundle, shapes=OPTIONS["shapes"])
    gpu.know(bundle)
    x = by_interface(*pending) if protocol == "interface" else by_dlpack(gpu, *pending)
    with trtsub.load(bundle, driver=driver, fallback="error") as session:
        gpu.calls.clear()
        (y,) = session.run(None, {"x": x}, device_outputs=True)
        assert (gpu.calls["upload"], gpu.calls["download"]) == (0, 0)
        # That would break a capture in another thread of the program.
        assert gpu.calls["synchronize_all"] == 0
        (again,) = session.run(None, {"x": y})
    held = (
        gpu.bytes_at(y.__cuda_array_interface__["data"][0], X.nbytes)
        .view(np.float32)
        .reshape(y.shape)
    )
    assert_same([held], reference(PROTO, {"x": X}))
    assert_same([again], reference(PROTO, {"x": held}))


@pytest.mark.parametrize("driver", ["cuda-bindings", "pycuda"])
@pytest.mark.parametrize("has_own_context", [True, False], ids=["autoinit", "primary"])
def test_an_array_that_names_no_stream_is_awaited(has_own_context, driver, bundle, gpu):
    trtsub.compile(PROTO, bundle, shapes=OPTIONS["shapes"])
    gpu.know(bundle)
    gpu.thread.selected = 1
    address = gpu.allocate(X.nbytes)
    filling = Work(lambda: np.copyto(gpu.bytes_at(address, X.nbytes), X.view(np.uint8).ravel()))
    (gpu.in_other_context if has_own_context else gpu.on_default_stream).append(filling)
    gpu.thread.contexts = [77] if has_own_context else []
    with trtsub.load(bundle, driver=driver, fallback="error") as session:
        outputs = session.run(None, {"x": by_interface(address, None)})
    gpu.thread.selected = 1
    gpu.free(address)
    assert_same(outputs, reference(PROTO, {"x": X}))


def test_a_tensor_is_exported_on_the_callers_thread_with_its_gpu_selected(pending, bundle, gpu):
    trtsub.compile(PROTO, bundle, shapes=OPTIONS["shapes"])
    gpu.know(bundle)
    with trtsub.load(bundle, fallback="error") as session:
        gpu.thread.selected = 0
        outputs = asyncio.run(session.run_async(None, {"x": by_dlpack(gpu, *pending)}))
    gpu.thread.selected = 1
    assert_same(outputs, reference(PROTO, {"x": X}))


def test_cpu_segments_take_and_give_device_tensors_too(pending, bundle, gpu):
    proto = model("(float[3,4] x) => (float[3,4] y) { c = Cos(x)  n = Neg(c)  y = Cos(n) }")
    trtsub.compile(proto, bundle, cpu_ops="Cos", offload="all")
    gpu.know(bundle)
    with trtsub.load(bundle, fallback="error") as session:
        (y,) = session.run(None, {"x": by_interface(*pending)}, device_outputs=True)
        with pytest.raises(trtsub.RequestError, match="not contiguous"):
            session.run(None, {"x": by_interface(*pending, strides=(4, 12))})
    held = (
        gpu.bytes_at(dlpack.read(y.__dlpack__()).address, X.nbytes).view(np.float32).reshape(3, 4)
    )
    assert_same([held], reference(proto, {"x": X}))


def test_a_session_without_a_gpu_refuses_device_tensors(bundle):
    trtsub.compile(PROTO, bundle, backend="openvino", **OPTIONS)
    with trtsub.load(bundle) as session, pytest.raises(trtsub.RequestError, match="does not use"):
        session.run(None, {"x": by_interface(256, None)})


def test_capsules_agree_with_numpys():
    wide = normal(3, 8)[:, ::2]
    capsule = wide.__dlpack__()
    assert dlpack.read(capsule) == dlpack.View(wide.ctypes.data, (3, 4), wide.dtype, (32, 8))
    for is_consumed in True, False:
        owner = np.arange(6).reshape(2, 3)
        alive, made = (
            weakref.ref(owner),
            [
                dlpack.write(
                    dlpack.View(owner.ctypes.data, (2, 3), owner.dtype, None), (1, 0), owner
                )
            ],
        )
        del owner
        if is_consumed:
            made.append(
                np.from_dlpack(SimpleNamespace(__dlpack__=lambda made=made, **_: made.pop()))
            )
            assert made[0].tolist() == [[0, 1, 2], [3, 4, 5]]
        assert alive() is not None
        made.clear()
        gc.collect()
        assert alive() is None


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_real_device_tensors(library, bundle):
    module = pytest.importorskip(library, reason=f"needs a GPU and {library}")
    if not module.cuda.is_available():
        pytest.skip(f"needs a GPU that {library} can use")
    trtsub.compile(PROTO, bundle, shapes=OPTIONS["shapes"])
    x = module.asarray(X, device="cuda") if library == "torch" else module.asarray(X)
    with trtsub.load(bundle, fallback="error") as session:
        (y,) = session.run(None, {"x": x}, device_outputs=True)
    assert_same([np.float32(module.from_dlpack(y).tolist())], reference(PROTO, {"x": X}))
