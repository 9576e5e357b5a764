"""Small graphs of the kinds that break partitioners."""

import numpy as np

import trtsub
from tests.support import (
    assert_same,
    cpu_reasons,
    engine_count,
    layout,
    model,
    normal,
    random_feed,
    reference,
    runs,
)

ROWS = {"x": ((1, 8), (4, 8), (16, 8))}


def test_outputs_that_are_read_again_or_are_inputs_or_constants(offload):
    proto = model(
        """(float[3,5] x) => (int64[3,2] best, int64[3,2] twice, float[3,2] c, float[3,5] x, int64[1] k) {
            top, best = TopK(x, k)
            twice = Add(best, best)
            c = Cos(top) }""",
        k=[2],
    )
    assert layout(offload(proto, cpu_ops=["Cos"])) == ["engine: top twice", "cpu: c", "cpu:"]


def test_a_1d_conv_plus_zeros_is_offloaded(offload):
    proto = model(
        """(float[1,3,T] x) => (float[1,3,T] y) {
            c = Conv(x, w, b)
            like = Shape(c)
            nothing = ConstantOfShape(like)
            s = Add(nothing, c)
            y = Sigmoid(s) }""",
        w=normal(3, 3, 1),
        b=normal(3),
    )
    report = offload(
        proto, [random_feed(proto, T=9)], shapes={"x": ((1, 3, 2), (1, 3, 8), (1, 3, 32))}
    )
    assert layout(report) == ["engine: c like nothing s y"]


def test_rows_whose_count_depends_on_the_data_may_be_none(offload):
    proto = model(
        """(float[5,3] x, bool[5] mask) => (float[K,3] y) {
            kept = Compress<axis = 0>(x, mask)
            y = MatMul(kept, w) }""",
        w=normal(3, 3),
    )
    feeds = [{"x": normal(5, 3), "mask": np.arange(5) < count} for count in (2, 0, 5)]
    assert layout(offload(proto, feeds)) == ["cpu: kept", "engine: y"]


def test_a_diamond_is_not_fused_into_a_cycle(offload):
    proto = model(
        "(float[8] x) => (float[8] y) { top = Abs(x) left = Exp(top) right = Cos(top) y = Mul(left, right) }"
    )
    report = offload(proto, cpu_ops="Cos")
    assert layout(report) == ["engine: top", "cpu: right", "engine: left y"]


def test_doubles_are_not_narrowed(offload):
    proto = model(
        "(double[3] x) => (double[3] y) { a = Add(x, speck) b = Sub(a, x) y = Div(b, speck) }",
        speck=1e-11,
    )
    report = offload(proto)
    assert layout(report) == ["cpu: a b y"]
    assert "float64" in cpu_reasons(report)["a"]


def test_branches_of_different_rank_leave_the_rest_offloaded(offload):
    proto = model(
        """(float[1,6] x, bool flat) => (float[] y) {
            a = Exp(x)
            b = If(flat) <
                then_branch = t () => (float[6] squeezed) { squeezed = Squeeze(a) },
                else_branch = e () => (float[1,6] same) { same = Neg(a) }>
            y = Abs(b) }"""
    )
    report = offload(proto, [{"x": normal(1, 6), "flat": np.array(flat)} for flat in (True, False)])
    assert layout(report)[0] == "engine: a"
    assert cpu_reasons(report).keys() == {"b", "y"}


def test_interleaved_branches_need_one_engine_unless_in_file_order(offload):
    proto = model(
        """(float[8] x) => (float[8] e3, float[8] c2) {
            e1 = Abs(x)  c1 = Cos(x)  e2 = Sqrt(e1)  c2 = Cos(c1)  e3 = Exp(e2) }"""
    )
    assert layout(offload(proto, cpu_ops="Cos")) == ["cpu: c1 c2", "engine: e1 e2 e3"]
    assert engine_count(offload(proto, cpu_ops="Cos", order="file")) == 3


