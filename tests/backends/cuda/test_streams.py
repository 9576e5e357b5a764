"""Copies, streams and graphs."""

from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

from tests.backends.device_memory import DeviceMemory
from tests.support import assert_same, normal
from trtsub.backends.cuda.cuda_driver import CudaDevice

X = normal(64, 33)


@pytest.fixture
def stream(card, memory):
    with card:
        handle = card.create_stream()
    yield handle
    with card:
        card.destroy_stream(handle)


def test_copies_run_in_the_order_of_their_stream(card, memory, stream):
    first, second, third = map(memory.holding, (X, -X, 0 * X))
    with card:
        card.copy(second, first, X.nbytes, stream)
        card.copy(third, second, X.nbytes, stream)
        card.synchronize_foreign(stream)
    assert_same([memory.read(third, X)], [X], 0)


def test_threads_share_a_card(card):
    def there_and_back(array):
        with DeviceMemory(card) as memory:
            return memory.read(memory.holding(array), array)

    arrays = [normal(1000 + n) for n in range(16)]
    with ThreadPoolExecutor(4) as pool:
        assert_same(pool.map(there_and_back, arrays), arrays, 0)


def test_a_graph_runs_when_it_is_launched_and_not_before(card, memory, stream):
    source, other, target = map(memory.holding, (X, -X, np.zeros_like(X)))
    with card:
        graph = card.capture(stream, lambda: card.copy(target, source, X.nbytes, stream) is None)
        card.synchronize(stream)
        assert not memory.read(target, X).any()
        # pycuda has no graphs.
        assert (graph is not None) == isinstance(card, CudaDevice)
        if graph is not None:
            for wanted in X, -X:
                graph.launch(stream)
                card.copy(source, other, X.nbytes, stream)
                card.synchronize(stream)
                assert_same([memory.read(target, X)], [wanted], 0)
            graph.destroy()


def test_a_stream_serves_after_a_capture_that_failed(card, memory, stream):
    source, target = map(memory.holding, (X, -X))
    with card:
        assert card.capture(stream, lambda: False) is None
        card.copy(target, source, X.nbytes, stream)
        card.synchronize(stream)
    assert_same([memory.read(target, X)], [X], 0)


def test_synchronizing_the_device_waits_for_another_threads_capture(card, memory, stream):
    source, target = map(memory.holding, (X, -X))
    started = []

    def synchronize():
        with card:
            card.synchronize_foreign(None)

    def enqueue():
        started.append(pool.submit(synchronize))
        wait(started, timeout=0.05)
        return card.copy(target, source, X.nbytes, stream) is None

    with ThreadPoolExecutor(1) as pool, card:
        if graph := card.capture(stream, enqueue):
            graph.destroy()
    assert [each.result() for each in started] == [None] * (graph is not None)
