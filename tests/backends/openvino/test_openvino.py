import os
import subprocess
import sys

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
)
from trtsub.backends.openvino.library import load_openvino

HYBRID = model(
    "(float[N,64,64] x) => (float[N] y, float[N,64,64] m) { m = MatMul(x, w)  d = Det(m)  y = Tanh(d) }",
    w=normal(64, 64) / 40,
)
SHAPES = {"x": ((0, 64, 64), (2, 64, 64), (4, 64, 64))}


def compiled(proto, bundle, **options):
    return trtsub.compile(proto, bundle, **{"backend": "OpenVINO", "offload": "all"} | options)


def assert_answers(proto, bundle, *feeds, fallback="error"):
    with trtsub.load(bundle, fallback=fallback) as session:
        for feed in feeds:
            assert_same(session.run(None, feed), reference(proto, feed))
        return session.stats()


def test_engines_run_beside_an_op_that_it_lacks_and_fp32_means_fp32(bundle):
    report = compiled(HYBRID, bundle, shapes=SHAPES)
    assert layout(report) == ["engine: m", "cpu: d", "engine: y"]
    assert "No conversion rule" in cpu_reasons(report)["d"]
    feeds = [random_feed(HYBRID, seed, N=count) for seed, count in enumerate((2, 2, 4, 1, 9))]
    with trtsub.load(bundle, fallback="silent") as session:
        results = [session.run(None, feed) for feed in feeds]
    for feed, outputs in zip(feeds, results, strict=True):
        assert_same(outputs, reference(HYBRID, feed), 1e-5)
    assert runs(session) == {"engine_0": (4, 1), "engine_1": (4, 1)}
    assert trtsub.verify(bundle).ran == "plan"


def test_inputs_of_any_layout_and_type_are_left_unchanged(bundle):
    proto = model(
        """(float[2,2] x, float16[2] h, int64 n, bool[2] p, uint8[2] u) => (float[2,2] y, float16[2] g, int64 m, bool[2] q, uint8[2] v) {
            y = Relu(x)  g = Neg(h)  m = Neg(n)  q = Not(p)  v = Identity(u) }"""
    )
    compiled(proto, bundle, require_full=True)
    with trtsub.load(bundle, fallback="error") as session:
        for x in normal(2, 2), normal(2, 2).T, np.broadcast_to(normal(2), (2, 2)):
            feed, before = random_feed(proto) | {"x": x}, x.copy()
            assert_same(session.run(None, feed), reference(proto, feed | {"x": before}))
            assert_same([x], [before])


def test_loading_compiles_nothing(bundle, monkeypatch):
    compiled(HYBRID, bundle, shapes=SHAPES)
    for method in "compile_model", "read_model":
        monkeypatch.setattr(load_openvino().Core, method, None)
    with trtsub.load(bundle, fallback="error") as session:
        session.run(None, random_feed(HYBRID, N=1))
    assert session.get_providers()[0] == "OpenVINOExecutionProvider"


def test_it_is_never_picked_in_tensorrts_place_and_refuses_tensorrts_settings():
    assert trtsub.explain(HYBRID, shapes=SHAPES).to_dict()["backend"].startswith("tensorrt")
    with pytest.raises(trtsub.OptionError, match="target is TensorRT's setting"):
        trtsub.explain(HYBRID, shapes=SHAPES, backend="openvino", target="8.9")


def test_placement_is_measured_where_engines_run(bundle):
    # A cut is charged more than this whole engine's node takes, whatever the clock says.
    proto = model("(float[2,2] x) => (float y) { d = Det(x)  y = Neg(d) }")
    report = compiled(proto, bundle, offload="profitable")
    assert (layout(report), report.to_dict()["placement"]) == (["cpu: d y"], "measured")
    assert "was measured at" in cpu_reasons(report)["y"]
    assert trtsub.explain(proto, backend="openvino").to_dict()["placement"] == "estimated"


def test_no_process_imports_the_telemetry_or_writes_to_the_home_folder(tmp_path):
    # A stand-in for the telemetry package, found first, which tells on whoever imports it.
    (tmp_path / "openvino_telemetry.py").write_text(
        f"open({str(tmp_path / 'told')!r}, 'w')\nraise SystemExit"
    )
    (home := tmp_path / "home").mkdir()
    environment = os.environ | {"HOME": str(home), "PYTHONPATH": str(tmp_path)}
    doctor = subprocess.run(
        [sys.executable, "-m", "trtsub", "doctor"], env=environment, capture_output=True, text=True
    )
    assert "; runs here" in next(line for line in doctor.stdout.splitlines() if "openvino" in line)
    assert not (tmp_path / "told").exists()
    assert not (home / "intel").exists()
    subprocess.run([sys.executable, "-c", "import openvino"], env=environment)
    assert (tmp_path / "told").exists()


