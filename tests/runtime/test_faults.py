import threading

import pytest

import trtsub
from tests.runtime.test_concurrency import OPTIONS, PROTO, ask, feed_of
from tests.support import layout, model, normal, runs


@pytest.fixture(autouse=True)
def compiled(bundle, gpu):
    trtsub.compile(PROTO, bundle, backend="tensorrt-rtx", target="8.6", **OPTIONS)
    gpu.know(bundle)


def causes(session):
    return [each["fallbacks"] for each in session.stats().values() if each["kind"] == "engine"]


@pytest.mark.parametrize("call", ["deserialize", "create_context", "create_stream"])
def test_an_engine_that_fails_to_load_falls_back(call, bundle, gpu, caplog):
    gpu.failures[call] = 1
    with trtsub.load(bundle) as session:
        assert ask(session, 1) and ask(session, 2)
        (failure,) = session.warmup()
    assert failure.startswith("engine_0: ") and "out of memory" in failure
    assert causes(session) == [{"load_failed": 2}, {}]
    assert ["out of memory" in each.message for each in caplog.records] == [True]
    gpu.failures[call] = 1
    with pytest.raises(trtsub.EngineError, match="out of memory"):
        trtsub.load(bundle, fallback="error")


@pytest.mark.parametrize(
    "call", ["allocate", "allocate_pinned", "upload", "enqueue", "download", "synchronize"]
)
def test_an_engine_that_fails_to_run_falls_back_for_that_request(call, bundle, gpu, caplog):
    with trtsub.load(bundle) as session:
        gpu.failures[call] = 1
        assert ask(session, 1) and ask(session, 1) and ask(session, 5)
    assert (runs(session)["engine_0"], causes(session)[0]) == ((2, 1), {"run_failed": 1})
    assert len(caplog.records) == 1
    with trtsub.load(bundle, fallback="error") as session:
        gpu.failures[call] = 1
        with pytest.raises(trtsub.EngineError, match="out of memory"):
            ask(session, 1)
        assert ask(session, 2)


def test_plans_for_another_gpu_raise_at_load_and_rebuild_mends_that(bundle, gpu):
    gpu.plans.clear()
    with pytest.raises(trtsub.EngineError, match=r"for sm86.*trtsub rebuild"):
        trtsub.load(bundle, fallback="silent")
    before = layout(trtsub.explain(bundle))
    report = trtsub.rebuild(bundle, backend="tensorrt-rtx", target="8.9")
    assert (layout(report), report.to_dict()["target"]) == (before, ["sm89"])
    gpu.know(bundle)
    with trtsub.load(bundle, fallback="error") as session:
        assert ask(session, 3)
    with pytest.raises(trtsub.OptionError, match="cut for tensorrt-rtx"):
        trtsub.rebuild(bundle, backend="openvino")


def test_rtx_kernels_are_kept_for_the_next_load_without_a_close(bundle, gpu):
    with trtsub.load(bundle), trtsub.load(bundle):
        assert gpu.calls["load_kernels"] == 2


@pytest.mark.parametrize(("options", "capturing"), [({}, 0), ({"cuda_graphs": True}, 2)])
def test_rtx_captures_only_when_it_is_told_to(options, capturing, bundle, gpu):
    # The first load checks the engines, in contexts of its own.
    trtsub.load(bundle).close()
    trtsub.load(bundle, **options).close()
    assert gpu.calls["context_that_captures"] == capturing


def test_a_lane_that_ran_out_of_memory_is_the_last_choice(bundle, gpu):
    with trtsub.load(bundle, concurrency=2, fallback="silent") as session:
        entered, leave = threading.Event(), threading.Event()

        class Holder:
            def run(self, step, values, executor):
                entered.set()
                leave.wait()
                step.run(values, executor)

        # The first lane is held while the second takes all the memory that there is.
        first = threading.Thread(target=session.core.run_watched, args=(feed_of(1), Holder()))
        first.start()
        entered.wait()
        assert ask(session, 1)
        gpu.failures["allocate"] = 10**6
        leave.set()
        first.join()
        assert all(ask(session, 1) for _ in range(100))
        assert runs(session)["engine_0"] == (101, 1)
        failures = session.warmup(feed_of(1))
    assert [each.split(":")[0] for each in failures] == ["engine_0", "engine_1"]
    assert "out of memory" in failures[0]


def test_a_full_gpu_at_load_is_not_blamed_on_the_plans(bundle, gpu):
    gpu.failures["deserialize"] = 2
    with pytest.raises(trtsub.EngineError, match="memory is full") as caught:
        trtsub.load(bundle)
    assert "rebuild" not in str(caught.value)


def test_tensorrts_reason_for_not_starting_is_given(bundle, gpu):
    gpu.failures["start"] = 1
    with pytest.raises(trtsub.EngineError, match="start its Runtime: CUDA initialization"):
        trtsub.load(bundle)


def test_a_name_in_the_log_stays_text(tmp_path, gpu, caplog):
    proto = model("(float[N] x) => (float[N] y) { y = Relu(x) }")
    name = proto.graph.input[0].name = proto.graph.node[0].input[0] = "x\x1b[2J"
    trtsub.compile(proto, tmp_path / "b", shapes={name: (1,)}, backend="openvino")
    with trtsub.load(tmp_path / "b") as session:
        session.run(None, {name: normal(2)})
    assert "'x\\x1b[2J' has shape [2]" in caplog.text


def test_the_log_names_the_bundle_and_stats_time_each_segment(bundle, caplog):
    with trtsub.load(bundle) as session:
        session.warmup()
        assert [each["seconds"] for each in session.stats().values()] == [0, 0, 0]
        assert ask(session, 9)
    assert caplog.records[0].message.startswith("model.trtsub: engine_0 falls back")
    assert all(each["seconds"] > 0 for each in session.stats().values())
