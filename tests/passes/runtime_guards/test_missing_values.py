"""A NaN gets ONNX Runtime's answer, and a model that replaces its NaNs stays on its engine."""

import numpy as np
import pytest

import trtsub
from tests.support import assert_same, layout, model, normal, reference, segments

WEIGHTS = {"w0": normal(8), "w": normal(8, 8), "zero": np.float32(0), "limit": np.float32(1000)}
WEIGHTS |= {"five": np.float32(5), "never": np.float32(-np.inf), "lowest": np.float32(-1e30)}
WEIGHTS |= {"causal": np.triu(np.full((4, 4), -np.inf, np.float32), 1), "last": [-1]}
WEIGHTS |= {"powers": np.float32([1, 5] * 4), "six": 6, "rows": [0, 1, 2, 7]}
ORDINARY = np.abs(normal(4, 8))
LAYERS = "h = MatMul({}, w)  r = Relu(h)  y = MatMul(r, w)"


def with_one(value):
    return np.where(np.arange(32).reshape(4, 8) == 11, np.float32(value), ORDINARY)


@pytest.fixture
def served(serving):
    """Returns how many of the requests fell back."""

    def compile_and_run(nodes, *inputs, more="", **feed):
        proto = model(f"(float[4,8] x{more}) => (float[4,8] y) {{ {nodes} }}", **WEIGHTS)
        return serving(proto, [feed | {"x": x} for x in (ORDINARY, *inputs)])[1]

    return compile_and_run


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_missing_feature_does_not_become_a_number(value, served):
    assert served(LAYERS.format("x"), with_one(value)) == 1


@pytest.mark.parametrize(
    "maker", ["m = Log(x)", "m = Sqrt(x)", "a = Relu(x)  b = Tanh(a)  m = Div(b, a)"]
)
def test_nor_does_a_nan_that_the_model_makes(maker, served):
    assert served(f"{maker}  {LAYERS.format('m')}", with_one(-1)) == 1


@pytest.mark.parametrize("test", ["Greater", "GreaterOrEqual", "Less", "LessOrEqual"])
def test_no_comparison_holds_for_a_nan(test, served):
    assert served(f"c = {test}(x, limit)  y = Cast<to = 1>(c)", with_one(np.nan)) == 0


@pytest.mark.parametrize(
    "cleaning",
    [
        "bad = IsNaN(x)  c = Where(bad, zero, x)",
        "good = Equal(x, x)  c = Where(good, x, zero)",
        "good = GreaterOrEqual(x, zero)  c = Where(good, x, zero)",
        "p = Relu(x)  bad = IsNaN(x)  c = Where(bad, zero, p)",
        "l = Log(x)  good = Greater(x, zero)  c = Where(good, l, zero)",
        "a = MatMul(x, w)  b = Relu(a)  bad = IsNaN(b)  c = Where(bad, zero, b)",
    ],
)
def test_a_model_that_cleans_its_values_stays_on_its_engine(cleaning, served):
    assert served(f"{cleaning}  {LAYERS.format('c')}", with_one(np.nan), with_one(-1)) == 0


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_an_interpolation_spreads_a_nan_as_onnx_runtime_does(value, serving):
    proto = model(
        '(float[2,2,T] x) => (y) { y = Resize<mode = "linear">(x, , scales) }',
        scales=np.float32([1, 1, 1.5]),
    )
    feeds = [{"x": x.reshape(2, 2, 8)} for x in (ORDINARY, with_one(value))]
    assert serving(proto, feeds, shapes={"x": [(2, 2, 1), (2, 2, 8), (2, 2, 8)]})[1] == 1


def test_a_mask_cleans_only_the_values_that_it_hides(served):
    nodes = f"c = Where(seen, x, zero)  {LAYERS.format('c')}"
    given = {"more": ", bool[4,8] seen", "seen": ~np.isnan(with_one(np.nan))}
    assert served(nodes, with_one(np.nan), **given) == 0
    assert served(nodes, with_one(np.nan)[::-1].copy(), **given) == 1


