"""A model that amplifies rounding is compared up to that point, and again from there on."""

import numpy as np
import pytest

import trtsub
from tests.support import cpu_reasons, layout, model, normal

VOCODER = model(
    """(float[4096,8] x) => (float[4096,8] y) {
        pitch = MatMul(x, w)  turns = Abs(pitch)  sum = CumSum(turns, axis)  angle = Mul(sum, rate)
        wave = Sin(angle)  mixed = MatMul(wave, w)  y = Tanh(mixed) }""",
    w=normal(8, 8),
    axis=0,
    rate=np.float32(300),
)
OPTIONS = {"backend": "openvino", "offload": "all"}


def test_it_gets_a_real_verdict(bundle):
    report = trtsub.compile(VOCODER, bundle, **OPTIONS)
    assert layout(report) == ["engine: pitch turns sum angle wave", "engine: mixed y"]
    result = trtsub.verify(bundle)
    assert result.ok
    assert result.outputs["y"].status == result.segments["engine_0"]["angle"].status == "passed"


@pytest.mark.parametrize(("op", "node"), [("Abs", "turns"), ("Tanh", "y")])
def test_a_fault_on_either_side_is_found(op, node, bundle):
    class Negating(trtsub.Converter):
        ops = (op,)

        def convert(self, node, graph):
            return graph.op("Neg", graph.op(op, node.inputs[0]))

    trtsub.compile(VOCODER, bundle, converters=[Negating()], check=False, **OPTIONS)
    assert not trtsub.verify(bundle).ok
    report = trtsub.compile(VOCODER, bundle, converters=[Negating()], **OPTIONS)
    assert trtsub.verify(bundle).ok and node not in cpu_reasons(report)
    assert any("Negating" in alert for alert in report.to_dict()["alerts"])


def test_positions_are_exact_and_need_no_cut(bundle):
    proto = model(
        "(float[64,8] mask) => (float[64,8] y) { sum = CumSum(mask, axis)  wave = Sin(sum)  y = MatMul(wave, w) }",
        w=normal(8, 8),
        axis=0,
    )
    assert layout(trtsub.compile(proto, bundle, **OPTIONS)) == ["engine: sum wave y"]


def test_what_follows_nms_goes_on_from_the_references_picks(bundle):
    """In fp16 these scores are all equal, so other boxes win, and each suppresses its neighbours."""
    proto = model(
        """(float[1,1,512] x) => (float[?,4] y) {
            scores = MatMul(x, w)  kept = NonMaxSuppression(boxes, scores, most, overlap)
            rows = Gather<axis = 1>(kept, two)  found = Gather(table, rows)  y = MatMul(found, v) }""",
        w=1 / 512 + normal(512, 999) * 1e-6,
        boxes=np.float32([[[0, n, 1, n + 3] for n in range(999)]]),
        most=[4],
        overlap=np.float32([0.3]),
        two=2,
        table=normal(999, 8),
        v=normal(8, 4),
    )
    samples = [{"x": abs(normal(1, 1, 512))}]
    report = trtsub.compile(proto, bundle, precision="fp16", offload="all", samples=samples)
    assert list(cpu_reasons(report)) == ["kept"] and not report.to_dict()["accuracy"]["raised"]
    found = trtsub.verify(bundle, samples).outputs["y"]
    assert found.status == "passed" and "picks of NMS" in found.note
