"""Nodes that a backend refuses only for how they are written."""

import numpy as np
import pytest

from tests.converters.variants import side_by_side
from tests.support import cpu_reasons, model, normal, random_feed

BACKENDS = pytest.mark.parametrize("backend", ["openvino", "tensorrt-rtx"])
NO_LIMIT = 2**63 - 1


def test_a_slice_of_the_first_axes(converted):
    proto = side_by_side(
        "float[4,5,6] x",
        ["Slice(x, one, end)", 'Slice(x, starts, ends, "", steps)'],
        one=[1],
        end=[NO_LIMIT],
        starts=np.int32([3, 0]),
        ends=np.int32([0, 5]),
        steps=np.int32([-1, 2]),
    )
    converted(proto, "Slice", "SliceAxes")


def test_an_einsum_with_capitals(converted):
    equations = "BTD,DN->BTN", "aAb, bB -> BaA", "zaD,Db", "...D,DN->...N"
    calls = [f'Einsum<equation = "{each}">(x, w)' for each in equations]
    converted(side_by_side("float[2,3,4] x", calls, w=normal(4, 5)), "Einsum", "LowerCaseEinsum")


@pytest.mark.parametrize("opset", [11, 13])
@pytest.mark.parametrize(
    ("op", "variants"),
    [
        ("ArgMax", ["", "<keepdims = 0>"]),
        ("ArgMin", ["<axis = -1, keepdims = 0>"]),
    ],
)
def test_a_search_in_a_vector(op, variants, opset, converted):
    proto = side_by_side("float[N] x", [f"{op}{each}(x)" for each in variants], opset, "int64")
    feeds = [{"x": normal(size)} for size in (1, 6)]
    converted(proto, op, "VectorAsRow", feeds, shapes={"x": ((1,), (3,), (6,))})


def test_a_hardmax_of_a_vector(converted):
    converted(side_by_side("float[4] x", ["Hardmax(x)"]), "Hardmax", "VectorAsRow")


def test_the_last_of_equal_elements_in_a_vector(converted):
    proto = side_by_side("float[4] x", ["ArgMax<select_last_index = 1>(x)"], dtype="int64")
    converted(proto, "ArgMax", "VectorAsRow", [{"x": np.float32([1, 2, 2, 0])}])


@BACKENDS
@pytest.mark.parametrize(
    ("op", "node"),
    [
        ("MaxPool", "y, i = MaxPool<kernel_shape = [2, 2]>(x)"),
        ("MaxPool", 'y, "" = MaxPool<kernel_shape = [2, 2], dilations = [2, 2]>(x)'),
        ("LayerNormalization", "y, mean, spread = LayerNormalization(x, scale)"),
        ("Dropout", "a, mask = Dropout(x)  y = Sin(a)"),
    ],
)
def test_an_output_that_nothing_reads(op, node, backend, converted):
    proto = model(f"(float[1,2,5,5] x) => (float[] y) {{ {node} }}", scale=normal(5))
    converted(proto, op, "UnreadOutputs", backend=backend)


@pytest.mark.parametrize(("output", "reader"), [("i", ""), ("j", "j = Neg(i)")])
def test_an_output_that_is_read_stays(output, reader, answered):
    proto = model(
        f"""(float[1,2,5,5] x) => (float[] y, int64[] {output}) {{
            y, i = MaxPool<kernel_shape = [2, 2]>(x)  {reader} }}"""
    )
    assert "y" in cpu_reasons(answered(proto))


@pytest.mark.parametrize(
    ("op", "graph"),
    [
        (
            "NonMaxSuppression",
            "(float[1,6,4] b, float[1,1,6] s) => (int64[K,3] y) { y = NonMaxSuppression(b, s, ends, overlap) }",
        ),
        (
            "Loop",
            """(float[2] x) => (float[2] y) {
                y = Loop<body = b (int64 i, bool go, float[2] v) => (bool on, float[2] w) { w = Add(v, x)  on = Less(i, three) }>(turns, yes, x) }""",
        ),
        (
            "Concat",
            """(float[4,5] x, float[N] like) => (float[] y) {
                n = Shape(like)  both = Concat<axis = 0>(n, ends)  y = Slice(x, starts, both) }""",
        ),
    ],
    ids=["boxes", "turns", "the ends of a slice"],
)
def test_a_limit_that_means_no_limit(op, graph, converted):
    limits = {"ends": [NO_LIMIT], "turns": NO_LIMIT}
    proto = model(graph, **limits, three=3, yes=True, starts=[0, 1], overlap=np.float32([0.2]))
    shapes = {"like": ((1,), (2,), (4,))} if op == "Concat" else None
    converted(proto, op, "NarrowLimits", [random_feed(proto, N=3)], "openvino", shapes=shapes)


def test_a_huge_number_that_is_no_limit_stays_whole(answered):
    proto = model("(int64[1] x) => (int64[2] y) { y = Concat<axis = 0>(x, huge) }", huge=[NO_LIMIT])
    assert "32 bits" in cpu_reasons(answered(proto, backend="openvino"))["y"]


SQUEEZE = "(float[N,1,T,1] x) => (float[] {}) {{ a = Sin(x)  q = Squeeze(a)  y = Cos(q) }}"


@BACKENDS
def test_a_squeeze_where_no_dynamic_size_is_ever_one(backend, answered):
    feeds = [{"x": normal(n, 1, n + 1, 1)} for n in (2, 3, 4)]
    report = answered(
        model(SQUEEZE.format("y")), feeds, backend, shapes={"x": [f["x"].shape for f in feeds]}
    )
    assert cpu_reasons(report) == {}


@BACKENDS
@pytest.mark.parametrize("least", [0, 1])
def test_a_squeeze_where_a_dynamic_size_may_be_one(least, backend, answered):
    feeds = [{"x": normal(n, 1, 3, 1)} for n in (1, 2)]
    shapes = {"x": [(n, 1, 3, 1) for n in (least, 2, 4)]}
    assert "q" in cpu_reasons(answered(model(SQUEEZE.format("q")), feeds, backend, shapes=shapes))
