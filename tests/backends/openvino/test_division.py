"""Integer Div and Mod, which OpenVINO by itself computes in float32."""

import numpy as np
import pytest

import trtsub
from tests.support import assert_same, cpu_reasons, layout, model, normal, reference

OPTIONS = {"backend": "openvino", "offload": "all"}
EDGES = [1, 2, 3, 7, 41, 2**24 - 1, 2**24 + 1, 123456789, 2**30, 2**31 - 2, 2**31 - 1]
ALL_THREE = "q = Div(x, k)  m = Mod(x, k)  f = Mod<fmod = 1>(x, k)"


def spread(seed, count):
    """Of every magnitude and both signs, and never zero."""
    generator = np.random.default_rng(seed)
    return (2 ** generator.uniform(0, 31, count)).astype(int) * generator.choice([-1, 1], count)


def assert_exact(proto, bundle, feed, expected_layout, **options):
    assert layout(trtsub.compile(proto, bundle, **OPTIONS, **options)) == [expected_layout]
    with trtsub.load(bundle, fallback="error") as session:
        assert_same(session.run(None, feed), reference(proto, feed))


@pytest.mark.parametrize(("dtype", "rows"), [("int32", "N"), ("int64", "523")])
def test_any_operands_of_32_bits(dtype, rows, bundle):
    signed = [*EDGES, *(-each for each in EDGES)]
    x, k = np.r_[0, signed, spread(0, 500)], np.r_[signed, spread(1, 78)]
    result = f"{dtype}[{rows},100]"
    proto = model(
        f"({dtype}[{rows},1] x, {dtype}[100] k) => ({result} q, {result} m, {result} f) {{ {ALL_THREE} }}"
    )
    feed = {"x": x[:, None].astype(dtype), "k": k.astype(dtype)}
    assert_exact(proto, bundle, feed, "engine: q m f", samples=[feed])


@pytest.mark.parametrize("k", [3, -41, 2**24 + 1])
def test_a_constant_divisor(k, bundle):
    proto = model(
        f"(int64[999] x) => (int64[999] q, int64[999] m, int64[999] f) {{ {ALL_THREE} }}", k=k
    )
    feed = {"x": np.r_[1 - 2**31, 0, EDGES, spread(0, 986)]}
    assert_exact(proto, bundle, feed, "engine: q m f")


def test_a_flat_index_becomes_a_row_and_a_column(bundle):
    proto = model(
        """(float[2,15] scores) => (int64[2,4] row, int64[2,4] column) {
            top, at = TopK(scores, four)  row = Div(at, three)  column = Mod(at, three) }""",
        four=[4],
        three=3,
    )
    assert_exact(proto, bundle, {"scores": normal(2, 15)}, "engine: top row column")


def test_a_divisor_past_32_bits_stays_on_the_cpu(bundle):
    proto = model("(int64[2] x) => (int64[2] y) { y = Mod(x, k) }", k=10**10)
    assert "more than 32 bits" in cpu_reasons(trtsub.compile(proto, bundle, **OPTIONS))["y"]
