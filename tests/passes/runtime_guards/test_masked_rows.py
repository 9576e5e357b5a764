"""A mask that makes a row of attention NaN gets that NaN, and a usual mask costs nothing."""

import numpy as np
import pytest

from tests.support import model, normal, reference

F = np.float32
LOWEST, ABOVE = np.finfo(F).min, np.triu(np.ones((4, 4), bool), 1)
WEIGHTS = {"one": F(1), "zero": F(0), "lowest": LOWEST, "never": F(-np.inf), "last": [-1]}
WEIGHTS |= {"causal": ABOVE * LOWEST, "above": ABOVE, "w": normal(8, 8), "k0": 0, "k1": 1}
WEIGHTS |= {"blind": np.where(~ABOVE.T, F(-np.inf), F(0))}
WEIGHTS |= {"four": 4, "five": 5, "thirty": 30}
X = normal(4, 8)
PADDING = "{0}_real = Cast<to = 1>({0})  {0}_hidden = Sub(one, {0}_real)  {0}_bias = Mul({0}_hidden, lowest)"
SQUARE = "shape = Shape(s)  filled = Expand(never, shape)"


def attention(masking, inputs="", rows="4"):
    return model(
        f"""(float[{rows},8] x{inputs}) => (y) {{
            t = Transpose(x)  s = MatMul(x, t)  {masking}
            p = Softmax(a)  m = MatMul(p, x)  h = MatMul(m, w)  y = Relu(h) }}""",
        **WEIGHTS,
    )


def is_tested_only_on_the_host(engine):
    """Where inputs may be on the device, the engine itself tests them."""
    return not (engine["unsafe_reals"] and engine["unsafe_count"])


def test_two_masks_of_the_lowest_number(serving):
    masking = (
        f"{PADDING.format('u')}  {PADDING.format('v')}  b = Add(s, u_bias)  a = Add(b, v_bias)"
    )
    proto = attention(masking, ", int64[1,4] u, int64[4,1] v")
    rows = np.array([[1], [1], [0], [1]])
    feeds = [{"x": X, "u": np.array([keys]), "v": rows} for keys in ([1, 1, 0, 0], [0, 0, 0, 0])]
    assert np.isnan(reference(proto, feeds[1])[0]).any()
    assert serving(proto, feeds)[1] == 1


@pytest.mark.parametrize(
    "causal",
    [
        "b = Add(s, causal)  a = Add(b, u_bias)",
        "b = Where(above, lowest, s)  a = Add(b, u_bias)",
        "b = Add(causal, u_bias)  c = Add(s, b)  a = Max(c, lowest)",
        "a = Add(s, u_bias)",
    ],
)
def test_a_causal_mask_beside_padding_needs_no_test_in_the_engine(causal, serving):
    proto = attention(f"{PADDING.format('u')}  {causal}", ", int64[1,4] u")
    masks = [1, 1, 0, 0], [0, 1, 1, 1], [0, 0, 0, 0], [1, 3, 1, 1]
    engine, fallen = serving(proto, [{"x": X, "u": np.array([each])} for each in masks])
    assert fallen == 1 and is_tested_only_on_the_host(engine)


@pytest.mark.parametrize(
    ("masking", "hides_a_row"),
    [
        ("a = Add(s, blind)", True),
        (f"{SQUARE}  b = Trilu(filled, k0)  a = Add(s, b)", True),
        (f"{SQUARE}  b = Trilu(filled, k1)  a = Add(s, b)", False),
    ],
)
def test_a_mask_that_follows_from_sizes(masking, hides_a_row, serving):
    is_fixed = "blind" in masking
    proto = attention(masking, rows="4" if is_fixed else "N")
    engine, fallen = serving(proto, [{"x": X}], dims={} if is_fixed else {"N": (1, 4, 16)})
    assert fallen == hides_a_row and (hides_a_row or is_tested_only_on_the_host(engine))


