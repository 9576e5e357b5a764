"""Tensors pass between trtsub and other libraries without leaving the GPU."""

import importlib
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support import assert_same, normal
from trtsub.backends.cuda.device_arrays import ForeignTensor
from trtsub.backends.cuda.exchange import Exchange
from trtsub.backends.cuda.stream import Stream

X = normal(5, 8)
ARRAYS = X, X.astype(np.float16), X.astype(np.int64), X > 0, X[:0], np.array(X[0, 0])
on_a_real_gpu = pytest.mark.parametrize(
    "stand_in", [pytest.param("real", marks=pytest.mark.gpu)], indirect=True
)


@pytest.fixture
def echo(card):
    """Takes a tensor in and gives it out again, as a request does around its engines."""
    stream = Stream(card)
    exchange = Exchange(stream)

    def through(value):
        with card:
            stream.open()
            exchange.begin({})
            taken = exchange.take("x", ForeignTensor.exported(value, stream.handle))
            given = exchange.give("y", taken)
            stream.wait()
        return given

    yield through
    with card:
        exchange.close()
        stream.close()


@pytest.fixture(params=["torch", "cupy"])
def library(request, card):
    module = find_spec(request.param) and importlib.import_module(request.param)
    if not module or not module.cuda.is_available():
        pytest.skip(f"needs {request.param}, with CUDA")
    return module


def on_gpu(library, array):
    return (
        library.asarray(array, device="cuda")
        if library.__name__ == "torch"
        else library.array(array)
    )


def on_host(tensor):
    return tensor.get() if hasattr(tensor, "get") else tensor.cpu().numpy()


def test_both_protocols_carry_every_kind_of_array(echo, memory):
    for array in ARRAYS:
        described = {"shape": array.shape, "typestr": array.dtype.str, "version": 3}
        described["data"] = memory.holding(array), False
        by_dlpack = echo(echo(SimpleNamespace(__cuda_array_interface__=described)))
        address = by_dlpack.as_foreign().view.address
        assert_same([memory.read(address, by_dlpack)], [array], 0)


@on_a_real_gpu
def test_a_librarys_tensors_come_back_the_same(library, echo):
    for array in ARRAYS:
        assert_same([on_host(library.from_dlpack(echo(on_gpu(library, array))))], [array], 0)


@on_a_real_gpu
def test_work_that_is_pending_on_the_producers_stream_is_awaited(library, echo):
    x, side = on_gpu(library, np.zeros(1 << 24, np.float32)), library.cuda.Stream()
    assert not on_host(x).any()
    with library.cuda.stream(side) if library.__name__ == "torch" else side:
        for _ in range(200):
            x += 1
        y = echo(x)
    assert (on_host(library.from_dlpack(y)) == 200).all()


@on_a_real_gpu
def test_a_result_may_be_dropped_while_an_exception_is_pending(library, echo):
    with pytest.raises(ZeroDivisionError):
        _ = library.from_dlpack(echo(on_gpu(library, X))), 1 / 0
