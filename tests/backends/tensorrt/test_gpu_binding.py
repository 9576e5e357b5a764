"""io_binding with device memory, on the stand-in and on a real GPU."""

import numpy as np
import pytest

from tests.backends.device_memory import DeviceMemory
from tests.support import assert_same, model, normal, runs
from trtsub.backends.cuda.drivers import open_device

PROTO = model("(float[N,4] x) => (float[N,4] y, float[N,4] z) { y = Tanh(x)  z = Neg(x) }")
X = normal(3, 4)


@pytest.fixture
def session(rig):
    with rig.load(PROTO, shapes={"x": ((1, 4), (3, 4), (8, 4))}) as opened:
        yield opened


@pytest.fixture
def memory(rig):
    with DeviceMemory(open_device(rig.driver, 0)) as owned:
        yield owned


def callers(rig, memory, array):
    """The stand-in asks spare room only of the memory that trtsub allocates."""
    address = memory.holding(array)
    if rig.gpu:
        rig.gpu.from_driver.remove(address)
    return address


def test_device_buffers_that_are_aligned_or_not_or_shared(rig, session, memory):
    padded = np.append(np.float32(7), X)
    for offset, held, copies in (0, X, 0), (4, padded, 2):
        source, target = memory.holding(held), callers(rig, memory, np.full_like(held, 7))
        bound = session.io_binding()
        bound.bind_input("x", "cuda", 0, np.float32, X.shape, source + offset)
        bound.bind_output("y", "cuda", 0, np.float32, X.shape, target + offset)
        # The later runs replay a graph.
        for _ in range(4):
            rig.calls.clear()
            session.run_with_iobinding(bound)
            assert (rig.calls["upload"], rig.calls["download"], rig.calls["copy"]) == (0, 0, copies)
        wanted = np.append(np.float32(7), np.tanh(X)) if offset else np.tanh(X)
        assert_same([memory.read(target, held)], [wanted])
    address, bound = callers(rig, memory, X), session.io_binding()
    bound.bind_input("x", "cuda", 0, np.float32, X.shape, address)
    bound.bind_output("z", "cuda", 0, np.float32, X.shape, address)
    bound.bind_output("y")
    session.run_with_iobinding(bound)
    assert_same([memory.read(address, X), bound.copy_outputs_to_cpu()[1]], [-X, np.tanh(X)])
    assert runs(session) == {"engine_0": (9, 0)}


def test_an_output_on_the_device_binds_again(session):
    bound = session.io_binding()
    bound.bind_cpu_input("x", X)
    bound.bind_output("z", "cuda")
    session.run_with_iobinding(bound)
    (z,) = bound.get_outputs()
    bound.bind_ortvalue_input("x", z)
    session.run_with_iobinding(bound)
    assert_same([z.numpy(), *bound.copy_outputs_to_cpu()], [-X, X])
    assert runs(session) == {"engine_0": (2, 0)}
