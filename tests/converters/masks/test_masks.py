"""`y[mask] = f(x[mask])` is one engine where rows stay apart, and is left alone otherwise."""

import numpy as np
import pytest

import trtsub
from tests.network import parsed_session
from tests.support import (
    assert_same,
    cpu_reasons,
    engine_count,
    layout,
    model,
    normal,
    reference,
    runs,
    source_ops,
)

SHAPES = {"x": ((1, 4), (8, 4), (32, 4))}
# Some rows are selected, then none, then all, then only the last.
FEEDS = [
    {"x": x}
    for x in (normal(9, 4), -abs(normal(5, 4)), abs(normal(32, 4)), np.float32([[-9] * 4, [1] * 4]))
]
CONSTANTS = {
    "w": normal(4, 4),
    "table": normal(40, 4),
    "zero": np.float32(0),
    "ten": np.float32(10),
    "i0": np.int64(0),
    "i1": np.int64(1),
    "first": np.int64([0]),
    "second": np.int64([1]),
    "last": np.int64([-1]),
    "four": np.int64([4]),
    "column": np.int64([-1, 1]),
}
MASK = "lead = Gather<axis = 1>(x, i0)  mask = Greater(lead, zero)"
SELECT = "found = NonZero(mask)  at = Transpose(found)  rows = GatherND(x, at)"
WIDE = """tall = Unsqueeze(mask, last)  size = Shape(x)  wide = Expand(tall, size)
    cells = NonZero(wide)  each = Transpose(cells)"""
NUMBERED = "found = NonZero(mask)  both = Shape(found)  n = Gather(both, i1)  r = Range(i0, n, i1)"
PUT_BACK = "y = ScatterND(x, at, f)"


def masked(body, select=SELECT, put_back=PUT_BACK, inputs="", opset=18):
    text = f"(float[N,4] x{inputs}) => (float[N,4] y) {{ {MASK} {select} {body} {put_back} }}"
    return model(text, opset, **CONSTANTS)


SEPARATE = {
    "layers": masked("m = MatMul(rows, w)  f = Softmax<axis = 1>(m)"),
    "NaN where not selected": masked(
        "l = Gather<axis = 1>(rows, first)  s = Log(l)  f = Mul(rows, s)"
    ),
    "a bad index where not selected": masked(
        """l = Gather<axis = 1>(rows, i0)  m = Mul(l, ten)  n = Neg(m)  r = Exp(n)
        t = Mul(r, ten)  i = Cast<to = 7>(t)  f = Gather(table, i)"""
    ),
    "TorchScript's assignment": masked(
        f"""s = Tanh(rows)  {WIDE}  flat = Reshape(s, last)  n = Shape<end = 1>(each)
        f = Slice(flat, first, n, first)""",
        put_back="y = ScatterND(x, each, f)",
    ),
    "dynamo's assignment": masked(
        f"""s = Tanh(rows)  {WIDE}  ones = Cast<to = 7>(mask)  n = ReduceSum(ones)
        shape = Concat<axis = 0>(n, four)  e = Expand(s, shape)  f = Reshape(e, last)""",
        put_back="y = ScatterND(x, each, f)",
    ),
    "Compress": masked(
        "f = Exp(rows)",
        "found = NonZero(mask) at = Transpose(found) rows = Compress<axis = 0>(x, mask)",
    ),
    "a column set in each row": masked(
        """size = Shape(rows)  n = Gather(size, i0)  r = Range(i0, n, i1)  number = Reshape(r, column)
        s = Shape(number)  c = Expand(second, s)  where = Concat<axis = 1>(number, c)
        most = ReduceMax<keepdims = 0>(rows, second)  f = ScatterND(rows, where, most)"""
    ),
    "rows packed at the front": masked(
        "size = Shape(rows)  n = Gather(size, i0)  r = Range(i0, n, i1)  front = Reshape(r, column)",
        put_back="y = ScatterND(x, front, rows)",
    ),
    "opset 11": model(
        f"(float[N,4] x) => (float[N,4] y) {{ {MASK} {SELECT} f = Softmax(rows) {PUT_BACK} }}",
        11,
        **CONSTANTS,
    ),
}
MIXING = {
    "f": "f = Softmax<axis = 0>(rows)",
    "mean": "mean = ReduceMean(rows, first)  f = Sub(rows, mean)",
    "total": "total = CumSum(rows, i0)  f = Relu(total)",
    "real": "n = Shape<end = 1>(rows)  real = Cast<to = 1>(n)  f = Div(rows, real)",
    "gram": "t = Transpose(rows)  gram = MatMul(t, rows)  f = MatMul(rows, gram)",
}


@pytest.mark.parametrize("case", SEPARATE)
def test_rows_that_stay_apart_are_one_engine(case, wholly, bundle):
    proto = SEPARATE[case]
    wholly(proto, "PaddedSelection", FEEDS, shapes=SHAPES)
    with parsed_session(bundle) as session:
        for feed in FEEDS:
            assert_same(session.run(None, feed), reference(proto, feed))


def test_a_bad_index_in_a_selected_row_raises(wholly, bundle):
    proto = masked("l = Gather<axis = 1>(rows, i1)  i = Cast<to = 7>(l)  f = Gather(table, i)")
    wholly(proto, "PaddedSelection", FEEDS, shapes=SHAPES)
    with parsed_session(bundle, fallback="silent") as session:
        for index in 40, -41:
            with pytest.raises(trtsub.RequestError):
                session.run(None, {"x": np.float32([[1, index, 0, 0], [1, 2, 0, 0]])})
        for lead in 1, -1:
            feed = {"x": np.float32([[-1, 40, 0, 0], [lead, -40, 0, 0]])}
            assert_same(session.run(None, feed), reference(proto, feed))
    assert runs(session)["engine_0"][0] == 2


