"""Ops with only a CUDA kernel get a standard form, for the engines and for the CPU."""

import numpy as np
import pytest

import trtsub
from tests.support import assert_same, layout, model, normal, random_feed, reference

FIRST, LAST = "Transpose<perm = [0, 3, 1, 2]>", "Transpose<perm = [0, 2, 3, 1]>"
PICTURE, TOKENS = "float[2,5,6,8]", "float[2,5,16]"
NORM = "GroupNormalization<num_groups = 2, epsilon = 0.01>"
GROUPS = "groups = 2, epsilon = 0.01"
HEADS = "com.microsoft.MultiHeadAttention<num_heads = 2>"
WEIGHTS = {"w": normal(8, 4, 3, 2), "g": normal(8), "b": normal(8, seed=1), "row": normal(16)}
WEIGHTS |= {"ohwi": WEIGHTS["w"].transpose(0, 2, 3, 1), "middle": [1, 2], "flat": [0, 0, 16]}
WINDOW = "group = 2, strides = [2, 1], pads = [1, 0, 1, 1]"


def part(name, number):
    return f"""{name}_at = Constant<value_int = {number}>()
        {name}_heads = Gather<axis = 3>(x, {name}_at)  {name} = Reshape({name}_heads, flat)"""


# The inputs, the op, and the same in ops that the CPU has.
FORMS = {
    "NhwcConv": (
        f"{PICTURE} x",
        f"y = com.microsoft.NhwcConv<{WINDOW}>(x, ohwi, b)",
        f"t = {FIRST}(x)  c = Conv<{WINDOW}>(t, w, b)  y = {LAST}(c)",
    ),
    "GroupNorm": (
        "float[2,8,5,6] x",
        f"y = com.microsoft.GroupNorm<{GROUPS}, activation = 0, channels_last = 0>(x, g, b)",
        f"y = {NORM}(x, g, b)",
    ),
    "SkipGroupNorm": (
        f"{PICTURE} x, {PICTURE} skip",
        f"""n, s = com.microsoft.SkipGroupNorm<{GROUPS}, activation = 1>(x, g, b, skip, g)
        y = Sub(n, s)""",
        f"""s = Sum(x, skip, g)  t = {FIRST}(s)  c = {NORM}(t, g, b)  gate = Sigmoid(c)
        m = Mul(c, gate)  n = {LAST}(m)  y = Sub(n, s)""",
    ),
    "SkipGroupNorm of a vector": (
        f"{PICTURE} x, float[2,8] skip",
        f"y = com.microsoft.SkipGroupNorm<{GROUPS}, activation = 0>(x, g, b, skip)",
        f"""u = Unsqueeze(skip, middle)  s = Add(x, u)  t = {FIRST}(s)  c = {NORM}(t, g, b)
        y = {LAST}(c)""",
    ),
    "BiasAdd": (
        f"{TOKENS} x, {TOKENS} skip",
        "y = com.microsoft.BiasAdd(x, row, skip)",
        "y = Sum(x, row, skip)",
    ),
    "BiasSplitGelu": (
        f"{TOKENS} x",
        "y = com.microsoft.BiasSplitGelu(x, row)",
        "s = Add(x, row)  l, r = Split<axis = 2, num_outputs = 2>(s)  e = Gelu(r)  y = Mul(l, e)",
    ),
    "packed QKV": (
        "float[2,5,2,3,8] x",
        f"y = {HEADS}(x)",
        f"{part('q', 0)} {part('k', 1)} {part('v', 2)}  y = {HEADS}(q, k, v)",
    ),
    "packed KV": (
        f"{TOKENS} q, float[2,7,2,2,8] x",
        f"y = {HEADS}(q, x)",
        f"{part('k', 0)} {part('v', 1)}  y = {HEADS}(q, k, v)",
    ),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("backend", ["tensorrt-rtx", "openvino"])
def test_it_is_one_engine(form, backend, gpu, bundle):
    inputs, *bodies = FORMS[form]
    proto, plain = (model(f"({inputs}) => (y) {{ {each} }}", 21, **WEIGHTS) for each in bodies)
    report = trtsub.compile(proto, bundle, backend=backend, require_full=True)
    if backend != "openvino":
        gpu.know(bundle)
    with trtsub.load(bundle, fallback="error") as session:
        feed = random_feed(proto)
        assert_same(session.run(None, feed), reference(plain, feed), 1e-3)
    assert len(layout(report)) == 1


def test_a_request_out_of_range_is_answered_by_the_cpu(bundle):
    _, *bodies = FORMS["NhwcConv"]
    proto, plain = (model(f"(float[n,5,6,8] x) => (y) {{ {e} }}", 21, **WEIGHTS) for e in bodies)
    trtsub.compile(proto, bundle, backend="openvino", dims={"n": (1, 1, 2)})
    with trtsub.load(bundle, fallback="silent") as session:
        feed = {"x": np.ones((3, 5, 6, 8), "f")}
        assert_same(session.run(None, feed), reference(plain, feed))
        assert session.stats()["engine_0"]["cpu_runs"] == 1
