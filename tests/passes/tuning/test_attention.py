"""Each form of attention fuses, and a row that is all mask gives what it gave."""

import numpy as np
import pytest

import trtsub
from tests.support import cpu_reasons, model, normal, reference, source_ops

LOWEST = np.finfo(np.float32).min
CONSTANTS = {
    "zero": np.float32(0),
    "one": np.float32(1),
    "root": np.float32(32**-0.25),
    "scale": np.float32(32**-0.5),
    "lowest": LOWEST,
    "billion": np.float32(-1e9),
    "thousands": np.float32(-1e4),
    "endless": np.float32(-np.inf),
    "slopes": normal(1, 4, 1, 1),
}
PORTS = "float[B,4,S,32] q, float[B,{heads},T,32] k, float[B,{heads},T,32] v, bool[B,1,S,T] keep, float[B,1,S,T] mask"
SCORES = (
    "kt = Transpose<perm = [0,1,3,2]>(k)  qs = Mul(q, root)  ks = Mul(kt, root)  s = MatMul(qs, ks)"
)
GUARD = "nan = IsNaN(p)  safe = Where(nan, zero, p)  y = MatMul(safe, v)"
MASKINGS = {
    "none": "m = Identity(s)",
    "dynamo": "added = Where(keep, zero, lowest)  m = Add(s, added)",
    "torchscript": "added = Where(keep, zero, endless)  m = Add(s, added)",
    "masked_fill": "drop = Not(keep)  m = Where(drop, lowest, s)",
    "billion": "added = Where(keep, zero, billion)  m = Add(added, s)",
    "thousands": "f = Cast<to = 1>(keep)  off = Sub(one, f)  added = Mul(off, thousands)  m = Add(s, added)",
    "given": "m = Add(s, mask)",
    "two masks": "a = Where(keep, s, lowest)  m = Add(a, mask)",
    "mask, then bias": "added = Where(keep, zero, lowest)  a = Add(s, added)  m = Add(a, slopes)",
    "subtracted": "up = Neg(mask)  m = Sub(s, up)",
    "scaled after": "a = Where(keep, s, lowest)  two = Add(one, one)  m = Mul(a, two)",
    "zeroed": "a = Add(s, slopes)  m = Where(keep, a, zero)",
    "biased": "added = Where(keep, slopes, lowest)  m = Add(s, added)",
}


def requests(heads=4, fills=(LOWEST,)):
    """Cross-attention, with causal rows, padded rows, and one row of each fill that sees nothing."""
    found = []
    for batch, queries, keys in (1, 6, 7), (2, 9, 12):
        keep = np.tril(np.ones((batch, 1, queries, keys), bool))
        keep[:, :, : len(fills)] = False
        mask = np.where(keep, normal(batch, 1, queries, keys), np.float32(-1e9))
        mask[:, :, : len(fills)] = np.float32(fills)[:, None]
        found.append(
            {
                "q": normal(batch, 4, queries, 32),
                "k": normal(batch, heads, keys, 32, seed=1),
                "v": normal(batch, heads, keys, 32, seed=2),
                "keep": keep,
                "mask": mask,
            }
        )
    return found


def attention(body, heads=4, opset=18, **constants):
    text = f"({PORTS.format(heads=heads)}) => (float[B,4,S,32] y) {{ {body} }}"
    return model(text, opset, **CONSTANTS | constants)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("ending", ["y = MatMul(p, v)", GUARD], ids=["eager", "sdpa"])
@pytest.mark.parametrize("masking", MASKINGS)
def test_spelled_out(masking, ending, precision, tune):
    proto = attention(f"{SCORES}  {MASKINGS[masking]}  p = Softmax<axis = -1>(m)  {ending}")
    feeds = requests(fills=(LOWEST, -1e9, -1e4, -np.inf))
    if precision == "fp16" and np.isnan(reference(proto, feeds[0])[0]).any():
        # The model's own NaN looks like an overflow, so the fallback would answer.
        feeds = requests(fills=(LOWEST / 4, -1e9, -1e4))
        for feed in feeds:
            feed["keep"][..., 0] = True
    assert tune(proto, feeds, precision)["fused_attention"] == 1


