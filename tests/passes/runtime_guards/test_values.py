"""A request's values get ONNX Runtime's answer or its error, with no sample to show them."""

import numpy as np
import pytest

import trtsub
from tests.network import parsed_session
from tests.support import assert_same, cpu_reasons, layout, model, normal, reference, runs
from trtsub.backends.cpu import Cpu
from trtsub.backends.openvino import runtime
from trtsub.backends.openvino.int8 import NEEDS_EXACT_SUMS
from trtsub.backends.runtime_protocol import RunSettings
from trtsub.errors import EngineError

BACKENDS = "openvino", "tensorrt-rtx"


@pytest.fixture
def opened(bundle):
    """A session on one engine that holds every node."""

    def compile_and_open(proto, backend="openvino", **options):
        report = trtsub.compile(proto, bundle, backend=backend, offload="all", **options)
        assert not cpu_reasons(report) and len(layout(report)) == 1
        if backend == "openvino":
            return trtsub.load(bundle, fallback="silent")
        return parsed_session(bundle, fallback="silent")

    return compile_and_open


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "nodes",
    [
        "y = Gather(table, ids)",
        "moved = Add(ids, one)  y = Gather(table, moved)",
        "rows = Unsqueeze(ids, last)  y = GatherND(table, rows)",
        "real = Cast<to = 1>(ids)  a = Abs(real)  back = Cast<to = 7>(a)  y = Gather(table, back)",
        """total = ReduceSum<keepdims = 0>(ids)  c = Less(total, one)  y = If(c) <
            then_branch = a () => (float[3,4] p) { p = Gather(table, ids) },
            else_branch = b () => (float[3,4] q) { moved = Add(ids, one)  q = Gather(table, moved) }>""",
        """y = Loop(one, , start) <body = b (int64 n, bool c, float[3,4] a) => (bool d, float[3,4] z) {
            d = Identity(c)  moved = Add(ids, n)  e = Gather(table, moved)  z = Add(a, e) }>""",
    ],
)
def test_an_index_out_of_range_raises(nodes, backend, opened):
    weights = {"table": normal(10, 4), "one": 1, "last": [-1], "start": normal(3, 4)}
    proto = model(f"(int64[3] ids) => (float[3,4] y) {{ {nodes} }}", **weights)
    good = {"ids": np.array([0, 8, -3])}
    with opened(proto, backend) as session:
        for bad in 10, -12:
            with pytest.raises(trtsub.RequestError):
                session.run(None, {"ids": np.array([0, bad, 1])})
        assert_same(session.run(None, good), reference(proto, good))
        assert runs(session)["engine_0"][0] == 1


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_loop_that_counts_past_its_table_raises(backend, opened):
    proto = model(
        """(int64 count, float[4] x) => (float[4] y) {
            y = Loop(count, , x) <body = b (int64 n, bool c, float[4] a) => (bool d, float[4] z) {
                d = Identity(c)  e = Gather(table, n)  t = Tanh(a)  z = Add(t, e) }> }""",
        table=normal(5, 4),
    )
    good = {"count": np.array(5), "x": normal(4)}
    with opened(proto, backend) as session:
        with pytest.raises(trtsub.RequestError):
            session.run(None, good | {"count": np.array(6)})
        assert_same(session.run(None, good), reference(proto, good))
        assert runs(session)["engine_0"][0] == 1


@pytest.mark.parametrize(
    ("node", "large"),
    [
        ("ReduceSum<keepdims = 0>(x)", 2**24 + 1),
        ("ReduceMax<keepdims = 0>(x)", 2**24 + 1),
        ("Add(x, x)", 2**30 + 1),
        ("Mul(x, x)", 2**16 + 1),
        ("CumSum(x, axis)", 2**30 + 1),
        (
            "Loop(two, , x) <body = b (int64 n, bool c, int64[3] a) => (bool d, int64[3] z) "
            "{ d = Identity(c)  z = Add(a, a) }>",
            2**29 + 1,
        ),
    ],
)
def test_large_integers_stay_exact_on_openvino(node, large, opened):
    proto = model(f"(int64[3] x) => (y) {{ y = {node} }}", axis=0, two=2)
    with opened(proto) as session:
        for x in [1, 2, 3], [large, large, 1]:
            feed = {"x": np.array(x)}
            assert_same(session.run(None, feed), reference(proto, feed))
        assert session.stats()["engine_0"]["fallbacks"] == {"unsafe_values": 1}


