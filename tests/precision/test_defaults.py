"""With no tolerance given, a bundle passes its own `verify`."""

import numpy as np
import onnx
import pytest

import trtsub
from tests.support import cpu_reasons, model, normal, source_ops

W = normal(32, 32) / 6
# The second layer takes the difference of two large numbers.
CANCELLING = model(
    "(float[4,32] x) => (float[4,32] y) { a = Gemm(x, w, large)  b = Sub(a, large)  c = Relu(b)  y = MatMul(c, w) }",
    w=W,
    large=np.full(32, 500, np.float32),
)
HALF = model(
    "(float16[4,32] x) => (float16[4,32] y) { a = MatMul(x, w)  b = Tanh(a)  y = MatMul(b, w) }",
    w=W.astype(np.float16),
)


def compiled(proto, bundle, **options):
    report = trtsub.compile(proto, bundle, offload="all", target="8.9", **options)
    assert not cpu_reasons(report)
    return report.to_dict()


def narrow_nodes(bundle):
    nodes = onnx.load(bundle / "engine_0.onnx").graph.node
    return {n.name for n in nodes if n.op_type != "Cast" and "float16" in n.output[0]}


@pytest.mark.parametrize("samples", [None, [{"x": normal(4, 32)}]])
def test_the_guard_is_on_until_it_is_turned_off(samples, bundle):
    accuracy = compiled(CANCELLING, bundle, precision="fp16", samples=samples)["accuracy"]
    assert "a" in accuracy["raised"] and accuracy["made_up"] == (samples is None)
    assert "y" in narrow_nodes(bundle) and trtsub.verify(bundle, samples).ok
    off = compiled(CANCELLING, bundle, precision="fp16", samples=samples, tolerance=np.inf)
    assert off["accuracy"] is None and not trtsub.verify(bundle, samples, tolerance=0.01).ok


def test_angles_stay_wide_whatever_the_samples_show(bundle):
    proto = model(
        """(int64[4,1] at, float[4,32] x) => (float[4,32] y) {
            place = Cast<to = 1>(at)  angle = MatMul(place, rates)  turn = Cos(angle)
            q = MatMul(x, w)  y = Mul(q, turn) }""",
        w=W,
        rates=np.float32([0.9 ** np.arange(32)]),
    )
    near, far = ({"at": np.arange(4)[:, None] + n, "x": normal(4, 32)} for n in (0, 3001))
    compiled(proto, bundle, precision="fp16", samples=[near])
    assert "q" in narrow_nodes(bundle) and trtsub.verify(bundle, [far]).ok


def test_a_layer_that_only_feeds_a_threshold_is_lowered(bundle):
    proto = model(
        "(float[4,32] x) => (bool[4,32] y) { s = MatMul(x, w)  y = Greater(s, least) }",
        w=W,
        least=np.float32(0.5),
    )
    compiled(proto, bundle, precision="fp16")
    assert "s" in narrow_nodes(bundle)


def test_a_model_in_fp16_is_headed_so(bundle):
    summary = compiled(HALF, bundle)
    assert "fp16" in str(trtsub.explain(bundle)).splitlines()[0]
    assert summary["work_by_precision"] == {"fp16": 1}


@pytest.mark.parametrize(
    ("precision", "work"), [("int8+fp16", "int8"), ("fp8+fp16", "fp8"), ("bf16", "bf16")]
)
def test_a_precision_is_applied_to_a_model_in_fp16(precision, work, bundle):
    samples = [{"x": normal(4, 32, dtype=np.float16)}]
    summary = compiled(HALF, bundle, precision=precision, samples=samples)
    assert summary["work_by_precision"] == {work: 1}
    assert trtsub.verify(bundle, samples).ok


def test_black_ops_are_applied_to_a_model_in_fp16(bundle):
    summary = compiled(HALF, bundle, precision="fp16", black_ops="MatMul")
    assert summary["work_by_precision"] == {"fp32": 1} and "Cast" in source_ops(bundle)


def test_made_up_requests_include_smooth_ones(bundle):
    """Neighbouring values of a smooth signal cancel in a difference, and those of noise do not."""
    proto = model(
        "(float[1,1,40000] x) => (float[1,1,39999] y) { y = Conv(x, w) }",
        w=np.float32([[[1, -1]]]),
    )
    assert compiled(proto, bundle, precision="fp16")["accuracy"]["raised"] == ["y"]
    assert trtsub.verify(bundle, [{"x": np.sin(np.arange(40000, dtype="f") / 300)[None, None]}]).ok


def test_an_output_that_stays_silent_is_tried_on_a_loud_request(bundle):
    proto = model(
        "(float[512,32] x) => (float[512,32] y) { a = MatMul(x, w)  b = Sub(a, far)  y = Sigmoid(b) }",
        w=W * 30,
        far=np.float32(180),
    )
    assert compiled(proto, bundle, precision="fp16", tolerance=0.01)["accuracy"]["raised"] == ["a"]


def test_a_tolerance_near_the_models_own_noise_is_still_met(bundle):
    """In fp16, no output can be compared at this tolerance. In fp32, it matches exactly."""
    proto = model(
        """(float[4,32] x) => (float[4,32] y) {
            p = MatMul(x, w)  a = MatMul(p, w)  b = Add(a, large)  c = Sub(b, larger)  y = MatMul(c, w) }""",
        w=W,
        large=np.full(32, 300, np.float32),
        larger=np.full(32, 300.1, np.float32),
    )
    samples = [{"x": normal(4, 32)}]
    assert compiled(proto, bundle, precision="fp16", samples=samples, tolerance=3e-4)["accuracy"]
    assert trtsub.verify(bundle, samples).ok
