import pytest

import trtsub
from tests.runtime.test_concurrency import OPTIONS, PROTO, ask
from tests.support import layout, runs


@pytest.fixture(autouse=True)
def compiled(bundle, gpu):
    trtsub.compile(PROTO, bundle, backend="tensorrt-rtx", target="8.6", **OPTIONS)
    gpu.know(bundle)


def causes(session):
    return [each["fallbacks"] for each in session.stats().values() if each["kind"] == "engine"]


@pytest.mark.parametrize("call", ["deserialize", "create_context", "allocate", "create_stream"])
def test_an_engine_that_fails_to_load_falls_back(call, bundle, gpu, caplog):
    gpu.failures[call] = 1
    with trtsub.load(bundle) as session:
        assert ask(session, 1) and ask(session, 2)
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


def test_rtx_kernels_are_kept_for_the_next_load(bundle, gpu):
    for _ in range(2):
        trtsub.load(bundle).close()
    assert gpu.calls["load_kernels"] == 2
