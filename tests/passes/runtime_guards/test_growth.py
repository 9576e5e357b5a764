"""A Relu does not turn an overflow of float32 into a number, however the values have grown."""

import numpy as np
import onnx
import pytest

from tests.support import model, normal, reference

F = np.float32
# Each result of a product with this sums terms of both signs, so infinities cancel in it.
MIXED = np.tile(F([[2], [-1]]), (4, 8))
WEIGHTS = {"w": MIXED, "vast": np.abs(normal(8, 8)) * F(1e12), "five": F(5), "four": F(4)}
WEIGHTS |= {"great": np.full(8, 1e26, F)}
WEIGHTS |= {"ones": np.ones(8, F), "zeros": np.zeros(8, F), "tiny": np.full(8, 1e-26, F)}
WEIGHTS |= {"least": np.finfo(F).tiny, "epsilon": F(1e-12), "minus_three": F(-3)}
WEIGHTS |= {"row": np.ones((1, 8), F), "firsts": np.zeros((8, 8), np.int64)}
LOSS = "h = MatMul(m, w)  y = Relu(h)"
X = np.abs(normal(4, 8)) + F(1)


def assert_only_the_last_falls_back(serving, text, *feeds):
    proto = model(text, **WEIGHTS)
    assert np.isnan(reference(proto, feeds[-1])[0]).any()
    engine, fallen = serving(proto, feeds)
    assert fallen == 1
    return engine


@pytest.mark.parametrize(
    ("nodes", "size"),
    [
        (f"a = MatMul(x, vast)  m = MatMul(a, vast)  {LOSS}", 1e14),
        (f"m = Mul(x, great)  {LOSS}", 1e13),
        (f"m = Div(x, tiny)  {LOSS}", 1e13),
        (f"m = BatchNormalization<epsilon = 1e-36>(t, ones, zeros, zeros, zeros)  {LOSS}", 1e13),
        (f"d = Div(five, x)  s = Mul(d, d)  m = Mul(s, d)  {LOSS}", 1e-13),
        ("e = Exp(x)  a = Mul(e, five)  b = Mul(e, four)  d = Sub(a, b)  y = Relu(d)", 88),
    ],
    ids=["weights", "a factor", "a divisor", "a batch norm", "a quotient", "exp"],
)
def test_constants_count(nodes, size, serving):
    scaled = "t = MatMul(x, vast)" if "(t," in nodes else ""
    text = f"(float[4,8] x) => (float[4,8] y) {{ {scaled}  {nodes} }}"
    usual = X * F(1e-20 if "vast" in text else 1)
    assert_only_the_last_falls_back(serving, text, {"x": usual}, {"x": np.full((4, 8), size, F)})


@pytest.mark.parametrize(
    "nodes",
    [
        "floor = Max(d, least)  m = Div(x, floor)",
        "a = Abs(d)  b = Add(a, epsilon)  r = Div(x, b)  s = Mul(r, r)  m = Mul(s, r)",
        "a = Abs(d)  b = Add(a, epsilon)  r = Pow(b, minus_three)  m = Mul(x, r)",
        "a = ReduceSum(d)  floor = Max(a, least)  r = Reciprocal(floor)  m = Mul(x, r)",
    ],
)
def test_a_divisor_that_is_tiny_but_never_zero(nodes, serving):
    text = f"(float[4,8] x, float[4,8] d) => (y) {{ {nodes}  {LOSS} }}"
    assert_only_the_last_falls_back(serving, text, {"x": X, "d": X}, {"x": X * 5e3, "d": X * 0})


def test_a_scatter_that_multiplies(serving):
    text = f"""(float[8,8] x) => (y) {{
        m = ScatterElements<reduction = "mul">(row, firsts, x)  {LOSS} }}"""
    feeds = ({"x": np.full((8, 8), n, F)} for n in (2, 1e5))
    assert_only_the_last_falls_back(serving, text, *feeds)