@pytest.mark.parametrize(
    ("maker", "x"),
    [
        ("m = Softmax(x)", np.where(np.arange(4)[:, None] == 1, -np.inf, ORDINARY).astype("f")),
        ("t = Transpose(x)  u = Transpose(t)  m = Sub(x, u)", with_one(np.inf)),
        ("k = Relu(w0)  m = Mul(x, k)", np.full((4, 8), np.inf, "f")),
        ("m = LayerNormalization<epsilon = 0.0>(x, w0)", 0 * ORDINARY),
    ],
    ids=["a row that is all mask", "infinities cancel", "infinity times 0", "no epsilon"],
)
def test_a_nan_that_unusual_values_give(maker, x, served):
    assert served(f"{maker}  {LAYERS.format('m')}", x) == 1


@pytest.mark.parametrize(
    ("maker", "size"),
    [
        ("m = MatMul(x, w)", 1e38),
        ("m = Mul(x, x)", 1e20),
        ("a = Mul(x, x)  b = Mul(a, a)  m = Mul(b, b)", 1e6),
        ("a = Mul(x, x)  t = Transpose(x)  b = MatMul(a, t)  m = MatMul(b, x)", 1e11),
        ("m = Pow(x, five)", 1e9),
        ("e = Exp(x)  m = Mul(e, e)", 25),
        ("m = Div(limit, x)", 1e-35),
        ("m = Pow(x, powers)", 1e9),
        (
            """m = Loop(six, , x) <body = b (int64 n, bool c, float[4,8] a) => (bool d, float[4,8] z) {
                d = Identity(c)  z = Mul(a, a) }>""",
            10,
        ),
    ],
)
def test_a_nan_that_an_overflow_of_float32_gives(maker, size, served):
    assert served(f"{maker}  {LAYERS.format('m')}", ORDINARY * np.float32(size)) == 1


def test_values_that_a_huge_number_hides_cost_no_fallback(served):
    nodes = "c = Where(seen, x, lowest)  top = ReduceMax(c, last)  m = Add(top, w0)"
    given = {"more": ", bool[4,8] seen", "seen": ORDINARY > 0.2}
    assert served(f"{nodes}  {LAYERS.format('m')}", **given) == 0


@pytest.mark.parametrize(
    "weights",
    [
        "top = ReduceMax(x, last)  scaled = Mul(x, top)  m = Softmax(scaled)",
        "top = ReduceMax(x, last)  cooled = Div(x, top)  m = Softmax(cooled)",
        "l = LogSoftmax(x)  m = Exp(l)",
    ],
)
def test_nor_does_a_huge_mask_in_the_request(weights, served):
    assert served(f"{weights}  {LAYERS.format('m')}", with_one(-1e30)) == 0


def test_nor_does_a_large_exponential_that_stays_finite(served):
    nodes = "e = Exp(x)  s = Add(e, five)  m = Log(s)"
    assert served(f"{nodes}  {LAYERS.format('m')}", with_one(80)) == 0


ATTENTION = "t = Transpose(x)  s = MatMul(x, t)  {}  p = Softmax(a)  m = MatMul(p, x)"


@pytest.mark.parametrize(
    "masking",
    [
        "a = Where(seen, s, never)",
        "hidden = Not(seen)  a = Where(hidden, never, s)",
        "b = Where(seen, zero, never)  a = Add(s, b)",
        "b = Where(seen, zero, never)  c = Add(b, s)  a = Div(c, five)",
        "b = Where(seen, s, never)  a = Add(b, causal)",
    ],
)
@pytest.mark.parametrize("is_all_mask", [False, True])
def test_a_row_of_attention_that_is_all_mask(masking, is_all_mask, served):
    seen = np.tril(np.ones((4, 4), bool))
    seen[2] = not is_all_mask
    nodes = f"{ATTENTION.format(masking)}  {LAYERS.format('m')}"
    assert served(nodes, more=", bool[4,4] seen", seen=seen) == is_all_mask


def test_attention_that_clears_its_masked_rows_stays_on_its_engine(served):
    nodes = ATTENTION.format("a = Where(seen, s, never)")
    nodes = nodes.replace("m = MatMul(p, x)", "q = Where(seen, p, zero)  m = MatMul(q, x)")
    given = {"more": ", bool[4,4] seen", "seen": np.tril(np.ones((4, 4), bool), -1)}
    assert served(f"{nodes}  {LAYERS.format('m')}", **given) == 0