@pytest.mark.parametrize(
    ("nodes", "x"),
    [
        ("v, y = TopK(x, k)", np.floor(normal(4, 300))),
        ("y = ReduceMax(x, last)", np.where(np.arange(4)[:, None], normal(4, 300), -np.inf)),
        ("r = Relu(x)  y = IsNaN(r)", np.where(np.eye(4, 300), np.nan, normal(4, 300))),
        ("r = Max(x, zero)  y = IsNaN(r)", np.where(np.eye(4, 300), np.nan, normal(4, 300))),
        ("r = Softmax(x)  y = IsNaN(r)", np.where(np.eye(4, 300, -1), np.inf, normal(4, 300))),
        (
            "r = Add(x, x)  a = IsNaN(r)  b = IsInf(r)  y = Or(a, b)",
            np.resize([np.nan, -np.inf, 1, np.inf], (4, 300)),
        ),
    ],
    ids=["ties", "all masked", "Relu of NaN", "Max of NaN", "Softmax of infinity", "two tests"],
)
def test_ties_and_non_finite_values_on_openvino(nodes, x, opened):
    proto = model(f"(float[4,300] x) => (y) {{ {nodes} }}", k=[40], last=[-1], zero=np.float32(0))
    with opened(proto, check=False) as session:
        feed = {"x": x.astype(np.float32)}
        assert_same(session.run(None, feed), reference(proto, feed))
        assert runs(session) == {"engine_0": (1, 0)}


def test_a_cast_through_float16_rounds_on_openvino(bundle):
    proto = model("(float[64] x) => (float[64] y) { h = Cast<to = 10>(x)  y = Cast<to = 1>(h) }")
    report = trtsub.compile(proto, bundle, backend="openvino", offload="all", check=False)
    assert layout(report) == ["engine: h", "cpu: y"]
    with trtsub.load(bundle, fallback="error") as session:
        assert_same(session.run(None, {"x": normal(64)}), reference(proto, {"x": normal(64)}), 0)


def test_a_bad_request_does_not_spoil_an_engine(opened):
    proto = model("(float[N] x) => (y) { r = Relu(x)  y = Reshape(r, pairs) }", pairs=[-1, 2])
    with opened(proto, shapes={"x": ((2,), (4,), (8,))}) as session:
        for _ in range(3):
            assert session.run(None, {"x": normal(4)})[0].shape == (2, 2)
            with pytest.raises(trtsub.RequestError):
                session.run(None, {"x": normal(5)})
        assert runs(session)["engine_0"][0] == 3


def test_a_plan_with_wide_weights_is_refused_where_they_saturate(monkeypatch):
    monkeypatch.setattr(runtime, "saturates", lambda *_: True)
    with pytest.raises(EngineError, match="lacks VNNI"):
        runtime.OpenVinoRuntime(RunSettings()).load(NEEDS_EXACT_SUMS + b"plan")


def test_a_wrongly_inferred_rank_at_a_cut_refuses_nothing(bundle):
    # Squeeze drops the first axis only when it is 1.
    proto = model("(float[N,4] x) => (y) { s = Squeeze(x)  c = Cos(s)  y = Relu(c) }")
    trtsub.compile(
        proto,
        bundle,
        backend="openvino",
        offload="all",
        cpu_ops="Cos",
        samples=[{"x": normal(3, 4)}],
    )
    with trtsub.load(bundle, fallback="silent") as session:
        for feed in {"x": normal(3, 4)}, {"x": normal(1, 4)}:
            assert_same(session.run(None, feed), reference(proto, feed))
    assert runs(session)["engine_0"][0] > 0


def test_a_wide_range_is_checked_on_small_requests(bundle):
    proto = model("(float[B,T,64] x) => (y) { y = MatMul(x, w) }", w=normal(64, 64))
    shapes = {"x": ((1, 1, 64), (1, 16, 64), (4096, 4096, 64))}
    report = trtsub.compile(proto, bundle, backend="openvino", offload="all", shapes=shapes)
    (engine,) = report.to_dict()["segments"]
    assert engine["checked"]["by"] == "engine" and engine["checked"]["requests"] >= 4


def test_positions_counted_from_a_mask_are_checked(opened):
    nodes = "n = Greater(ids, zero)  c = Cast<to = 7>(n)  p = CumSum(c, zero)  y = Gather(table, p)"
    proto = model(f"(int64[6] ids) => (y) {{ {nodes} }}", table=normal(4, 2), zero=0)
    with opened(proto) as session, pytest.raises(trtsub.RequestError):
        session.run(None, {"ids": np.ones(6, np.int64)})


def test_a_negative_index_wraps_in_an_old_opset(opened):
    proto = model("(float[N,2] x) => (y) { y = Gather(x, ends) }", opset=10, ends=[0, -1])
    with opened(proto, "tensorrt-rtx", shapes={"x": ((1, 2), (3, 2), (5, 2))}) as session:
        assert_same(session.run(None, {"x": normal(3, 2)}), reference(proto, {"x": normal(3, 2)}))
        assert runs(session) == {"engine_0": (1, 0)}


def test_a_part_that_the_optimizer_of_onnx_runtime_fails_on_opens(bundle):
    nodes = """q = QuantizeLinear(x, scale, zero)  d = DequantizeLinear(q, scale, zero)
        y = Squeeze(d, first)"""
    weights = {"scale": np.float32([0.1]), "zero": np.int8([0]), "first": [0]}
    proto = model(f"(float[1,4] x) => (y) {{ {nodes} }}", opset=22, **weights)
    trtsub.compile(proto, bundle, backend="openvino", cpu_ops="*")
    with trtsub.load(bundle) as session:
        assert np.allclose(session.run(None, {"x": np.float32([[0.11, 0, 1, 2]])}), [0.1, 0, 1, 2])


