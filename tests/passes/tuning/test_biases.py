"""Attention reads its projections where they are, and work on constants is done once."""

import numpy as np
import onnx
import pytest

import trtsub
from tests.support import kernels, model, normal, source_ops

WEIGHTS = {
    **{f"w{name}": normal(64, 64, seed=n) / 8 for n, name in enumerate("qkvo")},
    **{f"b{name}": normal(64, seed=n) for n, name in enumerate("qkvo")},
    # One channel is as good as dead, as some of Whisper's are.
    "gain": np.float32([1e-6, *(1 + normal(63) / 4)]),
    "shift": normal(64, seed=9) / 2,
    "root": np.float32(16**-0.25),
    "zero": np.float32(0),
    "endless": np.float32(-np.inf),
    "flat": [0, 0, 64],
    "keep": np.tril(np.ones((32, 32), bool), -1),
}
NORM = "n = LayerNormalization(x, gain, shift)"
PLAIN = "p = Softmax<axis = -1>(s)"


def layer(before=NORM, softmax=PLAIN, heads=4, biases="qkv", **weights):
    orders = {"q": "0,2,1,3", "k": "0,2,3,1", "v": "0,2,1,3"}
    projections = (
        f"""m{e} = MatMul(n, w{e})  a{e} = {f"Add(m{e}, b{e})" if e in biases else f"Identity(m{e})"}
            r{e} = Reshape(a{e}, heads)  {e} = Transpose<perm = [{order}]>(r{e})"""
        for e, order in orders.items()
    )
    return model(
        f"""(float[B,32,64] x) => (float[B,32,64] y) {{ {before}  {" ".join(projections)}
            qs = Mul(q, root)  ks = Mul(k, root)  s = MatMul(qs, ks)  {softmax}  mixed = MatMul(p, v)
            back = Transpose<perm = [0,2,1,3]>(mixed)  joined = Reshape(back, flat)
            out = MatMul(joined, wo)  biased = Add(out, bo)  y = Add(biased, x) }}""",
        heads=[0, 0, heads, -1],
        **WEIGHTS | weights,
    )


def copies(found):
    return sum("ReshMove" in each["name"] and "Sum" not in each["name"] for each in found["list"])


FIXED, VARYING = [{"x": normal(2, 32, 64)}], [{"x": normal(n, 32, 64)} for n in (1, 3)]


@pytest.mark.parametrize(
    ("proto", "count"),
    [
        (layer(), 0),
        (layer("n = Relu(x)", biases="kv"), 0),
        (layer("n = Relu(x)"), 1),
    ],
    ids=["after a norm", "with no bias on the queries", "with no norm to take it"],
)
def test_attention_needs_no_copy(proto, count, tune):
    found = tune(proto, FIXED)
    assert (found["fused_attention"], copies(found)) == (1, count)


def test_a_row_that_is_all_mask_gets_no_bias_of_the_values(tune):
    guarded = "m = Where(keep, s, endless)  raw = Softmax<axis = -1>(m)  nan = IsNaN(raw)  p = Where(nan, zero, raw)"
    assert tune(layer(softmax=guarded), FIXED)["fused_attention"] == 1


def test_the_keys_keep_their_bias_under_a_cap(bundle):
    proto = layer(softmax="capped = Tanh(s)  p = Softmax<axis = -1>(capped)")
    options = {"precision": "fp16", "dims": {"B": 2}, "tolerance": np.inf, "require_full": True}
    trtsub.compile(proto, bundle, **options)
    assert trtsub.verify(bundle, FIXED).ok


def test_a_large_bias_on_the_keys_costs_no_accuracy_where_sizes_vary(tune, bundle):
    tune(layer(bk=np.full(64, 3000, "f")), VARYING, tolerance=np.inf)
    assert "Split" in source_ops(bundle)


@pytest.mark.parametrize("biases", ["", "qkv"])
def test_one_head_fuses_in_a_batch_for_all_targets(biases, bundle):
    options = {"precision": "fp16", "dims": {"B": (1, 2, 4)}, "require_full": True}
    report = trtsub.compile(layer(heads=1, biases=biases), bundle, **options)
    assert kernels(report)["fused_attention"] == 1
    assert trtsub.verify(bundle, VARYING).ok


@pytest.mark.parametrize(
    ("shape", "cause"),
    [("1,1,64,512", "Its head has 512 channels"), ("1,1,64,64", "one head and a batch of one")],
)
def test_the_warning_names_what_keeps_attention_from_fusing(shape, cause, bundle):
    proto = model(
        f"""(float[{shape}] x) => (float[{shape}] y) {{
            k = Transpose<perm = [0,1,3,2]>(x)  s = MatMul(x, k)  {PLAIN}  y = MatMul(p, x) }}"""
    )
    report = trtsub.compile(proto, bundle, precision="fp16", tolerance=np.inf, offload="all")
    assert [cause in each for each in report.to_dict()["warnings"]] == [True]


@pytest.mark.parametrize(("side", "is_folded"), [(8, True), (32, False)])
def test_a_table_is_resized_once_unless_that_makes_it_larger(side, is_folded, tune, bundle):
    """The range fixes the size that the table takes from the input."""
    proto = model(
        """(float[1,8,H,H] x) => (float[1,8,H,H] y) {
            size = Shape(x)  positions = Resize<mode = "linear">(table, , , size)  a = Add(x, positions)  y = Conv(a, w) }""",
        table=normal(1, 8, 16, 16),
        w=normal(8, 8, 1, 1) / 3,
    )
    tune(proto, [{"x": normal(1, 8, side, side)}])
    assert ("Resize" not in source_ops(bundle)) == is_folded


def test_a_weight_normalization_is_folded(tune, bundle):
    proto = model(
        """(float[1,32,50] x) => (float[1,32,48] y) {
            length = ReduceL2(direction, axes)  unit = Div(direction, length)  w = Mul(unit, gain)  y = Conv(x, w) }""",
        direction=normal(32, 32, 3),
        gain=normal(32, 1, 1),
        axes=[1, 2],
    )
    tune(proto, [{"x": normal(1, 32, 50)}])
    assert source_ops(bundle) == ["Cast", "Conv", "Cast"]
    assert (
        max(np.prod(e.dims) for e in onnx.load(bundle / "engine_0.onnx").graph.initializer) == 3072
    )


def test_a_bias_is_not_moved_into_the_next_attentions_projection(tune):
    def attention(x, n):
        orders = {"q": "0,2,1,3", "k": "0,2,3,1", "v": "0,2,1,3"}
        parts = (
            f"r{e}{n} = Reshape(p{e}{n}, heads)  {e}{n} = Transpose<perm = [{order}]>(r{e}{n})"
            for e, order in orders.items()
        )
        return f"""m{n} = MatMul({x}, w)  a{n} = Add(m{n}, b)
            pq{n}, pk{n}, pv{n} = Split<axis = -1, num_outputs = 3>(a{n})  {" ".join(parts)}
            s{n} = MatMul(q{n}, k{n})  p{n} = Softmax<axis = -1>(s{n})  o{n} = MatMul(p{n}, v{n})
            t{n} = Transpose<perm = [0,2,1,3]>(o{n})  y{n} = Reshape(t{n}, flat)"""

    proto = model(
        f"(float[2,32,64] x) => (float[2,32,64] y1) {{ {attention('x', 0)}  {attention('y0', 1)} }}",
        w=normal(64, 192) / 16,
        b=normal(192) / 2,
        heads=[2, 32, 2, 32],
        flat=[2, 32, 64],
    )
    assert tune(proto, FIXED)["fused_attention"] == 2
