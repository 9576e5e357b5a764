import asyncio
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import onnx
import onnxruntime
import pytest

import trtsub
from tests.support import model, normal, runs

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
    trtsub.compile(PROTO, bundle, backend=backend, **OPTIONS | {"check": False})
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
    with ThreadPoolExecutor(4) as pool:
        requests = [pool.submit(session.core.run_watched, feed_of(n), Pause()) for n in (1, 2)]
        inside.wait()
        closers = [pool.submit(session.close) for _ in range(2)]
        assert not wait(closers, 0.2).done
        go_on.set()
        assert [each.result()[0][0, 0] for each in requests] == [-2, -4]
        assert [each.result() for each in closers] == [None, None]


def test_run_async(compiled):
    async def several(session):
        return await asyncio.gather(*(session.run_async(["y"], feed_of(n)) for n in range(8)))

    with trtsub.load(compiled) as session:
        assert [y[0, 0] for (y,) in asyncio.run(several(session))] == [-2 * n for n in range(8)]
    assert runs(session)["engine_0"] == (8, 0)


def test_close_waits_for_the_async_requests_that_are_queued(compiled):
    async def close_under_load(session):
        tasks = [asyncio.create_task(session.run_async(None, feed_of(1))) for _ in range(40)]
        await asyncio.sleep(0)
        session.close()
        with pytest.raises(trtsub.RequestError, match="closed"):
            await session.run_async(None, feed_of(1))
        await asyncio.gather(*tasks)

    session = trtsub.load(compiled, concurrency=1)
    asyncio.run(close_under_load(session))
    assert runs(session)["engine_0"] == (40, 0)


def test_a_forked_child_loads_the_bundle_in_place_of_its_parents_session(bundle):
    trtsub.compile(PROTO, bundle, backend="openvino", **OPTIONS)
    script = """
import gc, os, signal, sys, numpy, trtsub
feed = {"x": numpy.ones((1, 4), "float32")}
# Often, to meet the moment at which OpenVINO's threads go idle.
for _ in range(40):
    session = trtsub.load(sys.argv[1], fallback="error")
    session.run(None, feed)
    if not os.fork():
        signal.alarm(30)
        session = trtsub.load(sys.argv[1], fallback="error")
        gc.collect()
        is_right = session.run(None, feed)[0][0, 0] == -2
        os._exit(0 if is_right and session.stats()["engine_0"]["engine_runs"] == 1 else 1)
    assert os.wait()[1] == 0"""
    assert subprocess.run([sys.executable, "-c", script, bundle]).returncode == 0


def test_a_fallback_never_runs_files_that_were_written_over(compiled, tmp_path):
    with trtsub.load(compiled, fallback="silent") as session:
        original = compiled / "engine_0.original.onnx"
        original.write_bytes(original.read_bytes().replace(b"Neg", b"Abs"))
        assert ask(session, 1) and ask(session, 9)
    proto = model("(float[N,4] x) => (float[N,512] y) { y = MatMul(x, w) }", w=normal(4, 512))
    trtsub.compile(proto, tmp_path / "heavy", shapes=OPTIONS["shapes"], backend="openvino")
    with trtsub.load(tmp_path / "heavy", fallback="silent") as session:
        (weights,) = (tmp_path / "heavy").glob("*.bin")
        weights.write_bytes(weights.read_bytes()[::-1])
        with pytest.raises(trtsub.BundleError, match="written over"):
            session.run(None, feed_of(9))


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