def test_an_inner_branch_captures_from_two_scopes_up(offload):
    proto = model(
        """(float[3] x, bool p, bool q) => (float[3] y) {
            a = Exp(x)
            y = If(p) <
                then_branch = outer () => (float[3] o) {
                    o = If(q) <
                        then_branch = inner () => (float[3] i) { c = Cos(a)  i = Sub(c, x) },
                        else_branch = other () => (float[3] j) { j = Abs(a) }> },
                else_branch = plain () => (float[3] k) { k = Identity(x) }> }"""
    )
    feeds = [
        {"x": normal(3), "p": np.array(p), "q": np.array(q)}
        for p in (True, False)
        for q in (True, False)
    ]
    report = offload(proto, feeds, cpu_ops="Cos")
    kinds = [line.split(":")[0] for line in layout(report)]
    assert (kinds.count("engine"), len(cpu_reasons(report))) == (4, 3)


def test_requests_outside_the_range_are_answered_and_counted(bundle, gpu):
    proto = model("(float[N,8] x) => (float[N,8] y) { y = LogSoftmax(x) }")
    trtsub.compile(proto, bundle, shapes=ROWS)
    gpu.know(bundle)
    with trtsub.load(bundle, fallback="silent") as session:
        for rows in 4, 17, 0, 17:
            feed = random_feed(proto, N=rows)
            assert_same(session.run(None, feed), reference(proto, feed))
    assert runs(session) == {"engine_0": (1, 3)}
    assert session.stats()["engine_0"]["fallbacks"] == {"out_of_range": 3}
    assert session.stats()["engine_0"]["missed"] == [
        {"input": "x", "shape": [17, 8], "count": 2},
        {"input": "x", "shape": [0, 8], "count": 1},
    ]


def test_dimensions_that_share_a_placeholder_name_may_differ(offload):
    proto = model('(float[1,2,"?","?"] x) => (float[1,2,1,1] y) { y = GlobalMaxPool(x) }')
    shapes = {"x": ((1, 2, 4, 8), (1, 2, 6, 16), (1, 2, 7, 32))}
    assert layout(offload(proto, [{"x": normal(1, 2, 5, 20)}], shapes=shapes)) == ["engine: y"]


def test_a_scalar_crosses_cuts_as_a_scalar(offload):
    proto = model(
        """(float[2,3] x) => (float[2,3] y, float c) {
            most = ReduceMax<keepdims = 0>(x)
            c = Cos(most)
            y = Sub(x, c) }"""
    )
    assert layout(offload(proto, cpu_ops="Cos")) == ["engine: most", "cpu: c", "engine: y"]


def test_a_sequence_never_enters_an_engine(offload):
    proto = model(
        """(float[2,3] x, int64 which) => (float[2,3] y) {
            a = Exp(x)
            both = SequenceConstruct(a, x)
            chosen = SequenceAt(both, which)
            y = Abs(chosen) }"""
    )
    report = offload(proto, [{"x": normal(2, 3), "which": np.array(1)}])
    assert layout(report) == ["engine: a", "cpu: both chosen", "engine: y"]


def test_a_size_from_the_cpu_becomes_a_shape_tensor_with_a_range(offload):
    proto = model(
        """(float[N,8] x, float[8] row) => (float[N,8] y) {
            size = Shape(x)
            y = Expand(row, size) }"""
    )
    report = offload(
        proto, [random_feed(proto, N=n) for n in (1, 16, 3)], shapes=ROWS, cpu_ops="Shape"
    )
    assert layout(report) == ["cpu: size", "engine: y"]
    assert report.to_dict()["segments"][1]["engine"]["values"] == {
        "size": [[1, 8], [4, 8], [16, 8]]
    }


def test_a_uint8_image_enters_an_engine(offload):
    proto = model(
        """(uint8[1,4,4,3] image) => (float[1,2,4,4] y) {
            planar = Transpose<perm = [0,3,1,2]>(image)
            real = Cast<to = 1>(planar)
            y = Conv(real, w) }""",
        w=normal(2, 3, 1, 1),
    )
    report = offload(proto)
    assert engine_count(report) == 1
    assert "y" not in cpu_reasons(report)
