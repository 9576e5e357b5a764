"""A layer's queries, keys and values take one product and one move, however they are written."""

import numpy as np
import onnx
import pytest

import trtsub
from tests.support import kernels, model, normal, segments, source_ops

WEIGHTS = {
    **{f"w{name}": normal(64, 64, seed=n) / 8 for n, name in enumerate("qkv")},
    **{f"b{name}": normal(64, seed=n) for n, name in enumerate("qkv")},
    "narrow": normal(64, 32) / 8,
    "slim": normal(64, 32, seed=1) / 8,
    "w": normal(64, 192) / 8,
    "b": normal(192),
    "scale": np.float32(0.25),
    "fifth": np.full((1,) * 5, 0.5, np.float32),
    "by_head": [-1, 16],
    "in_three": [3, 4, 16],
    "interleaved": [4, 3, 16],
    "rows": [-1, 64],
    "twice": [2, 1, 1],
    "repeated": [0, 4, -1, 16],
    "angles": normal(1, 1, 1, 16),
    **{f"i{n}": [n] for n in (0, 1, 2, 3, 8, 16, 64, 128, 192)},
    **{f"at{n}": np.int64(n) for n in range(3)},
}
SWAP = "Transpose<perm = [0,2,1,3]>"


def heads(source, name):
    return f"{name}r = Reshape({source}, target)  {name} = {SWAP}({name}r) "


def each(line):
    return " ".join(
        line.format(n=n, name=name, start=64 * n, end=64 * n + 64) for n, name in enumerate("qkv")
    )


def rotated(name):
    return f"""{name}1 = Slice({name}0, i0, i8, i3)  {name}2 = Slice({name}0, i8, i16, i3)  {name}3 = Neg({name}2)
        {name}4 = Concat<axis = -1>({name}3, {name}1)  {name}5 = Mul({name}4, angles)  {name}6 = Add({name}0, {name}5) """


def repeated(source, name):
    return f"{name}u = Unsqueeze({source}, i2)  {name}e = Expand({name}u, twice)  {name} = Reshape({name}e, repeated) "


PACKED = "m = MatMul(x, w)  a = Add(m, b) "
FORMS = {
    "separate": each(
        "m{name} = MatMul(x, w{name})  a{name} = Add(b{name}, m{name}) "
        + heads("a{name}", "{name}")
    ),
    "scaled, with a bias missing": "mq = MatMul(x, wq)  aq = Add(mq, bq)  sq = Mul(aq, scale)  mk = MatMul(x, wk)  "
    "turned = Transpose(wv)  mv = MatMul(x, turned) "
    + heads("sq", "q")
    + heads("mk", "k")
    + heads("mv", "v"),
    "grouped and rotary": "mq = MatMul(x, wq)  mk = MatMul(x, narrow)  mv = MatMul(x, slim) "
    + each(heads("m{name}", "{name}0"))
    + rotated("q")
    + rotated("k")
    + "q = Identity(q6) "
    + repeated("k6", "k")
    + repeated("v0", "v"),
    "gemm and split": "flat = Reshape(x, rows)  g = Gemm(flat, w, b)  whole = Concat<axis = 0>(lead, i192)  a = Reshape(g, whole)  "
    "aq, ak, av = Split<axis = 2, num_outputs = 3>(a) " + each(heads("a{name}", "{name}")),
    "slices": PACKED
    + each("a{name} = Slice(a, i{start}, i{end}, i2) " + heads("a{name}", "{name}")),
    "five axes": PACKED
    + "five = Concat<axis = 0>(lead, in_three)  r = Reshape(a, five)  t = Transpose<perm = [2,0,3,1,4]>(r) "
    + each("{name} = Gather(t, at{n})"),
    "scaled in five axes": PACKED
    + "five = Concat<axis = 0>(lead, in_three)  r = Reshape(a, five)  scaled = Mul(r, fifth) "
    + each("g{name} = Gather<axis = 2>(scaled, at{n})  {name} = " + SWAP + "(g{name})"),
    "interleaved": PACKED
    + "five = Concat<axis = 0>(lead, interleaved)  r = Reshape(a, five) "
    + each("g{name} = Gather<axis = 3>(r, at{n})  {name} = " + SWAP + "(g{name})"),
}
FEEDS = [{"x": normal(1, 2, 64)}, {"x": normal(3, 9, 64)}]


def layer(form, more_outputs=""):
    return model(
        f"""(float[B,S,64] x) => (float[B,4,S,16] y{more_outputs}) {{
            lead = Shape<end = 2>(x)  target = Concat<axis = 0>(lead, by_head)  {FORMS[form]}
            kt = Transpose<perm = [0,1,3,2]>(k)  s = MatMul(q, kt)  t2 = Mul(s, scale)  p = Softmax<axis = -1>(t2)  y = MatMul(p, v) }}""",
        **WEIGHTS,
    )


def products(found):
    return [each for each in found["list"] if each["kind"] == "gemm"]


@pytest.mark.parametrize("form", FORMS)
def test_one_product_and_one_move(form, tune):
    found = tune(layer(form), FEEDS)
    kinds = [each["kind"] for each in found["list"]]
    assert kinds[kinds.index("gemm") : kinds.index("attention")] == ["gemm", "kgen"]


@pytest.mark.parametrize("form", FORMS)
def test_it_is_exact(form, wholly, bundle):
    wholly(layer(form), feeds=FEEDS, shapes={"x": ((1, 1, 64), (1, 2, 64), (3, 9, 64))})
    assert source_ops(bundle).count("MatMul") == 3


def test_the_kernel_names_the_three_products(tune):
    (product,) = products(tune(layer("separate"), FEEDS))
    assert {"mq", "mk", "mv"} <= set(product["nodes"])
    assert product["precision"] == "fp16"


def test_a_product_that_is_kept_in_fp32_is_not_packed(bundle):
    report = trtsub.compile(
        layer("separate"), bundle, precision="fp16", samples=FEEDS, fp32_nodes="mk"
    )
    found = {node["name"]: node["precision"] for node in segments(report)[0]["nodes"]}
    assert [found[name] for name in ("mq", "mk", "mv")] == ["fp16", "fp32", "fp16"]
    assert not [each for each in report.to_dict()["warnings"] if "wider" in each]


def test_a_product_that_is_read_in_another_way_stays(wholly, bundle):
    wholly(layer("separate", ", float[B,S,64] av"), feeds=FEEDS, samples=FEEDS)
    assert source_ops(bundle).count("MatMul") == 4


@pytest.mark.parametrize("precision", ["int8+fp16", "FP8 + half"])
def test_quantized_projections_beside_fused_attention(precision, bundle):
    report = trtsub.compile(
        layer("separate"), bundle, precision=precision, samples=FEEDS, target="8.9"
    )
    found = kernels(report)
    assert [each["precision"] for each in products(found)] == [
        precision.split("+")[0].strip().lower()
    ]
    assert (found["fused_attention"], report.to_dict()["warnings"]) == (1, [])
    assert trtsub.verify(bundle, FEEDS).ok


@pytest.mark.parametrize("weight_only", [False, True])
def test_fp16_lowers_the_rest_of_a_quantized_model(weight_only, tmp_path, tune):
    path = tmp_path / "int8.onnx"
    trtsub.quantize(layer("separate"), path, samples=FEEDS, weight_only=weight_only)
    found = tune(onnx.load(path), FEEDS)
    assert [each["precision"] for each in products(found)] == ["fp16" if weight_only else "int8"]
    assert found["fused_attention"] == 1
