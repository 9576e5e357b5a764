"""The collector, as Prometheus reads it."""

import weakref

import onnx
import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

import trtsub
from tests.dropin.test_session import OPTIONS, PROTO, ask
from trtsub.serving.metrics import Collector


@pytest.fixture
def collector():
    return Collector()


@pytest.fixture
def scrape(collector):
    """Gives each value by its counter and labels, and checks that none has gone down."""
    registry, last = CollectorRegistry(), {}
    registry.register(collector)

    def read():
        now = {}
        for family in text_string_to_metric_families(generate_latest(registry).decode()):
            for sample in family.samples:
                labels = dict(sample.labels)
                where = labels.pop("session"), labels.pop("segment"), *labels.values()
                now[family.name.removeprefix("trtsub_"), *where] = sample.value
        assert all(now[series] >= value for series, value in last.items())
        last.update(now)
        return now

    return read


@pytest.fixture
def load(bundle):
    trtsub.compile(PROTO, bundle, shapes={"x": ((1, 4), (2, 4), (4, 4))}, **OPTIONS)
    return lambda fallback="error": trtsub.load(bundle, fallback=fallback)


def test_several_sessions_each_with_a_name(collector, scrape, load):
    odd = 'modèle "2"\n'
    with load() as one, load("silent") as other:
        collector.add("one", one)
        collector.add(odd, other)
        for session, rows in (one, 1), (one, 2), (other, 3), (other, 9):
            ask(session, rows)
    found = scrape()
    assert found["engine_runs", "one", "engine_0"] == 2
    assert found["fallbacks", "one", "engine_0", "out_of_range"] == 0
    assert found["engine_runs", odd, "engine_0"] == found["cpu_runs", odd, "engine_0"] == 1
    assert found["fallbacks", odd, "engine_0", "out_of_range"] == 1
    assert found["segment_seconds", "one", "engine_0"] == one.stats()["engine_0"]["seconds"]


def test_a_session_is_not_kept_alive_and_its_successor_counts_on(collector, scrape, load):
    for total in 1, 2:
        session = load()
        for _ in range(2):
            collector.add("model", session)
        ask(session, 2)
        assert scrape()["engine_runs", "model", "engine_0"] == total
        alive = weakref.ref(session)
        del session
        assert alive() is None
        scrape()


def test_counters_rise_across_a_swap_of_bundles(collector, scrape, tmp_path):
    onnx.save(PROTO, tmp_path / "m.onnx")
    options = {"wait": True, "shapes": {"x": (2, 4)}} | OPTIONS
    with trtsub.InferenceSession(tmp_path / "m.onnx", **options) as session:
        collector.add("model", session)
        for rows in 2, 2, 100, 100, 100:
            ask(session, rows)
        scrape()
        session.wait_for_engines()
        scrape()
        ask(session, 100)
    ask(session, 2)
    found = scrape()
    assert found["engine_runs", "model", "engine_0"] == found["cpu_runs", "model", "engine_0"] == 3
    assert found["cpu_runs", "model", "onnxruntime"] == 1
    assert ("segment_seconds", "model", "onnxruntime") not in found


def test_profiles_and_seconds_that_a_warmup_takes_back(collector, scrape):
    counts = {"kind": "engine", "engine_runs": 3, "cpu_runs": 0, "fallbacks": {}}
    counts["profiles"] = {"prefill": 1, "decode": 2}

    class Counted:
        stats_source = property(lambda self: self)

        def stats(self):
            return {"engine_0": counts}

    collector.add("model", session := Counted())
    for counts["seconds"] in 2.0, 1.0, 3.0:
        found = scrape()
    assert found["segment_seconds", "model", "engine_0"] == 3.0
    assert found["profile_runs", "model", "engine_0", "decode"] == 2
    with pytest.raises(trtsub.OptionError, match="already, as 'model'"):
        collector.add("other", session)
    with pytest.raises(trtsub.OptionError, match="takes a name, then a session"):
        collector.add(session, "model")
