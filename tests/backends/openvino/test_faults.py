"""Faults of OpenVINO, and of trtsub around it, that once gave a wrong answer without a word."""

import json

import numpy as np
import pytest

import trtsub
from tests.support import (
    assert_same,
    cpu_reasons,
    layout,
    model,
    normal,
    random_feed,
    reference,
    runs,
    segments,
)

ONE_THREAD = {"threads": 1, "concurrency": 1}
ROWS = (1, 3), (4, 3), (9, 3)


def compiled(proto, bundle, **options):
    return trtsub.compile(proto, bundle, **{"backend": "openvino", "offload": "all"} | options)


def assert_answers(proto, bundle, feeds, fallback="error"):
    for settings in {}, ONE_THREAD:
        with trtsub.load(bundle, fallback=fallback, **settings) as session:
            results = [session.run(None, feed) for feed in feeds]
        for feed, outputs in zip(feeds, results, strict=True):
            assert_same(outputs, reference(proto, feed))


def growing_and_shrinking(proto):
    return [random_feed(proto, seed, N=rows) for seed, rows in enumerate((4, 1, 9, 2, 2, 9, 1))]


@pytest.mark.parametrize("settings", [{}, {"threads": 1}, ONE_THREAD], ids=str)
def test_an_engines_error_is_never_answered_with_the_last_result(settings, bundle):
    proto = model(
        "(float[N] x) => (float[M,3] y) { e = Exp(x)  y = Reshape(e, rows) }", rows=[-1, 3]
    )
    assert layout(compiled(proto, bundle, shapes={"x": ((3,), (6,), (12,))})) == ["engine: e y"]
    with trtsub.load(bundle, fallback="silent", **settings) as session:
        first, later = (random_feed(proto, seed, N=6) for seed in range(2))
        assert_same(session.run(None, first), reference(proto, first))
        assert runs(session) == {"engine_0": (1, 0)}
        with pytest.raises(trtsub.RequestError):
            session.run(None, random_feed(proto, N=7))
        assert_same(session.run(None, later), reference(proto, later))


@pytest.mark.parametrize("is_reversed", [False, True])
def test_the_order_of_the_manifests_keys_does_not_matter(is_reversed, bundle):
    proto = model(
        "(float[3] m, float[3] z, float[3] a) => (float[3] y, float[3] b) { y = Sub(m, z)  b = Div(y, a) }"
    )
    assert layout(compiled(proto, bundle)) == ["engine: y b"]
    path = bundle / "manifest.json"
    manifest = json.loads(
        path.read_bytes(), object_pairs_hook=lambda pairs: dict(sorted(pairs, reverse=is_reversed))
    )
    path.write_text(json.dumps(manifest))
    for _ in "as edited", "rebuilt":
        assert_answers(proto, bundle, [random_feed(proto)])
        trtsub.rebuild(bundle)


@pytest.mark.parametrize(
    ("on_the_cpu", "placed"),
    [("Tanh", ["engine: p", "cpu: y"]), ("AveragePool", ["cpu: p", "engine: y"])],
)
def test_a_wrongly_inferred_shape_at_a_cut_refuses_no_request(on_the_cpu, placed, bundle):
    # ONNX infers a third window, which would start past the input. ONNX Runtime has two.
    proto = model(
        """(float[1,2,6] x) => (float[1,2,T] y) {
            p = AveragePool<kernel_shape = [2], strides = [3], ceil_mode = 1>(x)  y = Tanh(p) }"""
    )
    assert layout(compiled(proto, bundle, cpu_ops=on_the_cpu)) == placed
    assert_answers(proto, bundle, [random_feed(proto)])