def test_nor_does_it_abort_on_a_dequantized_tensor_that_a_body_reads():
    nodes = """q = QuantizeLinear(x, scale, zero)  d = DequantizeLinear(q, scale, zero)
        u = Unsqueeze(d, first)  s = Shape(u)  count = Gather(s, one)
        y = Loop(count, , u) <body = b (int64 n, bool c, float[1,?] a) => (bool e, float[1,?] z) {
            e = Identity(c)  m = Max(a, u)  z = Tanh(m) }>"""
    weights = {"scale": np.float32(0.1), "zero": np.int8(3), "first": [0], "one": 1}
    proto = model(f"(float[N] x) => (y) {{ {nodes} }}", opset=21, **weights)
    session = Cpu().open(proto.SerializeToString())
    assert_same(session.run(None, {"x": normal(4)}), reference(proto, {"x": normal(4)}))


@pytest.mark.parametrize("in_a_fallback", [False, True])
def test_nor_does_it_round_a_tensor_at_a_cut(in_a_fallback, bundle):
    nodes = """a = Abs(x)  t = Transpose<perm = [1, 0]>(a)  q = QuantizeLinear(t, scale, zero)
        d = DequantizeLinear(q, scale, zero)  e = Exp(d)  y = Add(a, e)"""
    proto = model(f"(float[N,N] x) => (y) {{ {nodes} }}", scale=np.float32(0.3), zero=np.uint8(3))
    on_cpu = ["Add"] if in_a_fallback else ["Abs", "Transpose", "*Linear", "Exp"]
    shapes = {"x": ((1, 1), (2, 2), (3, 3))}
    trtsub.compile(proto, bundle, backend="openvino", offload="all", cpu_ops=on_cpu, shapes=shapes)
    feed = {"x": normal(4, 4) if in_a_fallback else normal(3, 3)}
    with trtsub.load(bundle, fallback="silent") as session:
        assert_same(session.run(None, feed), reference(proto, feed))
        assert runs(session)["engine_0"] == ((0, 1) if in_a_fallback else (1, 0))


def test_negative_axes_in_an_old_opset_give_the_right_rank_at_a_cut(bundle):
    nodes = "u = Unsqueeze<axes = [-3]>(x)  n = Neg(u)  s = Shape(n)  y = Expand(one, s)"
    proto = model(f"(float[3,N] x) => (int64[?,?,?] y) {{ {nodes} }}", opset=9, one=[1])
    options = {"dims": {"N": (4, 9)}, "cpu_ops": "Expand", "offload": "all"}
    trtsub.compile(proto, bundle, backend="openvino", **options)
    with trtsub.load(bundle, fallback="error") as session:
        assert session.run(None, {"x": normal(3, 5)})[0].shape == (1, 3, 5)
    assert runs(session) == {"engine_0": (1, 0)}


def test_a_normalization_of_dequantized_values_keeps_its_epsilon(opened):
    nodes = """q = QuantizeLinear(x, scale, zero)  d = DequantizeLinear(q, scale, zero)
        y = InstanceNormalization<epsilon = 0.01>(d, gain, gain)"""
    weights = {"scale": np.float32(0.1), "zero": np.int8(0), "gain": np.float32([1, 2])}
    proto, feed = model(f"(float[3,2,7] x) => (y) {{ {nodes} }}", **weights), {"x": normal(3, 2, 7)}
    with opened(proto, check=False) as session:
        assert_same(session.run(None, feed), reference(proto, feed))


@pytest.mark.parametrize("backend", ["tensorrt-rtx", "openvino"])
@pytest.mark.parametrize(
    "node",
    [
        "ai.onnx.ml.ArrayFeatureExtractor(table, i)",
        "com.microsoft.RotaryEmbedding(x, i, table, table)",
    ],
)
def test_a_lookup_that_a_converter_writes_checks_its_index(node, backend, bundle, gpu):
    more = ", float[1,2,16] x" * ("Rotary" in node)
    proto = model(f"(int64[1,2] i{more}) => (y) {{ y = {node} }}", table=normal(8, 8))
    proto.opset_import.add(domain="ai.onnx.ml", version=3)
    trtsub.compile(proto, bundle, backend=backend, require_full=True)
    gpu.know(bundle)
    rest = {"x": normal(1, 2, 16)} if "Rotary" in node else {}
    with trtsub.load(bundle, fallback="error") as session:
        good = rest | {"i": np.array([[1, 7]])}
        assert_same(session.run(None, good), reference(proto, good))
        with pytest.raises(trtsub.RequestError):
            session.run(None, rest | {"i": np.array([[1, 8]])})
