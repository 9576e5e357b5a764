"""An engine may write an output over an input, as TensorScatter does. Nobody else sees that."""

import contextlib

import numpy as np
import pytest

from tests.backends.device_memory import DeviceMemory
from tests.support import assert_same, layout, model, normal, reference, runs
from trtsub.backends import BACKENDS
from trtsub.backends.cuda.drivers import open_device
from trtsub.backends.runtime_protocol import RunSettings

INPUTS = "(float[1,2,8,8] past, float[1,2,1,8] new, int64[1] at)"
CACHE = model(
    f"""{INPUTS} => (float[1,2,8,8] present, float[1,2,8,8] y) {{
        present = TensorScatter(past, new, at)  y = Tanh(present) }}""",
    opset=24,
)


def step(at):
    return {"new": normal(1, 2, 1, 8, seed=at), "at": np.array([at])}


def feed_of(at):
    return step(at) | {"past": normal(1, 2, 8, 8, seed=at)}


def test_the_past_cache_is_read(rig):
    with rig.load(CACHE) as session:
        for feed in map(feed_of, range(4)):
            assert_same(session.run(None, feed), reference(CACHE, feed))
    assert (layout(rig.report), runs(session)) == (["engine: present y"], {"engine_0": (4, 0)})


def test_a_sequence_carries_the_cache(rig):
    feed = feed_of(0)
    with rig.load(CACHE) as session, session.sequence({"present": "past"}) as steps:
        for at in range(4):
            present, y = reference(CACHE, feed)
            assert_same(steps.run(["y"], step(at) if at else feed), [y])
            feed = step(at + 1) | {"past": present}
    assert runs(session) == {"engine_0": (4, 0)}


def test_a_callers_bound_input_is_left_as_it_was(rig):
    feed = feed_of(3)
    with rig.load(CACHE) as session, DeviceMemory(open_device(rig.driver, 0)) as memory:
        binding, past = session.io_binding(), feed["past"]
        source, target = memory.holding(past), memory.holding(0 * past)
        binding.bind_input("past", "cuda", 0, past.dtype, past.shape, source)
        binding.bind_output("present", "cuda", 0, past.dtype, past.shape, target)
        for name in "new", "at":
            binding.bind_cpu_input(name, feed[name])
        session.run_with_iobinding(binding)
        found = [memory.read(each, past) for each in (source, target)]
    assert_same(found, [past, reference(CACHE, feed)[0]], 0)


def test_another_engines_output_is_left_as_it_was(rig):
    proto = model(
        f"""{INPUTS} => (float[1,2,8,8] present, float[1,2,8,8] y) {{
            old = Neg(past)  c = Cos(old)  first = Slice(c, zero, one, two)
            present = TensorScatter(old, first, at)  s = Cos(present)  y = Sub(s, old) }}""",
        opset=24,
        zero=[0],
        one=[1],
        two=[2],
    )
    with rig.load(proto, cpu_ops="Cos") as session:
        assert_same(session.run(None, feed_of(2)), reference(proto, feed_of(2)))
    assert any(each.startswith("engine") and "present" in each for each in layout(rig.report))


@pytest.mark.parametrize("rig", ["cuda-bindings/stand-in for RTX"], indirect=True)
def test_the_bare_loop_binds_it_too(rig, bundle):
    rig.load(CACHE).close()
    with contextlib.closing(BACKENDS["tensorrt-rtx"].runtime(RunSettings())) as runtime:
        y, present = runtime.bare((bundle / "engine_0.plan").read_bytes(), feed_of(1))()
    assert_same([present, y], reference(CACHE, feed_of(1)))