@pytest.mark.parametrize("column", [4, -5])
def test_nor_is_a_bad_column_taken_for_one_of_the_next_row(column, wholly, bundle):
    proto = masked(
        """l = Gather<axis = 1>(rows, second)  t = Tanh(l)  f = Reshape(t, last)  r = Div(l, ten)
        c = Cast<to = 7>(r)  both = Concat<axis = 1>(at, c)""",
        put_back="y = ScatterND(x, both, f)",
    )
    wholly(proto, "PaddedSelection", FEEDS, shapes=SHAPES)
    x = np.float32([[-1, 0, 0, 0], [1, 10 * column, 0, 0], [-1, 0, 0, 0]])
    with parsed_session(bundle, fallback="silent") as session, pytest.raises(trtsub.RequestError):
        session.run(None, {"x": x})


@pytest.mark.parametrize("culprit", MIXING)
def test_rows_that_mix_are_left_alone_and_the_reason_says_where(culprit, offload):
    feeds = [FEEDS[0], FEEDS[2]]
    report = offload(masked(MIXING[culprit]), feeds, shapes=SHAPES)
    assert f"'{culprit}' may mix them" in cpu_reasons(report)["found"]


@pytest.mark.parametrize(
    "source",
    [
        "flat = Reshape(pictures, last)  n = Shape<end = 1>(each)  f = Slice(flat, first, n)",
        """ones = Cast<to = 7>(mask)  n = ReduceSum(ones)  shape = Concat<axis = 0>(n, four)
        e = Expand(pictures, shape)  f = Reshape(e, last)""",
        f"{NUMBERED}  e = Gather(pictures, r)  f = Reshape(e, last)",
        f"{NUMBERED}  c = Reshape(r, column)  e = GatherND(pictures, c)  f = Reshape(e, last)",
    ],
)
def test_masked_scatter_takes_as_many_values_as_it_needs(source, bundle):
    proto = masked(source, WIDE, "y = ScatterND(x, each, f)", ", float[P,4] pictures")
    feeds = [each | {"pictures": normal(int((each["x"][:, 0] > 0).sum()), 4)} for each in FEEDS]
    shapes = SHAPES | {"pictures": ((0, 4), (2, 4), (32, 4))}
    assert engine_count(trtsub.compile(proto, bundle, shapes=shapes, require_full=True)) == 1
    with parsed_session(bundle) as session:
        for feed in feeds:
            assert_same(session.run(None, feed), reference(proto, feed))


def test_an_empty_axis_after_the_first(converted):
    proto = model(
        f"""(float[B,T,4] x) => (float[B,T,4] y) {{
            lead = Gather<axis = 2>(x, i0)  mask = Greater(lead, zero)
            {SELECT}  f = Exp(rows)  {PUT_BACK} }}""",
        **CONSTANTS,
    )
    feeds = [{"x": normal(*shape)} for shape in ((2, 3, 4), (2, 0, 4), (0, 3, 4))]
    shapes = {"x": ((0, 0, 4), (2, 3, 4), (4, 4, 4))}
    converted(proto, "NonZero", "PaddedSelection", feeds, shapes=shapes)


def test_a_scale_for_each_selected_row_is_left_alone():
    proto = masked("f = LayerNormalization(rows, scales)", inputs=", float[P,4] scales")
    report = trtsub.explain(proto, shapes=SHAPES | {"scales": SHAPES["x"]}, offload="all")
    assert "'f' may mix them" in cpu_reasons(report)["found"]


def test_a_sum_into_the_result_is_left_alone():
    proto = masked("f = Exp(rows)", put_back='y = ScatterND<reduction = "add">(x, at, f)')
    assert "found" in cpu_reasons(trtsub.explain(proto, shapes=SHAPES, offload="all"))


def test_heavy_work_is_left_alone():
    proto = model(
        f"""(float[N,1024] x) => (float[N,1024] y) {{ {MASK} {SELECT} f = MatMul(rows, w) {PUT_BACK} }}""",
        **CONSTANTS | {"w": normal(1024, 1024)},
    )
    reasons = [
        cpu_reasons(trtsub.explain(proto, shapes={"x": (rows, 1024)}, offload="all"))
        for rows in (8, 4096)
    ]
    assert reasons[0] == {}
    assert "would cost more than the cut" in reasons[1]["found"]


def test_the_fallback_and_the_report_keep_the_models_own_nodes(wholly, bundle):
    proto = SEPARATE["layers"]
    report = wholly(proto, feeds=FEEDS[:1], shapes=SHAPES)
    assert layout(report) == ["engine: lead mask found at rows m f y"]
    assert "NonZero" in source_ops(bundle, "engine_0.original")
    with trtsub.load(bundle, fallback="silent") as session:
        feed = {"x": normal(40, 4)}
        assert_same(session.run(None, feed), reference(proto, feed))
        assert runs(session) == {"engine_0": (0, 1)}


def test_a_node_that_is_wanted_on_the_cpu_stays_there(offload):
    report = offload(SEPARATE["layers"], FEEDS[:1], shapes=SHAPES, cpu_ops="Softmax")
    assert set(cpu_reasons(report)) == {"found", "f"}
    assert engine_count(report) == 3
