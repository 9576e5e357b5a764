"""The rewrites around normalizations, activations and convolutions."""

import numpy as np
import pytest

import trtsub
from tests.support import kernels, model, normal, source_ops
from trtsub.backends import protocol, worker
from trtsub.passes.tuning import convolutions

TOKENS = [{"x": normal(1, 2, 64)}, {"x": normal(3, 9, 64)}]
PICTURES = [{"x": normal(1, 16, 4, 4)}, {"x": normal(2, 16, 9, 12)}]


def test_a_spelled_out_layer_norm_leaves_the_shortcut_in_16_bits(tune, bundle):
    proto = model(
        """(float[B,S,64] x) => (float[B,S,64] y) {
            a = MatMul(x, w)  mean = ReduceMean<axes = [-1]>(a)  c = Sub(a, mean)  square = Pow(c, two)
            variance = ReduceMean<axes = [-1]>(square)  safe = Add(variance, tiny)  root = Sqrt(safe)
            unit = Div(c, root)  scaled = Mul(unit, gamma)  n = Add(scaled, gamma)  b = MatMul(n, w)  y = Add(b, n) }""",
        11,
        w=normal(64, 64) * 40,
        two=np.float32(2),
        tiny=np.float32(1e-12),
        gamma=normal(64),
    )
    tune(proto, TOKENS)
    assert source_ops(bundle) == ["Cast", "MatMul", "LayerNormalization", "MatMul", "Add", "Cast"]


def test_gelu_fuses_with_its_product_and_survives_a_cube_that_overflows(tune):
    proto = model(
        """(float[B,S,64] x) => (float[B,S,64] y) {
            m = MatMul(x, w)  a = Add(m, b)  halved = Mul(a, half)  cube = Pow(a, three)  small = Mul(cube, c)  sum = Add(a, small)
            inner = Mul(sum, d)  t = Tanh(inner)  gate = Add(t, one)  g = Mul(halved, gate)  y = MatMul(g, w) }""",
        w=normal(64, 64) * 4,
        b=normal(64),
        **{
            n: np.float32(v)
            for n, v in {"half": 0.5, "three": 3, "c": 0.044715, "d": 0.79788, "one": 1}.items()
        },
    )
    assert any({"m", "t"} <= set(each["nodes"]) for each in tune(proto, TOKENS)["list"])


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
def test_scales_and_shifts_go_into_the_weights(op, wholly, bundle):
    proto = model(
        f"""(float[N,16,H,W] x) => (float[N,16,H,W] y) {{
            c = {op}(x, w)  n = BatchNormalization(c, b, b, b, variance)  s = Mul(factor, n)  t = Add(s, terms)  y = Add(t, columns) }}""",
        w=normal(16, 16, 1, 1),
        b=normal(16),
        variance=np.abs(normal(16)) + 1,
        factor=np.float32([-0.7]),
        terms=normal(16, 1, 1),
        columns=normal(1, 1, 4, 1),
    )
    wholly(proto, feeds=PICTURES[:1], shapes={"x": (1, 16, 4, 4)})
    assert source_ops(bundle) == [op, "Add"]


def test_a_global_mean_takes_one_kernel(tune):
    proto = model(
        """(float[N,16,H,W] x) => (float[N,16,H,W] y) {
            c = Conv<pads = [1,1,1,1]>(x, w)  g = GlobalAveragePool(c)  e = Conv(g, point)  h = HardSigmoid(e)  y = Mul(c, h) }""",
        w=normal(16, 16, 3, 3) / 12,
        point=normal(16, 16, 1, 1),
    )
    kinds = [each["kind"] for each in tune(proto, PICTURES)["list"]]
    assert kinds[1:4] == ["convolution", "kgen", "convolution"]


@pytest.mark.parametrize(
    ("target", "is_idle"),
    [
        ("t = Shape(x)", True),
        ("n = Shape<end = 1>(x)  t = Concat<axis = 0>(n, rest)", True),
        ("s = Shape(x)  n = Slice(s, one, none, , back)  t = Concat<axis = 0>(n, width)", False),
        # Equal at min, opt and max, but not between them.
        ("n = Shape<start = 1, end = 2>(x)  t = Concat<axis = 0>(n, rest)", False),
    ],
)
def test_a_reshape_goes_only_if_it_does_nothing_in_the_whole_range(target, is_idle, wholly, bundle):
    proto = model(
        f"(float[B,S,64] x) => (float[P,Q,64] y) {{ a = Relu(x)  {target}  r = Reshape(a, t)  y = Neg(r) }}",
        rest=[-1, 64],
        one=[1],
        none=[-9],
        back=[-1],
        width=[64],
    )
    wholly(proto, feeds=TOKENS, shapes={"x": ((1, 1, 64), (4, 4, 64), (9, 9, 64))})
    assert ("Reshape" not in source_ops(bundle)) == is_idle


@pytest.mark.parametrize("raises", [False, True])
def test_a_rewrite_that_fails_is_undone(raises, bundle, monkeypatch):
    attempt = worker.Worker.attempt

    def refusing(self, job):
        return (
            protocol.Outcome("no such kernel")
            if b"folded_scales" in job.model
            else attempt(self, job)
        )

    if raises:
        monkeypatch.setattr(convolutions, "_affine", None)
    else:
        monkeypatch.setattr(worker.Worker, "attempt", refusing)
    proto = model(
        "(float[N,16,H,W] x) => (float[N,16,H,W] y) { c = Conv(x, w)  s = Mul(c, half)  t = Shape(s)  y = Reshape(s, t) }",
        w=normal(16, 16, 1, 1),
        half=np.float32(0.5),
    )
    report = trtsub.compile(proto, bundle, precision="fp16", samples=PICTURES, cache_dir=False)
    (warning,) = report.to_dict()["warnings"]
    assert "folded_scales is undone" in warning
    assert source_ops(bundle) == ["Cast", "Conv", "Mul", "Identity", "Cast"]
    assert kernels(report)["count"]
