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