def test_a_mask_that_hides_nothing_is_dropped(tune, bundle):
    masking = "size = Shape(s)  all = Expand(yes, size)  added = Where(all, zero, lowest)  m = Add(s, added)"
    proto = attention(
        f"{SCORES}  {masking}  p = Softmax<axis = -1>(m)  {GUARD}", yes=np.ones((1, 1, 1, 1), bool)
    )
    assert tune(proto, requests())["fused_attention"] == 1
    assert not {"Where", "Add", "IsNaN"} & set(source_ops(bundle))


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize(
    ("call", "heads"),
    [
        ("Attention(q, k, v)", 4),
        ("Attention<is_causal = 1>(q, k, v)", 1),
        ("Attention<scale = 0.3>(q, k, v, keep)", 2),
        ("Attention<is_causal = 1>(q, k, v, mask)", 2),
    ],
)
def test_onnxs_op(call, heads, precision, tune):
    proto, feeds = attention(f"y = {call}", heads, 23), requests(heads, (LOWEST, -1e9, -np.inf))
    assert tune(proto, feeds, precision)["fused_attention"] == 1


def test_onnxs_op_with_a_cache_and_flat_heads(tune):
    proto = model(
        """(float[B,S,128] q, float[B,S,64] k, float[B,2,P,32] past) => (float[B,S,128] y, float[B,2,T,32] keys, float[B,2,T,32] values) {
            y, keys, values = Attention<is_causal = 1, q_num_heads = 4, kv_num_heads = 2>(q, k, k, , past, past) }""",
        23,
    )
    feeds = [
        {"q": normal(b, s, 128), "k": normal(b, s, 64), "past": normal(b, 2, p, 32)}
        for b, s, p in ((1, 1, 3), (2, 5, 8))
    ]
    assert tune(proto, feeds)["fused_attention"] == 1


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize(
    "call",
    [
        "com.microsoft.Attention<num_heads = 4>(x, w, b, keep)",
        "com.microsoft.Attention<num_heads = 4, unidirectional = 1>(x, w, b, keep)",
        "com.microsoft.MultiHeadAttention<num_heads = 4>(x, x, x, b, keep)",
    ],
)
def test_onnx_runtimes_ops(call, precision, tune):
    proto = model(
        f"(float[B,S,128] x, int32[B,S] keep) => (float[B,S,128] y) {{ y = {call} }}",
        w=normal(128, 384) / 11,
        b=normal(384) / 4,
    )
    feeds = [
        {"x": normal(b, s, 128), "keep": np.int32(np.arange(b * s).reshape(b, s) > s)}
        for b, s in ((2, 4), (3, 9))
    ]
    assert tune(proto, feeds, precision)["fused_attention"] == 1


def test_attention_in_a_branch(tune):
    inner = f"{SCORES}  {MASKINGS['torchscript']}  p = Softmax<axis = -1>(m)  {GUARD}".replace(
        "y =", "a ="
    )
    body = f"""total = ReduceSum<keepdims = 0>(q)  c = Greater(total, zero)  y = If(c) <
        then_branch = t () => (float[B,4,S,32] a) {{ {inner} }},
        else_branch = e () => (float[B,4,S,32] b) {{ b = Neg(q) }}>"""
    feeds = [each | {"q": np.abs(each["q"])} for each in requests()]
    assert tune(attention(body), feeds)["fused_attention"] == 1


@pytest.mark.parametrize(
    "rest",
    [
        f"a = Add(s, slopes)  t = Tanh(a)  m = Mul(t, one)  p = Softmax<axis = -1>(m)  {GUARD}",
        f"a = Add(s, slopes)  m = Mul(a, slopes)  p = Softmax<axis = -1>(m)  {GUARD}",
        f"m = Add(s, mask)  p = Softmax<axis = 2>(m)  {GUARD}",
        "m = Add(s, slopes)  p = Softmax<axis = -1>(m)  h = Mul(m, root)  o = Softmax<axis = -1>(h)  a = MatMul(p, v)  b = MatMul(o, v)  y = Add(a, b)",
    ],
)
def test_what_only_looks_like_attention_keeps_its_numbers(rest, bundle):
    proto, feeds = attention(f"{SCORES}  {rest}"), requests(fills=(-1e9,))
    feeds = [each | {"mask": normal(*each["mask"].shape)} for each in feeds]
    report = trtsub.compile(proto, bundle, precision="fp16", samples=feeds)
    assert not cpu_reasons(report)
    assert not any("undone" in each for each in report.to_dict()["warnings"])
    assert trtsub.verify(bundle, feeds).ok
