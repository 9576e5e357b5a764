"""What the real builder's plans sum in, and which weights they hold."""

import numpy as np
import pytest

import trtsub
from tests.support import model, normal

SOFTMAX = "p = Softmax<axis = -1>(s)"
GUARDED = (
    "m = Add(s, mask)  raw = Softmax<axis = -1>(m)  nan = IsNaN(raw)  p = Where(nan, zero, raw)"
)


@pytest.mark.parametrize("softmax", [SOFTMAX, GUARDED], ids=["Softmax in fp32", "Softmax in fp16"])
def test_fused_attention_sums_in_fp32(softmax, tune, bundle):
    proto = model(
        f"""(float[1,4,64,32] q, float[1,4,32,64] k, float[1,4,64,32] v, float[1,1,64,64] mask) => (float[1,4,64,32] y) {{
            s = MatMul(q, k)  {softmax}  y = MatMul(p, v) }}""",
        zero=np.float32(0),
    )
    feed = {"q": normal(1, 4, 64, 32) / 6, "k": normal(1, 4, 32, 64), "v": normal(1, 4, 64, 32)}
    assert tune(proto, [feed | {"mask": normal(1, 1, 64, 64)}])["fused_attention"] == 1
    plan = (bundle / "engine_0.plan").read_bytes()
    assert (b"hmma_fp32_traits" in plan, b"hmma_fp16_traits" in plan) == (True, False)


@pytest.mark.parametrize(
    ("middle", "shape", "kernel"),
    [
        ("m = MatMul(a, w1)  b = Identity(m)", [64, 256], ()),
        ("m = MatMul(a, w1)  t = Transpose(m)  b = Reshape(t, back)", [64, 256], ()),
        ("m = Conv(a, w1)  b = Identity(m)", [1, 256, 8, 8], (1, 1)),
        ("m = Conv(a, w1, bias)  b = Identity(m)", [1, 256, 8, 8], (1, 1)),
        ("m = ConvTranspose(a, w1)  b = Identity(m)", [1, 256, 8, 8], (1, 1)),
    ],
)
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_layer_in_fp32_keeps_its_weights(middle, shape, kernel, precision, bundle):
    op, matrix = "Conv" if kernel else "MatMul", normal(256, 256, seed=1) / 16
    proto = model(
        f"(float{shape} x) => (float{shape} y) {{ a = {op}(x, w0)  {middle}  y = {op}(b, w0) }}",
        w0=normal(256, 256, *kernel) / 16,
        w1=matrix.reshape(256, 256, *kernel),
        bias=normal(256),
        back=shape,
    )
    options = {"precision": precision, "fp32_nodes": "m", "target": "8.9", "require_full": True}
    report = trtsub.compile(proto, bundle, **options).to_dict()
    assert report["work_by_precision"]["fp32"] == pytest.approx(1 / 3)
    plan = (bundle / "engine_0.plan").read_bytes()
    assert any(each[0, :8].tobytes() in plan for each in (matrix, matrix.T))


@pytest.mark.parametrize(("error", "has_fp32_sums"), [(0, False), (0.03, True)])
def test_the_guard_tries_fp32_sums_before_it_raises_a_layer(error, has_fp32_sums, machine, bundle):
    machine(fp16_sums=error)
    proto = model(
        "(float[64,64] x) => (float[64,64] y) { a = MatMul(x, w)  y = MatMul(a, w) }",
        w=normal(64, 64) / 8,
    )
    report = trtsub.compile(proto, bundle, precision="fp16", check=False, offload="all").to_dict()
    assert (report["accuracy"]["has_fp32_sums"], report["accuracy"]["raised"]) == (
        has_fp32_sums,
        [],
    )
    assert report["work_by_precision"] == {"fp16": 1}
    assert (b"accumulation_type=2" in (bundle / "engine_0.plan").read_bytes()) == has_fp32_sums


def test_two_attentions_may_share_their_scores(bundle):
    proto = model(
        """(float16[2,16,32] q, float16[2,32,16] k, float16[2,16,32] v) => (float16[2,16,32] y, float16[2,16,32] z) {
            s = MatMul(q, k)  p = Softmax<axis = -1>(s)  r = Softmax<axis = 1>(s)
            y = MatMul(p, v)  z = MatMul(r, v) }"""
    )
    report = trtsub.compile(proto, bundle, require_full=True)
    assert not [each for each in report.to_dict()["warnings"] if "undone" in each]
