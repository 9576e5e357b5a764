"""Graphs that OpenVINO gets wrong as written, and that still stay in their engine."""

import numpy as np
import onnx
import pytest

import trtsub
from tests.support import assert_same, cpu_reasons, model, normal, reference, runs


def assert_engine_answers(proto, feed, bundle, **options):
    assert not cpu_reasons(trtsub.compile(proto, bundle, backend="openvino", **options))
    with trtsub.load(bundle) as session:
        assert_same(session.run(None, feed), reference(proto, feed))
        assert runs(session) == {"engine_0": (1, 0)}


@pytest.mark.parametrize("op", ["QLinearAdd", "QLinearMul"])
def test_quantized_arithmetic_rounds_to_the_nearest_step(tmp_path, op):
    proto = model(
        f"""(int8[40] a, int8[40] b) => (int8[40] y) {{
            y = com.microsoft.{op}(a, s, z, b, s, z, t, z)
        }}""",
        s=np.float32(0.1),
        t=np.float32(0.137),
        z=np.int8(3),
    )
    steps = np.arange(-20, 20, dtype=np.int8)
    assert_engine_answers(proto, {"a": steps, "b": steps // 2}, tmp_path / "b", check=False)


@pytest.mark.parametrize(("op", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_a_recurrent_layer_keeps_time_and_batch_apart(tmp_path, op, gates):
    proto = model(
        f"""(float[T, B, 3] x) => (float[T, 1, B, 2] all, float[1, B, 2] last) {{
            all, last = {op}<hidden_size = 2>(x, w, r)
        }}""",
        w=normal(1, 2 * gates, 3),
        r=normal(1, 2 * gates, 2),
    )
    shapes = {"x": ((1, 1, 3), (4, 2, 3), (6, 5, 3))}
    assert_engine_answers(proto, {"x": normal(4, 3, 3)}, tmp_path / "b", shapes=shapes)
    fixed = {"x": ((4, 3, 3),) * 3}
    assert_engine_answers(proto, {"x": normal(4, 3, 3)}, tmp_path / "b", shapes=fixed)


@pytest.mark.parametrize(("source", "cpu_nodes"), [("w", []), ("x", []), ("x", ["*"])])
def test_both_of_two_quantizations_round(tmp_path, source, cpu_nodes):
    proto = model(
        f"""(float[2, 9] x) => (float[2, 9] y) {{
            a = QuantizeLinear({source}, fine, shift)  b = DequantizeLinear(a, fine, shift)
            c = QuantizeLinear(b, coarse, zero)  d = DequantizeLinear(c, coarse, zero)
            y = Add(d, x)
        }}""",
        w=normal(2, 9, seed=1),
        fine=np.float32(0.0231),
        coarse=np.float32(0.0713),
        shift=np.int8(3),
        zero=np.int8(0),
    )
    report = trtsub.compile(proto, tmp_path / "b", backend="openvino", cpu_nodes=cpu_nodes)
    assert bool(cpu_reasons(report)) == bool(cpu_nodes)
    assert "*" in cpu_nodes or "d" not in cpu_reasons(report)
    feed = {"x": normal(2, 9)}
    for streams in {}, {"threads": 1, "concurrency": 2}:
        with trtsub.load(tmp_path / "b", fallback="error", **streams) as session:
            assert_same(session.run(None, feed), reference(proto, feed))


@pytest.mark.parametrize("is_nested", [False, True])
def test_the_result_of_a_branch_survives_when_it_grows(is_nested, tmp_path):
    nodes = """i = If(g) <else_branch = a () => (float[?,?] e) { e = Neg(y) },
        then_branch = b () => (float[?,?] h) { h = Abs(y) }>  c = Conv<group = 2>(x, w)  s = Sin(i)"""
    if is_nested:
        nodes = f"""t, u = If(g) <else_branch = p () => (float[?,?] s, float[?,?,?] c) {{ {nodes} }},
            then_branch = q () => (float[?,?] m, float[?,?,?] n) {{ m = Cos(y)  n = Cos(x) }}>"""
    outputs = "float[?,?] t, float[?,?,?] u" if is_nested else "float[?,?] s, float[?,?,?] c"
    proto = model(
        f"""(float[2,N] y, float[B,2,N] x) => ({outputs}) {{
            r = ReduceMean<keepdims = 0>(y)  g = Greater(r, zero)  {nodes} }}""",
        zero=np.float32(0),
        w=normal(4, 1, 1),
    )
    options = {"backend": "openvino", "dims": {"B": (1, 4, 4), "N": (4, 8, 640)}, "check": False}
    assert not cpu_reasons(trtsub.compile(proto, tmp_path / "b", **options))
    for threads in 0, 1:
        with trtsub.load(tmp_path / "b", fallback="error", threads=threads) as session:
            for seed, size in enumerate((8, 64, 8, 640)):
                feed = {"y": normal(2, size, seed=seed) - 3, "x": normal(4, 2, size)}
                assert_same(session.run(None, feed), reference(proto, feed))


LOWEST = np.finfo(np.float32).min


@pytest.mark.parametrize(("fill", "bias"), [(-1e9, 0.37), (LOWEST, LOWEST)])
def test_a_constant_that_is_added_to_a_mask_is_not_lost(fill, bias, bundle):
    proto = model(
        """(int64[4] mask) => (float[4] y) {
            real = Cast<to = 1>(mask)  hidden = Sub(one, real)  m = Mul(hidden, fill)
            y = Add(m, bias) }""",
        one=np.float32(1),
        fill=np.float32(fill),
        bias=np.float32([0, 0, bias, bias]),
    )
    assert_engine_answers(proto, {"mask": np.array([0, 1, 0, 1])}, bundle, offload="all")


@pytest.mark.parametrize("mean", [[1e6, 47.61, 101325], 101325])
@pytest.mark.parametrize(
    "nodes",
    [
        "c = Sub(x, mean)  y = Mul(c, scale)",
        "c = Sub(mean, x)  y = Div(c, scale)",
        "c = Sub(x, mean)  s = Mul(scale, c)  w = Expand(scale, square)  y = MatMul(s, w)",
    ],
)
def test_a_feature_near_its_large_mean_is_not_lost(nodes, mean, bundle):
    proto = model(
        f"(float[2,3] x) => (float[2,3] y) {{ {nodes} }}",
        mean=np.float32(mean),
        scale=np.float32([0.37, 93.1, 0.011]),
        square=np.int64([3, 3]),
    )
    x = np.float32(mean) + np.float32([[0, 0, 0], [0.25, 1e-4, 0.1]])
    assert_engine_answers(proto, {"x": x}, bundle, offload="all")


@pytest.mark.parametrize("axis", [1, 2])
@pytest.mark.parametrize("source", ["Identity(stored)", "QuantizeLinear<axis = 2>(x, scale, zero)"])
def test_a_zero_point_along_an_axis_gives_exactly_zero(source, axis, bundle):
    proto = model(
        f"""(uint8[1,3,3] stored, float[1,3,3] x) => (float[1,3,3] y) {{
            q = {source}  d = DequantizeLinear<axis = {axis}>(q, scale, zero)  y = Sign(d) }}""",
        scale=np.float32([0.066142544, 0.09325225, 0.023919549]),
        zero=np.uint8([60, 60, 60]),
    )
    feed = {"stored": np.full((1, 3, 3), 60, np.uint8), "x": np.zeros((1, 3, 3), np.float32)}
    assert_engine_answers(proto, feed, bundle, offload="all")


def test_a_missing_feature_that_is_cleaned_after_its_scaling_stays_on_the_engine(bundle):
    proto = model(
        """(float[3] x) => (float[3] y) {
            c = Sub(x, mean)  s = Mul(c, mean)  missing = IsNaN(s)  y = Where(missing, mean, s) }""",
        mean=np.float32([3.3, 4.4, 5.5]),
    )
    assert_engine_answers(proto, {"x": np.float32([1, np.nan, 7])}, bundle, offload="all")


def test_a_row_of_attention_that_has_only_the_lowest_number_gives_zeros(bundle):
    proto = model("(float[1,2,3,4] x, float[3,3] m) => (y) { y = Attention(x, x, x, m) }", 23)
    feed = {"x": normal(1, 2, 3, 4), "m": np.triu(np.full((3, 3), LOWEST))}
    assert_engine_answers(proto, feed, bundle, offload="all")


def test_the_erf_of_a_small_value_keeps_its_digits(bundle):
    proto = model("(float[80] x) => (y) { e = Erf(x)  y = Div(e, x) }")
    sizes = np.geomspace(1e-12, 5, 40, dtype=np.float32)
    assert_engine_answers(proto, {"x": np.concatenate([sizes, -sizes])}, bundle, offload="all")


@pytest.mark.parametrize(("scale", "shift"), [(1, 1e-9), (1e6, 1)])
def test_a_small_shift_does_not_make_an_erf_a_gelu(scale, shift, bundle):
    nodes = "e = Erf(x)  m = Mul(e, scale)  s = Add(m, shift)  y = Log(s)"
    weights = {"scale": np.float32(scale), "shift": np.float32(shift)}
    proto = model(f"(float[40] x) => (y) {{ {nodes} }}", **weights)
    feed = {"x": np.geomspace(1e-7, 5, 40, dtype=np.float32)}
    assert_engine_answers(proto, feed, bundle, offload="all")


@pytest.mark.parametrize("shift", ["s = Add(e, one)", "h = Mul(half, e)  s = Add(half, h)"])
def test_the_erf_of_a_gelu_is_left_as_it_is(shift, bundle):
    nodes = f"d = Div(x, root)  e = Erf(d)  {shift}  y = Mul(x, s)"
    weights = {"one": np.float32(1), "half": np.float32(0.5), "root": np.float32(2**0.5)}
    proto = model(f"(float[8] x) => (y) {{ {nodes} }}", **weights)
    assert_engine_answers(proto, {"x": normal(8)}, bundle, offload="all")
    engine = onnx.load(bundle / "engine_0.onnx", load_external_data=False)
    assert [node.op_type for node in engine.graph.node] == [n.op_type for n in proto.graph.node]