@pytest.mark.parametrize(
    "nodes",
    [
        ATTENTION.format("a = Add(s, causal)"),
        "a = Pow(x, five)  b = Tanh(a)  m = Mul(b, x)",
        "a = Mul(x, gain)  b = Mul(a, gain)  m = Mul(b, gain)",
    ],
    ids=["a causal mask", "a power under a Tanh", "one mask in each layer"],
)
def test_what_needs_no_look_inside_the_engine(nodes, bundle):
    text = f"(float[4,8] x, float[4,1] gain) => (y) {{ {nodes}  {LAYERS.format('m')} }}"
    report = trtsub.compile(model(text, **WEIGHTS), bundle, backend="openvino", require_full=True)
    assert segments(report)[0]["engine"]["unsafe_count"] is None


def test_a_constant_divisor_of_zero(bundle):
    proto = model(
        "(float[1,2] x) => (y) { d = Div(x, spread)  h = MatMul(d, w)  y = Relu(h) }",
        spread=np.float32([0, 2]),
        w=normal(2, 2),
    )
    trtsub.compile(proto, bundle, backend="openvino", require_full=True)
    with trtsub.load(bundle, fallback="silent") as session:
        assert np.isnan(session.run(None, {"x": np.float32([[0, 1]])})).all()


def test_the_log_of_silence_costs_no_fallback_if_it_has_a_floor(served):
    nodes = "p = Mul(x, x)  l = Log(p)  d = Mul(l, limit)  m = Max(d, zero)"
    assert served(f"{nodes}  {LAYERS.format('m')}", with_one(0)) == 0


def test_a_layer_beside_a_quantizer_keeps_its_nan(served):
    nodes = """l = Log(x)  h = MatMul(l, w)  q = QuantizeLinear(x, limit)
        d = DequantizeLinear(q, limit)  y = Add(h, d)"""
    assert served(nodes, with_one(-1)) == 1


@pytest.mark.parametrize("maker", ["Log", "Sqrt"])
def test_so_does_the_node_that_makes_one_before_a_quantizer(maker, served):
    nodes = f"""m = {maker}(x)  q = QuantizeLinear(m, limit)  d = DequantizeLinear(q, limit)
        both = Concat<axis = 0>(m, d)  y = Gather(both, rows)"""
    assert served(nodes, with_one(-1)) == 1


def test_an_infinite_mask_in_the_request_costs_no_fallback(served):
    assert served("h = Add(x, x)  y = Softmax(h)", with_one(-np.inf)) == 0


@pytest.mark.parametrize("first", ["on its engine", "in its fallback"])
def test_a_nan_does_not_slip_through_a_cut(first, bundle, gpu):
    """The first engine keeps a NaN, and leaves its result on the device for one that loses it."""
    proto = model(
        """(float[N,8] x) => (float[4,8] y) {
            g = Log(x)  l = Sign(g)  f = Reshape(l, flat)  head = Slice(f, start, end)  h = Reshape(head, rows)
            c = Cos(h)  r = Relu(h)  t = IsNaN(c)  n = Cast<to = 1>(t)  y = Add(r, n) }""",
        **{"flat": [-1], "start": [0], "end": [32], "rows": [4, 8]},
    )
    report = trtsub.compile(
        proto, bundle, dims={"N": (4, 5)}, cpu_ops="Cos", offload="all", order="file"
    )
    assert layout(report)[1:] == ["cpu: c", "engine: r t n y"]
    gpu.know(bundle)
    feed = {"x": np.tile(with_one(-1), (1 if first == "on its engine" else 2, 1))}
    with trtsub.load(bundle, fallback="silent") as session:
        assert_same(session.run(None, feed), reference(proto, feed))
    assert session.stats()["engine_1"]["fallbacks"] == {"unsafe_values": 1}


def test_a_spelled_out_norm_needs_no_watch(bundle):
    proto = model(
        f"""(int64[4] ids) => (float[4,8] y) {{
            x = Gather(w, ids)  s = Mul(x, x)  m = ReduceMean(s, last)  e = Add(m, limit)
            root = Sqrt(e)  n = Div(x, root)  {LAYERS.format("n")} }}""",
        **WEIGHTS,
    )
    (engine,) = segments(trtsub.compile(proto, bundle, require_full=True))
    assert engine["engine"]["unsafe_count"] is None


@pytest.mark.parametrize("p", [1, 2])
def test_small_values_are_normalized_like_others(p, served):
    assert served(f"y = LpNormalization<p = {p}>(x)", ORDINARY * 1e-7, ORDINARY * 0) == 0
