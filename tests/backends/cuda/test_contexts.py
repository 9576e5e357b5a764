"""A thread gets back the CUDA context that it had, or none."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from cuda import bindings

import trtsub
from tests.support import assert_same, model, normal
from trtsub.backends.cuda import cuda_driver
from trtsub.backends.cuda.drivers import DRIVERS

ANOTHER_CONTEXT = 77


def current():
    status, context = cuda_driver.driver.cuCtxGetCurrent()
    assert not status
    return int(context)


@pytest.fixture
def own_context(card, stand_in):
    """One that is not the primary context, as pycuda.autoinit makes."""
    if stand_in:
        stand_in.thread.contexts.append(ANOTHER_CONTEXT)
        yield ANOTHER_CONTEXT
        return
    parameters = () if bindings.__version__.startswith("12.") else (None,)
    status, context = bindings.driver.cuCtxCreate(*parameters, 0, card.ordinal)
    assert not status
    yield int(context)
    bindings.driver.cuCtxDestroy(context)


def test_a_thread_gets_its_own_context_back(card, own_context):
    with pytest.raises(KeyError), card:
        with card:
            card.free(card.allocate(4))
        assert current() not in (0, own_context)
        raise KeyError
    assert current() == own_context


def test_a_thread_without_a_context_is_left_without(card):
    def use():
        with card:
            card.free(card.allocate(4))
        return current()

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(use).result() == 0


def test_a_session_leaves_the_callers_context_current(bundle, gpu):
    trtsub.compile(model("(float[4] x) => (float[4] y) { y = Neg(x) }"), bundle, offload="all")
    gpu.know(bundle)
    gpu.thread.contexts.append(ANOTHER_CONTEXT)
    for driver in DRIVERS:
        with trtsub.load(bundle, driver=driver, fallback="error") as session:
            (y,) = session.run(None, {"x": normal(4)}, device_outputs=True)
            assert_same(session.run(None, {"x": y}), [normal(4)])
            assert gpu.thread.contexts == [ANOTHER_CONTEXT]
        del y
        assert gpu.thread.contexts == [ANOTHER_CONTEXT]
