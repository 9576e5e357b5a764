"""What only standard TensorRT does, and so only the stand-in can show here."""

import numpy as np
import pytest

import trtsub
from tests import standin
from tests.support import assert_same, model, normal, random_feed, reference, runs

PROTO = model("(float[N] x) => (float[N] y, int64[1] size) { y = Tanh(x)  size = Shape(x) }")


@pytest.fixture
def gpu(monkeypatch, bundle):
    trtsub.compile(PROTO, bundle, shapes={"x": ((1,), (8,), (4096,))}, check=False)
    installed = standin.install(monkeypatch, rtx=False)
    yield installed
    assert not installed.leaks


def serve(bundle, sizes):
    with trtsub.load(bundle, fallback="error", cuda_graphs=True) as session:
        for seed, size in enumerate(sizes):
            feed = random_feed(PROTO, seed, N=size)
            assert_same(session.run(None, feed), reference(PROTO, feed))
    assert runs(session) == {"engine_0": (len(sizes), 0)}


def test_a_repeated_shape_is_captured_once_and_replayed(gpu, bundle):
    gpu.know(bundle)
    serve(bundle, [8, 8, 8, 8, 5, 8, 5, 5, 5])
    assert (gpu.calls["begin_capture"], gpu.calls["launch_graph"]) == (2, 7)


@pytest.mark.parametrize(
    ("turn", "captures"), [([8, 8, 5, 5], 2), ([5, 8], 2), (range(20, 0, -1), 4)]
)
def test_shapes_that_take_turns_are_not_captured_again(turn, captures, gpu, bundle):
    gpu.know(bundle)
    serve(bundle, list(turn) * (1000 // len(turn)))
    assert gpu.calls["begin_capture"] == captures
    assert gpu.calls["create_context"] <= captures + 1


def test_graphs_give_way_once_the_traffic_has_changed(gpu, bundle):
    gpu.know(bundle)
    serve(bundle, [9, 8, 7, 6] * 3 + [5] * 300)
    assert (gpu.calls["begin_capture"], gpu.calls["create_context"]) == (5, 5)


def test_nothing_is_captured_unless_that_is_asked_for(gpu, bundle):
    gpu.know(bundle)
    with trtsub.load(bundle, fallback="error") as session:
        for _ in range(4):
            session.run(None, {"x": normal(8)})
    assert gpu.calls["begin_capture"] == 0


def test_no_memory_for_another_context_costs_only_the_graphs(gpu, bundle):
    gpu.know(bundle)
    with trtsub.load(bundle, fallback="error", cuda_graphs=True) as session:
        gpu.failures["create_context"] = 9
        for x in map(normal, (8, 8, 8, 5, 5, 8)):
            assert_same(session.run(None, {"x": x}), reference(PROTO, {"x": x}))


def test_scratch_is_sized_to_the_request(gpu, bundle):
    gpu.know(bundle)
    with trtsub.load(bundle, fallback="error", cuda_graphs=True) as session:
        session.run(None, {"x": normal(8)})
        assert max(each.size for each in gpu.device_memory.values()) < 4096


@pytest.mark.parametrize("where", ["enqueue", "end_capture"])
def test_an_engine_that_cannot_be_captured_runs_plainly(where, gpu, bundle):
    gpu.know(bundle, uncapturable=where == "enqueue")
    gpu.failures["end_capture"] = where == "end_capture"
    serve(bundle, [8, 8, 8, 8])
    assert (gpu.calls["begin_capture"], gpu.calls["launch_graph"]) == (1, 0)


def test_a_run_that_faulted_does_not_prepare_a_capture(gpu, bundle):
    gpu.know(bundle)
    feed = {"x": normal(8)}
    with trtsub.load(bundle, fallback="silent", cuda_graphs=True) as session:
        gpu.failures["synchronize"] = 1
        for _ in range(4):
            assert_same(session.run(None, feed), reference(PROTO, feed))
    assert (runs(session), gpu.calls["launch_graph"]) == ({"engine_0": (3, 1)}, 2)


def test_an_output_that_tensorrt_writes_on_the_host(gpu, bundle):
    gpu.know(bundle, on_host=["size"])
    serve(bundle, [9, 9, 3, 3, 9])
    assert (gpu.calls["download"], gpu.calls["begin_capture"]) == (5, 0)


def test_profiles_share_an_output_on_the_host(gpu, bundle):
    profiles = {"short": {"dims": {"N": (1, 4)}}, "long": {"dims": {"N": (5, 9)}}}
    trtsub.compile(PROTO, bundle, profiles=profiles, check=False)
    gpu.know(bundle, on_host=["size"])
    serve(bundle, [9, 3, 9, 3])


def test_data_dependent_outputs_come_through_an_allocator(gpu, bundle):
    positives = model(
        """(float[N] x) => (float[K] y, int64[1] size) {
            on = Greater(x, zero)  y = Compress(x, on)  size = Shape(x) }""",
        zero=np.float32(0),
    )
    gpu.know(bundle, computes=positives, data_dependent=["y"])
    with trtsub.load(bundle, fallback="error", cuda_graphs=True) as session:
        for x in normal(8), normal(8, seed=1), -np.ones(8, np.float32), normal(4096), normal(8):
            assert_same(session.run(None, {"x": x}), reference(positives, {"x": x}))
    assert (runs(session), gpu.calls["begin_capture"]) == ({"engine_0": (5, 0)}, 0)