def test_a_timestamp_in_milliseconds_stays_on_the_engine(serving):
    spread = F([3e10, 5e-4] * 4)
    text = f"""(float[4,8] x) => (y) {{
        z = Div(x, spread)  a = MatMul(z, w)  m = LayerNormalization(a, x0)  {LOSS} }}"""
    proto = model(text, spread=spread, w=normal(8, 8), x0=normal(8))
    assert serving(proto, [{"x": X * spread * F(20)}])[1] == 0


def test_a_lower_limit_holds_for_each_value_and_not_for_their_sum(serving):
    text = "(float[16,512,8] x) => (y) { a = MatMul(x, deep)  m = LayerNormalization(a, ones)"
    proto = model(f"{text}  {LOSS} }}", deep=normal(8, 8) * F(1e10), **WEIGHTS)
    picture = np.abs(normal(16, 512, 8)) * F(6e4)
    assert serving(proto, [{"x": picture}, {"x": picture * F(1e3)}])[1] == 1


def test_squares_that_overflow_inside_a_norm(serving):
    text = (
        f"(float[4,8] x) => (y) {{ a = MatMul(x, vast)  m = LayerNormalization(a, ones)  {LOSS} }}"
    )
    assert serving(model(text, **WEIGHTS), [{"x": X}, {"x": X * F(1e13)}])[1] == 1


def test_a_gain_that_is_broadcast(serving):
    text = f"(float[4,8] x, float[4,1] g) => (y) {{ a = Mul(x, g)  m = Mul(a, g)  {LOSS} }}"
    feeds = ({"x": X * F(n), "g": np.full((4, 1), n, F)} for n in (1, 1e4, 1e14))
    assert_only_the_last_falls_back(serving, text, *feeds)


@pytest.mark.parametrize("dtype", ["float", "int64"])
def test_a_mask_in_each_layer_needs_no_test_in_each(dtype, serving, bundle):
    layers = (f"a{n} = Mul(x{n}, mask)  x{n + 1} = MatMul(a{n}, w)" for n in range(12))
    text = f"""(float[4,8] x0, {dtype}[4,1] g) => (y) {{
        mask = Cast<to = 1>(g)  {"  ".join(layers)}
        m = Identity(x12)  {LOSS} }}"""
    feeds = (
        {"x0": X, "g": np.array([[0], [1], [1], [n]], F if dtype == "float" else np.int64)}
        for n in (1, 4, 10**5)
    )
    assert_only_the_last_falls_back(serving, text, *feeds)
    # One for each input at most, and one after the ninth layer.
    assert [each.op_type for each in onnx.load(bundle / "engine_0.onnx").graph.node].count(
        "Abs"
    ) <= 3


@pytest.mark.parametrize(
    "step", ["m = Mul(a, five)  h = MatMul(m, w)  z = Relu(h)", "z = MatMul(a, w)"]
)
def test_a_loop_that_enlarges_what_it_carries(step, serving):
    text = f"""(float[4,8] x, int64 count) => (float[4,8] y) {{
        r = Loop(count, , x) <body = b (int64 n, bool c, float[4,8] a) => (bool d, float[4,8] z) {{
            d = Identity(c)  {step} }}>
        y = Relu(r) }}"""
    feeds = ({"x": X, "count": np.array(n)} for n in (1, 6, 80))
    assert_only_the_last_falls_back(serving, text, *feeds)


@pytest.mark.parametrize(
    "step", ["h = MatMul(a, w)  r = Relu(h)  z = Tanh(r)", "r = Relu(x)  z = Add(a, r)"]
)
def test_one_that_does_not_needs_no_test_of_its_own(step, serving):
    text = f"""(float[4,8] x, int64 count) => (float[4,8] y) {{
        m = Loop(count, , x) <body = b (int64 n, bool c, float[4,8] a) => (bool d, float[4,8] z) {{
            d = Identity(c)  {step} }}>  {LOSS} }}"""
    engine, fallen = serving(model(text, **WEIGHTS), [{"x": X, "count": np.array(80)}])
    # Where inputs may be on the device, the engine itself tests them.
    assert not fallen and not (engine["unsafe_reals"] and engine["unsafe_count"])