def test_a_wrongly_declared_shape_at_a_cut_refuses_no_request(bundle):
    proto = model(
        "(float[N,3] x) => (float[N,3] y) <float[4,3] a, float[4,3] c> { a = Exp(x)  c = Cos(a)  y = Neg(c) }"
    )
    report = compiled(proto, bundle, cpu_ops="Cos", shapes={"x": ROWS})
    assert layout(report) == ["engine: a", "cpu: c", "engine: y"]
    assert_answers(proto, bundle, growing_and_shrinking(proto))


@pytest.mark.parametrize(
    ("dtype", "node"),
    [
        ("float", "Identity(x)"),
        ("float", "Cast<to = 1>(x)"),
        ("float", "Mul(x, one)"),
        ("float", "Dropout(x)"),
        ("float", "Transpose<perm = [0, 1]>(x)"),
        ("int32", "Cast<to = 6>(x)"),
        ("bool", "Cast<to = 9>(x)"),
    ],
)
def test_an_input_that_is_handed_straight_on_survives_a_change_of_shape(dtype, node, bundle):
    proto = model(f"({dtype}[N,3] x) => ({dtype}[N,3] y) {{ y = {node} }}", one=np.float32(1))
    assert layout(compiled(proto, bundle, shapes={"x": ROWS}, check=False)) == ["engine: y"]
    assert_answers(proto, bundle, growing_and_shrinking(proto))


def test_an_output_that_another_node_reads_is_not_overwritten(bundle):
    proto = model(
        "(float[N,3] x) => (float[M,3] both, float[M,3] y) { both = Concat<axis = 0>(x, x)  y = Relu(both) }"
    )
    assert cpu_reasons(compiled(proto, bundle, shapes={"x": ROWS})) == {}
    assert_answers(proto, bundle, growing_and_shrinking(proto))


def test_branches_that_read_an_earlier_result(bundle):
    proto = model(
        """(float[N,3] x, float[N,3] z, bool c) => (float[N,3] t, float[N,3] y) {
            t = Tanh(x)
            y = If<then_branch = a () => (float[N,3] p) { s = Sub(t, z)  p = Abs(s) },
                   else_branch = b () => (float[N,3] q) { m = Max(t, z)  q = Exp(m) }>(c) }"""
    )
    report = compiled(proto, bundle, shapes={"x": ROWS, "z": ROWS})
    assert cpu_reasons(report).keys() <= {"y"}
    feeds = [f | {"c": np.array(c)} for f in growing_and_shrinking(proto) for c in (True, False)]
    assert_answers(proto, bundle, feeds)


def test_a_branch_that_gives_an_empty_constant(bundle):
    proto = model(
        """(float[N,3] x, bool c) => (float[N,3] y, float[M,3] kept) {
            y, kept = If<then_branch = a () => (float[N,3] p, float[0,3] none) { p = Neg(x)  none = Constant<value = float[0,3] {}>() },
                         else_branch = b () => (float[N,3] q, float[N,3] some) { some = Sin(x)  q = Exp(some) }>(c) }"""
    )
    report = compiled(proto, bundle, shapes={"x": ROWS})
    in_engines = {n["op"] for s in segments(report) if s["kind"] == "engine" for n in s["nodes"]}
    assert in_engines >= {"Neg", "Sin", "Exp"}
    feeds = [f | {"c": np.array(c)} for f in growing_and_shrinking(proto) for c in (False, True)]
    assert_answers(proto, bundle, feeds)


@pytest.mark.parametrize(
    ("text", "x", "refused"),
    [
        (
            "(float[2] x) => (int64[2] y) { e = Mul(x, x)  y = Cast<to = 7>(e) }",
            np.float32([-3, 2**20]),
            [],
        ),
        (
            "(int64[2] x) => (int64[2] y) { n = Shape(x)  f = ConstantOfShape<value = int64[1] {5000000000}>(n)  y = Max(x, f) }",
            np.array([1, 2]),
            ["y"],
        ),
        (
            "(int64[2] x) => (int64[2] y) { h = Mul(x, factor)  y = Mod(h, buckets) }",
            np.array([3, 70000]),
            [],
        ),
    ],
    ids=["cast", "fill", "hash"],
)
def test_int64_is_not_cut_to_32_bits(text, x, refused, bundle):
    proto = model(text, factor=92821, buckets=13)
    reasons = cpu_reasons(compiled(proto, bundle))
    assert list(reasons)[-1:] == refused
    assert all("openvino" in reasons[name] for name in refused)
    assert_answers(proto, bundle, [{"x": x}], fallback="silent")