@pytest.mark.parametrize(
    "condition",
    [
        "far = Less(apart, five)  known = Less(r, thirty)  seen = And(far, known)",
        "left = Mod(n, five)  odd = Less(left, four)  near = Less(apart, thirty)  seen = And(near, odd)",
    ],
    ids=["a window past its keys", "blocks"],
)
def test_one_that_hides_a_row_only_at_some_sizes(condition, serving):
    masking = f"""shape = Shape(x)  n = Gather(shape, k0)  r = Range(k0, n, k1)
        column = Unsqueeze(r, last)  apart = Sub(column, r)  {condition}  a = Where(seen, s, never)"""
    feeds = [{"x": X[:3]}, {"x": normal(39, 8)}]
    assert serving(attention(masking, rows="N"), feeds, dims={"N": (1, 3, 50)})[1] == 1


@pytest.mark.parametrize("mask", ["Min(ids, k1)", "Clip(ids, k0, k1)"])
def test_token_ids_that_become_a_mask_may_be_any_ids(mask, serving):
    proto = attention(f"u = {mask}  {PADDING.format('u')}  a = Add(s, u_bias)", ", int64[1,4] ids")
    engine, fallen = serving(proto, [{"x": X, "ids": np.array([[5, 7, 2, 0]])}])
    assert not fallen and is_tested_only_on_the_host(engine)


@pytest.mark.parametrize("hiding", [-np.inf, LOWEST])
def test_a_softmax_that_is_spelled_out(hiding, serving):
    text = """(float[4,8] x, float[8] mask) => (y) {
        a = Add(x, mask)  top = ReduceMax(a, last)  d = Sub(a, top)  e = Exp(d)
        sum = ReduceSum(e, last)  p = Div(e, sum)  h = MatMul(p, w)  y = Relu(h) }"""
    masks = (np.where(np.arange(8) < n, F(0), F(hiding)) for n in (8, 3, 0))
    feeds = [{"x": X, "mask": each} for each in masks]
    assert serving(model(text, **WEIGHTS), feeds)[1] == (hiding == -np.inf)


@pytest.mark.parametrize(
    "masking",
    [
        "b = Where(seen, zero, never)  c = CastLike(b, s)  d = CastLike(zero, c)  a = Add(s, c)",
        "b = Where(seen, zero, never)  a = Sum(s, b, s)",
        "b = Where(seen, s, never)  n = Size(x)  real = Cast<to = 1>(n)  a = Div(b, real)",
    ],
)
def test_a_mask_of_infinities_passes_through_other_ops(masking, serving):
    feeds = [{"x": X, "seen": each} for each in (~ABOVE, ABOVE)]
    assert serving(attention(masking, ", bool[4,4] seen"), feeds)[1] == 1


def test_a_mask_of_infinities_times_zero(serving):
    masking = "b = Where(seen, zero, never)  c = Mul(b, gain)  a = Add(s, c)"
    proto = attention(masking, ", bool[4,4] seen, float[4,1] gain")
    feeds = [{"x": X, "seen": ~ABOVE, "gain": np.full((4, 1), n, F)} for n in (1, 0)]
    assert serving(proto, feeds)[1] == 1


def test_a_maximum_over_values_that_are_all_hidden(serving):
    text = """(float[4,8] x, bool[4,1] seen) => (y) {
        c = Where(seen, x, never)  m = ReduceMax(c, first)  h = MatMul(m, w)  y = Relu(h) }"""
    feeds = [{"x": X, "seen": np.arange(4)[:, None] < n} for n in (2, 0)]
    assert serving(model(text, first=[0], **WEIGHTS), feeds)[1] == 1


@pytest.mark.parametrize("value", [np.inf, np.nan])
@pytest.mark.parametrize("source", ["mask = Identity(given)", "mask = Add(given, bias)"])
def test_the_mask_of_onnxs_attention(source, value, serving):
    text = (
        f"(float[1,2,4,8] x, float[4,4] given) => (y) {{ {source}  y = Attention(x, x, x, mask) }}"
    )
    hiding = np.where(ABOVE, F(-np.inf), F(0))
    masks = hiding, hiding.T + F(-np.inf), np.where(np.eye(4, dtype=bool), F(value), hiding)
    feeds = [{"x": normal(1, 2, 4, 8), "given": each} for each in masks]
    assert serving(model(text, 23, bias=normal(4, 4)), feeds)[1] == 1
