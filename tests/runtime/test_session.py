import subprocess
import sys
import warnings

import numpy as np
import pytest

import trtsub
from tests.support import assert_same, model, normal, reference, runs

PROTO = model(
    "(float[N,4] x) => (float[N,4] y, float[N,4] c) { a = Exp(x)  c = Cos(a)  y = Neg(c) }"
)
FEED = {"x": normal(2, 4)}


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    path = tmp_path_factory.mktemp("session") / "hybrid.trtsub"
    shapes = {"x": ((1, 4), (2, 4), (4, 4))}
    trtsub.compile(PROTO, path, shapes=shapes, cpu_ops="Cos", offload="all", cache_dir=False)
    return path


@pytest.fixture
def session(hybrid, gpu):
    gpu.know(hybrid)
    with trtsub.load(hybrid) as loaded:
        yield loaded


def test_without_a_gpu_every_engine_falls_back_after_one_warning(hybrid, no_gpu, caplog):
    with warnings.catch_warnings(record=True) as caught, trtsub.load(hybrid) as session:
        for _ in range(2):
            assert_same(session.run(None, FEED), reference(PROTO, FEED))
    assert [(each.category, each.filename) for each in caught] == [
        (trtsub.FallbackWarning, __file__)
    ]
    assert not caplog.records
    assert runs(session) == {"engine_0": (0, 2), "engine_1": (0, 2)}
    assert session.get_providers() == ["CPUExecutionProvider"]


def test_fallback_error_refuses_without_a_gpu(hybrid, no_gpu):
    with pytest.raises(trtsub.EngineError, match="cannot run here"):
        trtsub.load(hybrid, fallback="error")


def test_fallback_error_refuses_a_request_out_of_range_and_serves_the_next(hybrid, gpu):
    gpu.know(hybrid)
    with trtsub.load(hybrid, fallback="ERROR") as session:
        with pytest.raises(
            trtsub.EngineError, match=r"'x' has shape \[9, 4\].*\[1, 4\] to \[4, 4\]"
        ):
            session.run(None, {"x": normal(9, 4)})
        assert_same(session.run(None, FEED), reference(PROTO, FEED))


def test_a_miss_is_logged_once_for_each_segment(session, caplog):
    for _ in range(3):
        session.run(None, {"x": normal(9, 4)})
    assert [record.args[:2] for record in caplog.records] == [
        ("hybrid.trtsub", f"engine_{n}") for n in (0, 1)
    ]


def test_outputs_by_name_and_inputs_as_lists(session):
    y, c = reference(PROTO, FEED)
    assert_same(session.run(["c", "y"], {"x": FEED["x"].tolist()}), [c, y])


@pytest.mark.parametrize(
    ("names", "feed", "cause"),
    [
        (None, {}, "lacks input 'x'"),
        (None, {"X": FEED["x"]}, "no input 'X'. Did you mean 'x'"),
        (None, {"x": np.zeros((2, 4))}, "dtype float64, and must be float32"),
        (None, {"x": normal(4)}, "rank 1, and must have rank 2"),
        (None, {"x": normal(2, 5)}, r"shape \[2, 5\], and must have \[N, 4\]"),
        (None, [FEED["x"]], "maps input names"),
        (["z"], FEED, "no output 'z'"),
        ("y", FEED, "a list or None"),
    ],
)
def test_bad_requests(session, names, feed, cause):
    with pytest.raises(trtsub.RequestError, match=cause):
        session.run(names, feed)


def test_a_closed_session_says_so(session):
    session.close()
    with pytest.raises(trtsub.RequestError, match="closed"):
        session.run(None, FEED)


def test_a_cpu_segment_that_hands_on_an_engines_output_copies_it(bundle, gpu):
    proto = model("(float[4] x) => (float[4] y) { a = Exp(x)  y = Identity(a) }")
    trtsub.compile(proto, bundle, cpu_ops="Identity", offload="all")
    gpu.know(bundle)
    with trtsub.load(bundle) as session:
        first = session.run(None, {"x": normal(4)})
        session.run(None, {"x": normal(4, seed=1)})
    assert_same(first, [np.exp(normal(4))])
    assert runs(session) == {"engine_0": (2, 0)}


def test_what_each_entry_point_imports(hybrid):
    program = f"""if True:
        import sys
        at_start = set(sys.modules)  # cuda-bindings 12.9 loads `cuda` from a .pth file.
        import trtsub
        heavy = {{"tensorrt", "tensorrt_rtx", "cuda", "openvino", "onnx", "onnx_graphsurgeon"}}
        assert not heavy & (sys.modules.keys() - at_start)
        trtsub.load({str(hybrid)!r}, fallback="silent").run(None, {{"x": [[1, 2, 3, 4]]}})
        assert not {{"onnx", "trtsub.compiler", "trtsub.tellers"}} & set(sys.modules)"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_each_intermediate_is_released_after_its_last_reader(session):
    held = []

    class Watcher:
        def run(self, step, values, executor):
            held.append({name for name, slot in step.slots.items() if values[slot] is not None})
            step.run(values, executor)

    session.core.run_watched(FEED, Watcher())
    assert held == [{"x"}, {"x", "a"}, {"x", "c"}]
