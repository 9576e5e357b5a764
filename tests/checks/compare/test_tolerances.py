"""A tolerance for each output, and a metric, on a detector whose rows swap places in fp16."""

import numpy as np
import pytest

import trtsub
from tests.support import cpu_reasons, model, normal
from trtsub.errors import OptionError

FEEDS = [{"x": normal(400, 16, seed=seed)} for seed in range(2)]


def detector(tail="", outputs="float[200, 16] boxes, int64[200] labels, float[200] scores"):
    text = f"""(float[400, 16] x) => ({outputs}) {{
        h = MatMul(x, w) s = MatMul(h, v) flat = Squeeze(s)
        scores, labels = TopK(flat, k) boxes = Gather(h, labels) {tail}
    }}"""
    return model(text, w=normal(16, 16), v=normal(16, 1), k=[200])


def in_label_order(outputs, reference):
    got, wanted = (each["boxes"][np.argsort(each["labels"])] for each in (outputs, reference))
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


def compiled(proto, bundle, **options):
    report = trtsub.compile(proto, bundle, precision="fp16", offload="all", **options)
    assert not cpu_reasons(report)
    return report.to_dict()


def test_swapped_rows_pass_as_they_are_by_a_metric_or_by_their_own_tolerance(tmp_path):
    compiled(detector(), tmp_path / "b")
    plain = trtsub.verify(tmp_path / "b", FEEDS)
    assert plain.ok and "rows matched" in plain.outputs["boxes"].note
    by_metric = trtsub.verify(tmp_path / "b", FEEDS, metric=in_label_order)
    assert by_metric.ok and 0 < by_metric.outputs["boxes"].error < 0.01
    assert not trtsub.verify(tmp_path / "b", FEEDS, metric=in_label_order, tolerance=1e-6).ok
    loose = {"labels": 0.3, "box*": 0.8}
    assert trtsub.verify(tmp_path / "b", FEEDS, tolerance={"*": 0.01, **loose}).ok
    strict = trtsub.verify(tmp_path / "b", FEEDS, tolerance={"*": 1e-7, **loose}, atol=0)
    assert [name for name, e in strict.outputs.items() if e.status == "failed"] == ["scores"]


@pytest.mark.parametrize(
    "options",
    [{}, {"metric": in_label_order}, {"tolerance": ["0.01", "labels=0.3", " boxes = 0.8"]}],
)
def test_the_guard_raises_nothing_for_swapped_rows(tmp_path, options):
    accuracy = compiled(detector(), tmp_path / "b", samples=FEEDS, **options)["accuracy"]
    assert not accuracy["raised"] and 0 < accuracy["error"] <= accuracy["tolerance"]
    assert accuracy["by_metric"] == ("metric" in options)
    assert trtsub.verify(tmp_path / "b", FEEDS, metric=options.get("metric")).ok
    one_more = {"tolerance": {"scores": 0.02}, "metric": options.get("metric")}
    assert trtsub.verify(tmp_path / "b", FEEDS, **one_more).ok


def test_a_metric_cannot_change_what_is_compared(tmp_path):
    def erasing(outputs, reference):
        outputs["labels"][:] = reference["labels"][:] = 0
        return 0

    options = {"metric": erasing, "tolerance": {"labels": 1e-3}, "samples": FEEDS}
    assert compiled(detector(), tmp_path / "b", **options)["accuracy"]["raised"]


def test_an_inner_swap_does_not_fail_matching_outputs(tmp_path):
    proto = detector("y = ReduceSumSquare<keepdims = 0>(boxes)", "float y")
    trtsub.compile(proto, tmp_path / "b", precision="fp16", offload="all", cpu_nodes="y")
    result = trtsub.verify(tmp_path / "b", FEEDS)
    assert result.ok and "rows matched" in result.segments["engine_0"]["boxes"].note


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tolerance": {"lables": 0.1}}, "matches no output.*labels"),
        ({"tolerance": {"labels": "a lot"}}, "must be a number"),
        ({"tolerance": "=0.9"}, "OUTPUT=NUMBER"),
        ({"metric": lambda outputs, reference: False}, "where 0 is best"),
        ({"metric": lambda outputs, reference: -1}, "where 0 is best"),
        ({"metric": "iou"}, "is a function"),
        ({"metric": lambda outputs, reference: outputs["masks"]}, "metric.*KeyError"),
    ],
)
def test_a_mistake_is_named(tmp_path, options, message):
    with pytest.raises(OptionError, match=message):
        trtsub.compile(detector(), tmp_path / "b", samples=FEEDS, **options)
