import asyncio
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest

import trtsub
from tests.support import model, runs
from trtsub.runtime.session import observed_run

PROTO = model("(float[N,4] x) => (float[N,4] y) { a = Neg(x)  c = Floor(a)  y = Add(a, c) }")
OPTIONS = {"shapes": {"x": ((1, 4), (4, 4), (8, 4))}, "cpu_ops": "Floor", "offload": "all"}


def feed_of(number):
    return {"x": np.full((1 + number % 10, 4), number, np.float32)}


def ask(session, number):
    (y,) = session.run(None, feed_of(number))
    return y.shape == (1 + number % 10, 4) and (y == -2 * number).all()


@pytest.fixture
def compiled(bundle, gpu):
    trtsub.compile(PROTO, bundle, **OPTIONS)
    gpu.know(bundle)
    return bundle


@pytest.mark.parametrize("backend", ["openvino", "tensorrt-rtx"])
def test_sixteen_threads_and_ten_thousand_requests(backend, bundle, gpu):
    trtsub.compile(PROTO, bundle, backend=backend, **OPTIONS)
    gpu.know(bundle)
    with (
        trtsub.load(bundle, fallback="silent", concurrency=3) as session,
        ThreadPoolExecutor(16) as pool,
    ):
        session.warmup(feed_of(7), fallbacks=True)
        allocations = gpu.calls["allocate"] + gpu.calls["allocate_pinned"]
        assert all(pool.map(lambda number: ask(session, number), range(10_000)))
        assert gpu.calls["allocate"] + gpu.calls["allocate_pinned"] == allocations
    assert runs(session) == {"engine_0": (8000, 2000), "engine_1": (8000, 2000)}
    assert gpu.calls["create_context"] == (6 if backend == "tensorrt-rtx" else 0)


def test_requests_overlap_and_close_waits_for_them(compiled):
    inside, go_on = threading.Barrier(3, timeout=30), threading.Event()

    class Pause:
        def run(self, step, values, executor):
            if step.segment.name == "cpu_0":
                inside.wait()
                assert go_on.wait(30)
            step.run(values, executor)

    session = trtsub.load(compiled, concurrency=2)
    with ThreadPoolExecutor(3) as pool:
        requests = [pool.submit(observed_run, session, feed_of(n), Pause()) for n in (1, 2)]
        inside.wait()
        closing = pool.submit(session.close)
        with pytest.raises(TimeoutError):
            closing.result(0.2)
        go_on.set()
        assert [each.result()[0][0, 0] for each in requests] == [-2, -4]
        closing.result()


def test_run_async(compiled):
    async def several(session):
        return await asyncio.gather(*(session.run_async(["y"], feed_of(n)) for n in range(8)))

    with trtsub.load(compiled) as session:
        assert [y[0, 0] for (y,) in asyncio.run(several(session))] == [-2 * n for n in range(8)]
    assert runs(session)["engine_0"] == (8, 0)


def test_a_session_that_crosses_a_fork_says_so(compiled):
    with trtsub.load(compiled) as session:
        if not (child := os.fork()):
            try:
                session.run(None, feed_of(1))
            except trtsub.RequestError as error:
                session.close()
                os._exit("forked" not in str(error))
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        assert ask(session, 1)


def test_a_device_that_does_not_exist(compiled):
    with pytest.raises(trtsub.EngineError, match="no GPU 3"):
        trtsub.load(compiled, device=3)


def test_it_describes_the_model_as_onnx_runtime_does(bundle, no_gpu):
    proto = model(
        "(float[N,4] x, int64 n, float[4] gain) => (float[N,4] y, seq(int64) s) { y = Mul(x, gain)  s = SequenceConstruct(n) }",
        gain=np.ones(4, np.float32),
    )
    proto.doc_string, proto.model_version = "é", 3
    onnx.helper.set_model_props(proto, {"character": "a\nb"})
    trtsub.compile(proto, bundle, shapes=OPTIONS["shapes"])
    ours, theirs = (
        trtsub.load(bundle, fallback="silent"),
        onnxruntime.InferenceSession(proto.SerializeToString()),
    )
    for method in "get_inputs", "get_outputs", "get_overridable_initializers":
        described = [
            [(p.name, p.type, p.shape) for p in getattr(each, method)()] for each in (ours, theirs)
        ]
        assert described[0] == described[1]
    for field, value in ours.get_modelmeta():
        assert getattr(theirs.get_modelmeta(), field) == value
