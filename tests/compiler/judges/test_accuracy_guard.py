import numpy as np
import pytest

import trtsub
from tests.support import cpu_reasons, model, normal, source_ops

# The third layer takes a small difference of large values, which a low precision loses. Rounding
# its weights is enough for that, which is all that a CPU without bf16 does.
ROUGH = sum(
    share * np.roll(np.eye(16, dtype=np.float32), n, axis=1)
    for n, share in enumerate((1.003, -0.7, -0.303))
)
GRAPH = """(float[8,16] x) => (float[8,16] y) {
        a = MatMul(x, w)  b = MatMul(a, w)  s = Sin(b)  high = Add(s, offset)  c = MatMul(high, rough)  y = MatMul(c, w) }"""
PROTO = model(
    GRAPH,
    w=normal(16, 16) / 4,
    offset=np.float32(1000),
    rough=ROUGH,
)
SAMPLES = [{"x": normal(8, 16, seed=seed)} for seed in range(4)]


@pytest.mark.parametrize(
    ("backend", "precision", "checked_by"),
    [
        ("tensorrt-rtx", "fp16", "simulation"),
        ("tensorrt-rtx", "int8", "simulation"),
        ("openvino", "bf16", "engines"),
        ("openvino", "int8", "engines"),
    ],
)
def test_only_the_node_at_fault_is_raised(backend, precision, checked_by, bundle, no_gpu):
    report = trtsub.compile(
        PROTO, bundle, backend=backend, precision=precision, samples=SAMPLES, tolerance=0.05
    )
    summary = report.to_dict()
    assert (summary["engines"], summary["accuracy"]["raised"]) == (1, ["c"])
    assert summary["work_by_precision"] == {precision: 0.75, "fp32": 0.25}
    assert summary["accuracy"]["checked_by"] == checked_by
    assert ("a simulation" in str(report)) == (checked_by == "simulation")
    result = trtsub.verify(bundle, SAMPLES)
    assert (result.ok, result.tolerance) == (True, 0.05)
    assert result.outputs["y"].error == pytest.approx(summary["accuracy"]["error"], rel=0.05)


def test_it_works_across_cuts(bundle):
    report = trtsub.compile(
        PROTO,
        bundle,
        precision="fp16",
        samples=SAMPLES,
        tolerance=0.05,
        cpu_ops="Sin",
        offload="all",
    )
    assert (report.to_dict()["engines"], report.to_dict()["accuracy"]["raised"]) == (2, ["c"])


class Rough(trtsub.Converter):
    ops = ("Sin",)
    inexact = "sin x is taken for x"

    def convert(self, node, graph):
        return node.inputs[0]


def test_a_rewrite_that_breaks_the_tolerance_is_not_used(bundle):
    report = trtsub.compile(PROTO, bundle, precision="fp16", samples=SAMPLES, converters=[Rough()])
    assert "Sin" in source_ops(bundle) and not cpu_reasons(report)
    assert trtsub.verify(bundle, SAMPLES).ok


def test_a_tolerance_that_cannot_be_met_fails_the_compile_only_if_it_was_asked_for(bundle):
    class Wrong(Rough):
        inexact = ""

    options = {"precision": "fp16", "samples": SAMPLES, "converters": [Wrong()], "check": False}
    with pytest.raises(trtsub.CompileError, match=r"0\.01 cannot be met"):
        trtsub.compile(PROTO, bundle, tolerance=0.01, **options)
    reasons = cpu_reasons(trtsub.compile(PROTO, bundle, **options))
    assert all("in any precision" in each for each in reasons.values()) and reasons
    assert trtsub.verify(bundle, SAMPLES).ok


def test_a_layer_leaves_int8_for_fp16_and_only_then_for_fp32(bundle, no_gpu):
    found = []
    for offset in 30, 1000:
        proto = model(GRAPH, w=normal(16, 16) / 4, offset=np.float32(offset), rough=ROUGH)
        report = trtsub.compile(
            proto, bundle, precision="int8+fp16", samples=SAMPLES, tolerance=0.05
        )
        assert report.to_dict()["accuracy"]["raised"] == ["c"]
        found.append(report.to_dict()["work_by_precision"])
    assert found == [{"int8": 0.75, "fp16": 0.25}, {"int8": 0.75, "fp32": 0.25}]
