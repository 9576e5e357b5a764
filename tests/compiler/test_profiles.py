import json

import numpy as np
import pytest

import trtsub
from tests import standin
from tests.support import assert_same, layout, model, normal, random_feed, reference, segments
from trtsub.bundle.reading import read_manifest

STEP = model(
    """(float[B,S,4] x, float[B,P,4] past) => (float[B,T,4] y) {
        new = MatMul(x, w)  all = Concat<axis = 1>(past, new)  c = Cos(all)  y = Exp(c) }""",
    w=normal(4, 4),
)
OPTIONS = {
    "dims": {"B": (1, 2), "P": 0},
    "profiles": {
        "prefill": {"dims": {"S": (2, 8, 16)}},
        "decode": {"dims": {"S": 1, "P": (20, 24, 32)}},
    },
    "cpu_ops": "Cos",
    "offload": "all",
}
FEEDS = [random_feed(STEP, B=2, S=s, P=p) for s, p in ((5, 0), (1, 20), (1, 32), (16, 0), (1, 21))]


def assert_served(bundle):
    with trtsub.load(bundle, fallback="error") as session:
        for feed in FEEDS:
            assert_same(session.run(None, feed), reference(STEP, feed))
        with pytest.raises(trtsub.EngineError, match="in profile 'decode'"):
            session.run(None, random_feed(STEP, B=1, S=4, P=24))
    for engine in "engine_0", "engine_1":
        assert session.stats()[engine]["profiles"] == {"prefill": 2, "decode": 3}
    verified = trtsub.verify(bundle)
    assert (verified.ok, verified.requests, verified.fallbacks) == (True, 2, {})


@pytest.mark.parametrize("rtx", [True, False])
def test_each_engine_has_both_profiles_and_keeps_them_in_a_rebuild(rtx, bundle, monkeypatch):
    report = trtsub.compile(STEP, bundle, **OPTIONS)
    assert layout(report) == ["engine: new all", "cpu: c", "engine: y"]
    assert "Profile decode" in str(report)
    trtsub.rebuild(bundle, target="8.9")
    gpu = standin.install(monkeypatch, rtx)
    gpu.know(bundle)
    built = next(each["profiles"] for each in gpu.plans.values() if "c" in each["shapes"])
    assert [each["shapes"]["c"] for each in built] == [
        [[1, 2, 4], [2, 8, 4], [2, 16, 4]],
        [[1, 21, 4], [2, 25, 4], [2, 33, 4]],
    ]
    assert_served(bundle)


def test_openvino_builds_for_the_span_and_is_checked_in_each_profile(bundle):
    for report in (
        trtsub.compile(STEP, bundle, backend="openvino", **OPTIONS),
        trtsub.rebuild(bundle),
    ):
        checks = [each["checked"] for each in segments(report) if each["engine"]]
        assert [(each["by"], each["requests"] >= 2) for each in checks] == [("engine", True)] * 2
    assert_served(bundle)
    points = read_manifest(bundle).opt_points_by_profile
    assert [each["past", "shape"] for each in points.values()] == [[2, 0, 4], [2, 24, 4]]


def test_a_fault_in_only_the_last_profile_is_found(bundle):
    class FirstEight(trtsub.Converter):
        ops = ("Det",)

        def convert(self, node, graph):
            return graph.op("Slice", graph.op("Squeeze", node.inputs[0], [-2, -1]), [0], [8])

    proto = model("(float[N,1,1] x) => (float[N] y) { y = Det(x) }")
    profiles = {"few": {"dims": {"N": (1, 8)}}, "many": {"dims": {"N": 30}}}
    options = {"backend": "openvino", "converters": [FirstEight()], "profiles": profiles}
    report = trtsub.compile(proto, bundle, **options)
    assert layout(report) == ["cpu: y"]
    assert "FirstEight gives wrong results" in report.to_dict()["alerts"][0]


def test_values_and_samples_of_a_profile(offload):
    proto = model("(float[1] x, int64[1] size) => (float[N] y) { y = Expand(x, size) }")
    feeds = [{"x": normal(1), "size": np.array([count])} for count in (9, 2)]
    profiles = {"a": {}, "again": {}, "b": {"shape_values": {"size": 9}}}
    report = offload(proto, feeds, shape_values={"size": (1, 2, 3)}, profiles=profiles)
    found = segments(report)[0]["engine"]["profiles"]
    assert {name: each["values"] for name, each in found.items()} == {
        "a": {"size": [[1], [2], [3]]},
        "b": {"size": [[9]] * 3},
    }
    sampled = {"a": {"samples": feeds[:1]}, "b": {"samples": feeds[1:]}}
    assert (
        offload(proto, feeds, profiles=sampled, tolerance=0.1).to_dict()["accuracy"]["samples"] == 2
    )


def test_dimensions_are_equal_only_if_they_are_in_every_profile(offload):
    proto = model("(float[N] x, float[N] z) => (float[N] y) { y = Add(x, z) }")
    profiles = {"same": {}, "spread": {"shapes": {"z": (1,)}, "dims": {"N": 4}}}
    feeds = [{"x": normal(4), "z": normal(1)}]
    report = offload(proto, feeds, shapes={"*": ((1,), (2,), (4,))}, profiles=profiles)
    engine = segments(report)[0]["engine"]
    assert engine["equal"] == []
    assert engine["profiles"]["spread"]["shapes"] == {"x": [[4]] * 3, "z": [[1]] * 3}


def test_the_cache_tells_profiles_of_one_span_apart(bundle, gpu):
    proto = model("(float[N] x) => (float[N] y) { y = Relu(x) }")
    for least in 5, 7:
        profiles = {"a": {"dims": {"N": (1, 2)}}, "b": {"dims": {"N": (least, 9)}}}
        trtsub.compile(proto, bundle, profiles=profiles)
        gpu.know(bundle)
    assert [each["profiles"][1]["shapes"]["x"][0] for each in gpu.plans.values()] == [[5], [7]]


@pytest.mark.parametrize(
    ("profiles", "cause"),
    [
        (["decode"], "maps names to ranges"),
        ({"decode": {"dim": {}}}, "Did you mean 'dims'"),
        ({"decode": {"dims": {"s": 1}}}, "profiles.decode: dims names 's'"),
        ({"decode": {"dims": {"S": 1}}}, "profiles.decode: .*\n.*--dim B="),
    ],
)
def test_bad_profiles(profiles, cause):
    with pytest.raises(trtsub.OptionError, match=cause):
        trtsub.explain(STEP, profiles=profiles)


def test_a_profile_that_lacks_an_input_does_not_load(bundle):
    trtsub.compile(STEP, bundle, backend="openvino", check=False, **OPTIONS)
    manifest = json.loads((bundle / "manifest.json").read_bytes())
    del manifest["program"]["segments"][0]["engine"]["profiles"]["decode"]["shapes"]["x"]
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(trtsub.BundleError, match="profile 'decode' different tensors"):
        trtsub.load(bundle)