def test_rows_that_are_shorter_than_their_batch(bundle):
    proto = model(
        """(float[T,3,2] x, int32[3] lengths) => (float[2,3,4] y) {
            all, last = LSTM<hidden_size = 4, direction = "bidirectional">(x, w, r, "", lengths)  y = Neg(last) }""",
        w=normal(2, 16, 2),
        r=normal(2, 16, 4),
    )
    report = compiled(proto, bundle, shapes={"x": ((1, 3, 2), (4, 3, 2), (6, 3, 2))})
    assert cpu_reasons(report).keys() <= {"all"}
    rows = [6, 2, 4], [1, 1, 1], [1, 3, 2]
    feeds = [{"x": normal(max(each), 3, 2), "lengths": np.int32(each)} for each in rows]
    assert_answers(proto, bundle, feeds)


def test_scales_for_each_channel_before_a_pool(bundle):
    proto = model(
        """(float[2,3,4] x) => (float[2,3,1] y) {
            q = QuantizeLinear<axis = 1>(x, scales, zeros)  d = DequantizeLinear<axis = 1>(q, scales, zeros)  y = GlobalAveragePool(d) }""",
        scales=np.float32([1 / 32, 1 / 8, 1 / 2]),
        zeros=np.int8([0, 0, 0]),
    )
    assert "gets it wrong" in cpu_reasons(compiled(proto, bundle))["y"]
    assert_answers(proto, bundle, [random_feed(proto)])


def test_a_size_that_is_computed_in_floats(bundle):
    proto = model(
        """(float[1,1,H,W] x) => (float[1,1,A,B] y) {
            size = Shape<start = 2>(x)  real = Cast<to = 1>(size)  least = ReduceMin(real)
            ratio = Div(real, least)  wanted = Mul(ratio, side)  whole = Floor(wanted)  last = Cast<to = 7>(whole)
            sizes = Concat<axis = 0>(first, last)  y = Resize<mode = "linear">(x, "", "", sizes) }""",
        side=np.float32(4),
        first=[1, 1],
    )
    report = compiled(proto, bundle, shapes={"x": ((1, 1, 4, 4), (1, 1, 8, 8), (1, 1, 16, 16))})
    assert cpu_reasons(report).keys() <= {"y"}
    feeds = [random_feed(proto, H=h, W=w) for h, w in ((8, 8), (4, 16), (12, 8))]
    assert_answers(proto, bundle, feeds, fallback="silent")


@pytest.mark.parametrize(
    ("opset", "clip"), [(10, "Clip<min = -2.0, max = 2.0>(n)"), (13, "Clip(n, low, high)")]
)
def test_a_bound_is_not_rounded_to_the_grid_of_a_quantizer(opset, clip, bundle):
    proto = model(
        f"""(float[5,4] x) => (float[5,4] y) {{
            q = QuantizeLinear(x, scale, zero)  d = DequantizeLinear(q, scale, zero)  n = Neg(d)  y = {clip} }}""",
        opset=opset,
        scale=np.float32(0.0572),
        zero=np.int8(0),
        low=np.float32(-2),
        high=np.float32(2),
    )
    assert not cpu_reasons(compiled(proto, bundle))
    assert_answers(proto, bundle, [{"x": 3 * normal(5, 4)}])