@pytest.mark.parametrize("excludes", [0, 1])
def test_a_feature_that_it_gets_wrong_stays_on_the_cpu(bundle, excludes):
    proto = model(
        f"""(float[1,1,8,8] x) => (float[1,1,4,4] y) {{
            r = Relu(x)  y = Resize<mode = "cubic", exclude_outside = {excludes}>(r, , scales) }}""",
        scales=np.float32([1, 1, 0.5, 0.5]),
    )
    report = compiled(proto, bundle)
    wrong = {"y": "openvino gives wrong results for Resize with 'exclude_outside' set"}
    assert cpu_reasons(report) == (wrong if excludes else {})
    assert_answers(proto, bundle, random_feed(proto))


def test_inputs_that_it_cannot_share_outlive_the_run(bundle):
    """Each is copied. A copy that was freed early would be overwritten by the next."""
    proto = model(
        "(float[64,64] a, float[64,64] b, float[64,64] c) => (float[64,64] y) { d = Sub(a, b)  y = Mul(d, c) }"
    )
    assert not cpu_reasons(compiled(proto, bundle))
    feed = {name: array.T for name, array in random_feed(proto).items()}
    assert_answers(proto, bundle, feed)


def test_an_engine_takes_the_int64_of_a_cpu_segment(bundle):
    proto = model(
        "(float[4,8] x) => (float[4,8] y) { i = ArgMax<axis = 1, keepdims = 0>(x)  y = Gather(w, i) }",
        w=normal(8, 8),
    )
    assert list(cpu_reasons(compiled(proto, bundle, cpu_ops=["ArgMax"]))) == ["i"]
    assert assert_answers(proto, bundle, random_feed(proto))["engine_0"]["engine_runs"] == 1


def test_a_request_beyond_32_bits_falls_back(bundle):
    proto = model("(int64[2] x) => (int64[2] y) { y = Add(x, x) }")
    compiled(proto, bundle)
    feeds = {"x": np.array([1, 2])}, {"x": np.array([1, 1_700_000_000_000])}
    stats = assert_answers(proto, bundle, *feeds, fallback="silent")["engine_0"]
    assert (stats["engine_runs"], stats["fallbacks"]) == (1, {"unsafe_values": 1})


@pytest.mark.parametrize(
    ("op", "x", "k", "why"),
    [
        ("Sub", np.uint8([1]), np.uint8(2), "saturates"),
        ("Add", np.int64([1]), np.int64(10**10), "32 bits"),
    ],
)
def test_integer_arithmetic_that_it_gets_wrong_stays_on_the_cpu(bundle, op, x, k, why):
    proto = model(f"({x.dtype}[1] x) => ({x.dtype}[1] y) {{ y = {op}(x, k) }}", k=k)
    assert why in cpu_reasons(compiled(proto, bundle))["y"]
    assert_answers(proto, bundle, {"x": x})


def test_sizes_are_divided_in_the_engine(bundle):
    proto = model(
        "(float[N] x) => (float[M] y) { s = Shape(x)  h = Div(s, two)  y = Slice(x, h, end) }",
        two=np.int64([2]),
        end=np.int64([2**63 - 1]),
    )
    assert not cpu_reasons(compiled(proto, bundle, shapes={"x": ((2,), (4,), (8,))}))
    assert_answers(proto, bundle, {"x": normal(5)})


def test_a_loop_of_no_turns_stacks_nothing(bundle):
    proto = model(
        """(float[2] x, int64 k) => (float[2] y, float[K,2] z) {
            y, z = Loop(k, , x) <body = b (int64 i, bool c, float[2] u) => (bool d, float[2] v, float[2] s) {
                d = Identity(c)  v = Add(u, u)  s = Neg(u) }> }"""
    )
    assert not cpu_reasons(compiled(proto, bundle))
    with trtsub.load(bundle, fallback="silent") as session:
        for feed in ({"x": normal(2), "k": np.array(k)} for k in (0, 2, 0, -1, 1)):
            assert_same(session.run(None, feed), reference(proto, feed))
    assert runs(session) == {"engine_0": (2, 3)}


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16", "int8"])
def test_a_square_weight_is_read_as_it_is_and_transposed(bundle, precision):
    proto = model(
        "(float[4,64] x) => (float[4,64] y) { a = Gemm<transB = 1>(x, w)  y = MatMul(a, w) }",
        w=normal(64, 64),
    )
    feed = random_feed(proto)
    assert not cpu_reasons(compiled(proto, bundle, precision=precision, samples=[feed]))
    result = trtsub.verify(bundle, [feed])
    assert (result.ok, result.ran) == (True, "plan")


def test_a_product_with_a_vector_keeps_its_shape_in_int8(bundle):
    proto = model("(float[8] x) => (float[8] y) { y = MatMul(x, w) }", w=normal(8, 8))
    feed = random_feed(proto)
    assert not cpu_reasons(compiled(proto, bundle, precision="int8", samples=[feed]))
    assert_answers(proto, bundle, feed)
