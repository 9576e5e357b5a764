"""Mixtures of experts: their forms, and what they cost."""

import numpy as np
import pytest

import trtsub
from tests.converters.schema_examples import steps
from tests.support import IS_RECENT_ONNX_RUNTIME, assert_same, cpu_reasons, model, normal

pytestmark = pytest.mark.skipif(not IS_RECENT_ONNX_RUNTIME, reason="ONNX Runtime lacks these ops")
SWIGLU = 'k = 2, activation_type = "swiglu", swiglu_fusion = 1'


def experts(op, count=4, width=32, **weights):
    return model(
        f"""(float[n,{width}] x) => (float[n,{width}] y) {{
            scores = MatMul(x, router)  mixed = com.microsoft.{op}  y = Add(x, mixed) }}""",
        router=normal(width, count),
        **weights,
    )


def quantized(first=(4, 64, 16), last=(4, 32, 16)):
    weights = {"a": steps(*first, most=256), "b": steps(*last, most=256)}
    scales = {"of_a": normal(4, 64, 2) / 16, "of_b": normal(4, 32, 2) / 16}
    op = f"QMoE<{SWIGLU}, block_size = 16>(x, scores, a, of_a, , b, of_b)"
    return experts(op, **weights, **scales)


def test_quantized_experts_are_one_engine(wholly):
    feeds = [{"x": normal(n, 32)} for n in (1, 7)]
    wholly(quantized(), "MixtureOfExperts", feeds, dims={"n": (1, 1, 8)}, within=1e-3)


def test_quantized_experts_on_openvino(bundle):
    trtsub.compile(
        quantized(), bundle, backend="openvino", dims={"n": (1, 1, 8)}, require_full=True
    )
    assert trtsub.verify(bundle).ok


def test_weights_that_are_shuffled_for_cuda_are_refused(bundle):
    with pytest.raises(trtsub.ModelError, match="qmoe_weights_prepacked=0"):
        trtsub.compile(quantized(first=(4, 32, 32)), bundle, dims={"n": 1})


def test_a_separate_third_weight(bundle):
    w = {name: normal(4, 32, 32, seed=n) / 4 for n, name in enumerate("abc")}
    proto = experts(
        'MoE<k = 1, activation_type = "silu", normalize_routing_weights = 1>(x, scores, a, , b, , c)',
        **w,
    )
    x = normal(5, 32)
    a, b, c = (each[(x @ normal(32, 4)).argmax(1)] for each in w.values())
    gate, up = (np.einsum("noi,ni->no", each, x) for each in (a, c))
    expected = x + np.einsum("noi,ni->no", b, gate / (1 + np.exp(-gate)) * up)
    trtsub.compile(proto, bundle, backend="openvino", dims={"n": 5}, require_full=True)
    with trtsub.load(bundle, fallback="error") as session:
        assert_same(session.run(None, {"x": x}), [expected], 1e-3)


@pytest.mark.parametrize(
    ("backend", "tokens", "is_cut"),
    [("openvino", 1, False), ("openvino", 256, True), ("tensorrt-rtx", 256, False)],
)
def test_the_multiplied_work_is_weighed_and_reported(backend, tokens, is_cut):
    weights = {"a": normal(16, 256, 128), "b": normal(16, 128, 128)}
    proto = experts(f"MoE<{SWIGLU}>(x, scores, a, , b)", 16, 128, **weights)
    report = trtsub.explain(proto, backend=backend, dims={"n": (1, tokens, 256)})
    assert ("would do 8 times its work" in cpu_reasons(report).get("mixed", "")) == is_cut
    has_a_warning = any("8 times what is counted" in e for e in report.to_dict()["warnings"])
    assert has_a_warning == (tokens > 1 and not is_cut)