def test_a_convolution_of_nothing_but_pads_stays_on_the_cpu(bundle):
    proto = model(
        "(float[1,2,N] x) => (float[1,3,?] y) { y = Conv<pads = [1, 1]>(x, w) }", w=normal(3, 2, 1)
    )
    assert "only pads" in cpu_reasons(compiled(proto, bundle, dims={"N": (0, 2, 4)}))["y"]
    assert not cpu_reasons(compiled(proto, bundle, dims={"N": (1, 2, 4)}))


def test_a_product_of_activations_is_quantized_along_its_own_axis(bundle):
    proto = model(
        """(float[2,8,4] x) => (float[2,8,8] y) { t = Transpose<perm = [0, 2, 1]>(x)  m = MatMul(x, t)
            q = QuantizeLinear<axis = 1>(m, s, z)  y = DequantizeLinear<axis = 1>(q, s, z) }""",
        s=np.float32(np.linspace(0.02, 0.1, 8)),
        z=np.zeros(8, np.int8),
    )
    assert not cpu_reasons(compiled(proto, bundle, check=False, tolerance=np.inf))
    assert_answers(proto, bundle, [{"x": normal(2, 8, 4).round(1) + np.float32(0.003)}])


def test_a_size_times_a_large_constant_does_not_wrap(bundle):
    proto = model(
        """(float[N] x) => (float[N] y, int64[1] hash) {
            y = Relu(x)  size = Shape(y)  hash = Mul(size, prime) }""",
        prime=2**30 + 1,
    )
    assert not cpu_reasons(compiled(proto, bundle, check=False, dims={"N": (1, 4)}))
    with trtsub.load(bundle, fallback="silent") as session:
        for feed in {"x": normal(1)}, {"x": normal(3)}:
            assert_same(session.run(None, feed), reference(proto, feed))
        assert session.stats()["engine_0"]["fallbacks"] == {"unsafe_values": 1}


def test_a_dequantized_zero_does_not_fall_below_a_floor(bundle):
    proto = model(
        """(float[N,8] x) => (float[N,8] y) {
            q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  c = Clip(d, , top)  y = Floor(c) }""",
        s=np.float32(0.09523063),
        z=np.int8(0),
        top=np.float32(2),
    )
    # Whether the engine's zero is exact depends on the CPU, and so does where the nodes run.
    reasons = compiled(proto, bundle, dims={"N": (1, 8)}).to_dict()["cpu_reasons"]
    assert all(each["kind"] in ("wrong", "neighbour") for each in reasons), reasons
    assert_answers(proto, bundle, [{"x": np.full((8, 8), 0.01, np.float32)}])


@pytest.mark.parametrize("repeats", [[1, 2, 1, 1], [2, 3, 1, 2]])
def test_one_channel_is_tiled_after_a_softmax(bundle, repeats):
    proto = model(
        "(float[N,1,T,4] x) => (float[?,?,?,?] y) { t = Softmax<axis = -2>(x)  y = Tile(t, repeats) }",
        repeats=repeats,
    )
    assert not cpu_reasons(compiled(proto, bundle, check=False, dims={"N": (1, 4), "T": (1, 5)}))
    assert_answers(proto, bundle, [{"x": normal(2, 1, 3, 4)}])


@pytest.mark.parametrize(
    "attention",
    [
        "y = Attention(x, x, x)",
        "k = Transpose<perm = [0, 1, 3, 2]>(x)  s = MatMul(x, k)  p = Softmax(s)  y = MatMul(p, x)",
    ],
)
def test_a_first_request_of_one_token_spoils_no_later_one(attention, bundle):
    proto = model(f"(float[1,2,n,16] x) => (y) {{ {attention} }}", 23)
    trtsub.compile(proto, bundle, backend="openvino", dims={"n": (1, 8, 64)}, check=False)
    with trtsub.load(bundle, fallback="error") as session:
        for feed in ({"x": normal(1, 2, n, 16) / 4} for n in (1, 5, 40)):
            assert_same(session.run(None, feed), reference(proto, feed))
