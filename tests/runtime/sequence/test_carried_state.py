"""State that is carried from step to step."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import trtsub
from tests import standin
from tests.support import assert_same, model, normal, reference, runs

LAYERS = range(12)
DECODER = model(
    "(float[1,4] x, {}) => (float[1,4] y, {}) {{ {}  y = ReduceSum(joined, first) }}".format(
        ", ".join(f'float[P,4] "past.{n}.key"' for n in LAYERS),
        ", ".join(f'float[Q,4] "present.{n}.key"' for n in LAYERS),
        " ".join(f'"present.{n}.key" = Concat<axis = 0>("past.{n}.key", x)' for n in LAYERS)
        + " joined = Sum({})".format(", ".join(f'"present.{n}.key"' for n in LAYERS)),
    ),
    first=[0],
)
CARRY = {"present.*": "past.*"}
RECURRENT = model(
    "(float[N,4] x, float[1,4] h) => (float[N,4] y, float[1,4] next) { y = Add(x, h)  next = Tanh(h) }"
)


def start(seed):
    return {f"past.{n}.key": normal(1, 4, seed=seed * 100 + n) for n in LAYERS}


def follow(session, seed, count):
    """Takes steps one by one, and checks each against ONNX Runtime's plain loop."""
    state = start(seed)
    with session.sequence(CARRY) as steps:
        for number in range(count):
            feed = {"x": normal(1, 4, seed=seed + number)}
            outputs = steps.run(["y"], feed if number else feed | state)
            y, *presents = reference(DECODER, feed | state)
            state = dict(zip(state, presents, strict=True))
            assert_same(outputs, [y])
            yield


@pytest.fixture
def decoder(bundle, gpu):
    def load(backend="tensorrt-rtx", longest=32, **options):
        shapes = dict.fromkeys(start(0), ((1, 4), (4, 4), (longest, 4)))
        trtsub.compile(DECODER, bundle, shapes=shapes, backend=backend)
        gpu.know(bundle)
        return trtsub.load(bundle, **{"fallback": "error"} | options)

    return load


def test_a_warm_step_neither_allocates_nor_copies_its_state(decoder, gpu):
    with decoder() as session:
        list(follow(session, 0, 30))
        steps = follow(session, 1, 30)
        next(steps)
        gpu.calls.clear()
        list(steps)
    assert (gpu.calls["allocate"], gpu.calls["copy"]) == (0, 0)
    assert (gpu.calls["upload"], gpu.calls["download"]) == (29, 29)


@pytest.mark.parametrize("backend", ["tensorrt-rtx", "openvino"])
def test_sequences_interleave_on_any_thread(backend, decoder):
    with decoder(backend) as session, ThreadPoolExecutor(3) as pool:
        sequences = [follow(session, seed, 8) for seed in range(5)]
        for _ in range(9):
            list(pool.map(lambda each: next(each, None), sequences))
    assert runs(session) == {"engine_0": (40, 0)}


@pytest.mark.parametrize("fault", ["enqueue", "synchronize", "download"])
def test_a_sequence_goes_on_through_fallbacks(fault, decoder, gpu):
    with decoder(longest=6, fallback="silent") as session:
        for number, _ in enumerate(follow(session, 0, 8)):
            gpu.failures[fault] = int(number == 2)
    assert runs(session) == {"engine_0": (5, 3)}
    assert session.stats()["engine_0"]["fallbacks"] == {"run_failed": 1, "out_of_range": 2}


def test_a_fault_while_the_state_is_downloaded_leaves_no_stale_copy(bundle, gpu):
    trtsub.compile(RECURRENT, bundle, shapes={"x": (2, 4)})
    gpu.know(bundle)
    x, h = normal(3, 4), normal(1, 4)
    with (
        trtsub.load(bundle, fallback="silent") as session,
        session.sequence({"next": "h"}) as steps,
    ):
        steps.run(["y"], {"x": x[:2], "h": h})
        gpu.failures["synchronize"] = 1
        assert_same(steps.run(["y"], {"x": x}), [x + np.tanh(h)])
    assert runs(session) == {"engine_0": (1, 1)}


@pytest.mark.parametrize("backend", ["tensorrt-rtx", "openvino"])
def test_neither_a_bad_step_nor_the_caller_changes_the_state(backend, bundle, gpu):
    trtsub.compile(RECURRENT, bundle, shapes={"x": (2, 4)}, backend=backend)
    gpu.know(bundle)
    x, h = np.zeros((2, 4), np.float32), normal(1, 4)
    with trtsub.load(bundle, fallback="error") as session, session.sequence({"next": "h"}) as steps:
        with pytest.raises(trtsub.RequestError, match="lacks input 'h'"):
            steps.run(None, {"x": x})
        steps.run(None, {"x": x, "h": h})[1][:] = 9
        with pytest.raises(trtsub.EngineError, match="outside its range"):
            steps.run(None, {"x": x[:1]})
        assert_same(steps.run(["y"], {"x": x}), [x + np.tanh(h)])
        assert_same(steps.run(["y"], {"x": x, "h": h}), [x + h])
    with pytest.raises(trtsub.RequestError, match="sequence is closed"):
        steps.run(None, {"x": x})


def test_a_state_of_one_shape_replays_two_graphs(bundle, monkeypatch):
    trtsub.compile(RECURRENT, bundle, shapes={"x": (2, 4)}, check=False)
    gpu = standin.install(monkeypatch, rtx=False)
    gpu.know(bundle)
    x, h = normal(2, 4), normal(1, 4)
    loaded = trtsub.load(bundle, fallback="error", cuda_graphs=True)
    with loaded as session, session.sequence({"next": "h"}) as steps:
        for number in range(30):
            assert_same(steps.run(["y"], {"x": x} if number else {"x": x, "h": h}), [x + h])
            h = np.tanh(h)
    assert (gpu.calls["begin_capture"], gpu.leaks) == (2, [])
    assert gpu.calls["launch_graph"] > 20


@pytest.mark.parametrize(
    ("carry", "message"),
    [
        ({"presents.*": "past.*"}, "matches no output"),
        ({"present.*": "cache.*"}, "'cache.0.key', which is no input"),
        ({"present.*": "x"}, "same number of"),
        ({"y": "x", "present.0.key": "x"}, "so is another"),
        (["present.*"], "maps outputs to inputs"),
    ],
)
def test_a_wrong_mapping_is_named(carry, message, decoder):
    with decoder() as session, pytest.raises(trtsub.OptionError, match=message):
        session.sequence(carry)
