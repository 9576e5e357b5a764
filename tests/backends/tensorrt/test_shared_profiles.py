"""Concurrent requests have a context each, on one profile. TensorRT may refuse that."""

import pytest

import trtsub
from tests import standin
from tests.support import assert_same, model, random_feed, reference, runs

PROTO = model("(float[N] x) => (float[N] y) { y = Relu(x) }")
PROFILES = {"short": {"dims": {"N": (1, 4)}}, "long": {"dims": {"N": (5, 9)}}}


@pytest.mark.parametrize("rtx", [True, False])
@pytest.mark.parametrize(("shares", "copies"), [(True, 1), (False, 3)])
def test_each_lane_is_served_whether_or_not_it_may_share(
    rtx, shares, copies, bundle, monkeypatch, caplog
):
    trtsub.compile(PROTO, bundle, profiles=PROFILES, check=False)
    gpu = standin.install(monkeypatch, rtx)
    gpu.know(bundle)
    gpu.shares_profiles = shares
    with trtsub.load(bundle, fallback="error", concurrency=3, cuda_graphs=True) as session:
        assert session.warmup() == []
        for feed in (random_feed(PROTO, N=size) for size in (3, 3, 3, 7, 7, 7, 2)):
            assert_same(session.run(None, feed), reference(PROTO, feed))
    assert (runs(session), gpu.calls["deserialize"]) == ({"engine_0": (7, 0)}, copies)
    assert ("its own copy of the engine" in caplog.text, gpu.leaks) == (not shares, [])
