import numpy as np

import trtsub
from tests.support import cpu_reasons, layout, model, normal, random_feed, segments

FILLED = model(
    "(int64[2] size) => (float[A,B] y) { ones = Expand(one, size)  y = Exp(ones) }",
    one=np.float32(1),
)
LOOPED = model(
    """(float[2] x, int64 n) => (float[N,2] y) {
        rows = Loop(n, "") <body = b (int64 i, bool go) => (bool on, float[2] row) {
            on = Identity(go)  row = Cos(x) }>
        y = Exp(rows) }"""
)


def last_engine(report):
    return segments(report)[-1]["engine"]


def test_inner_ranges_follow_from_the_inputs(offload):
    proto = model(
        """(float[N,1,T] x) => (float[N,2,U] y) {
            c = Conv<strides = [2]>(x, w)  s = Cos(c)  y = Relu(s) }""",
        w=normal(2, 1, 3),
    )
    shapes = {"x": ((1, 1, 5), (2, 1, 11), (4, 1, 21))}
    report = offload(proto, [random_feed(proto, N=3, T=8)], shapes=shapes, cpu_ops="Cos")
    assert last_engine(report)["shapes"] == {"s": [[1, 2, 2], [2, 2, 5], [4, 2, 10]]}


def test_samples_give_ranges_and_warn_of_a_pinned_dimension():
    proto = model("(float[N,T] x) => (float[N,T] y) { y = Relu(x) }")
    samples = ({"x": normal(1, length)} for length in (3, 9, 5))
    report = trtsub.explain(proto, samples=samples)
    assert last_engine(report)["shapes"] == {"x": [[1, 3], [1, 5], [1, 9]]}
    assert "pin dimension 'N' to 1" in report.to_dict()["warnings"][0]
    overruled = trtsub.explain(proto, samples=[{"x": normal(1, 3)}], shapes={"x": (2, 7)})
    assert last_engine(overruled)["shapes"] == {"x": [[2, 7]] * 3}


def test_an_input_that_decides_a_shape_needs_its_values(offload):
    feeds = [{"size": np.array([2, 3])}]
    assert "shape_values" in cpu_reasons(offload(FILLED, feeds))["ones"]
    report = offload(FILLED, feeds, shape_values={"size": ((1, 1), (2, 2), (4, 4))})
    assert layout(report) == ["engine: ones y"]


def test_a_data_dependent_size_comes_from_samples_or_the_user_or_costs_its_readers(offload):
    feeds = [{"x": normal(2), "n": np.array(4)}]
    unbounded = offload(LOOPED, feeds, cpu_ops="Cos")
    assert "'rows' depends on the data" in cpu_reasons(unbounded)["y"]
    sampled = offload(LOOPED, feeds, cpu_ops="Cos", samples=feeds)
    assert last_engine(sampled)["shapes"] == {"rows": [[2, 2], [4, 2], [8, 2]]}
    given = offload(LOOPED, feeds, cpu_ops="Cos", shapes={"rows": ((1, 2), (3, 2), (5, 2))})
    assert last_engine(given)["shapes"] == {"rows": [[1, 2], [3, 2], [5, 2]]}


def test_nonzero_is_bounded_by_its_input(offload):
    proto = model("(float[2,3] x) => (int64[2,K] y) { at = NonZero(x)  y = Neg(at) }")
    assert last_engine(offload(proto))["shapes"] == {"at": [[2, 0], [2, 6], [2, 6]]}


def test_one_sample_is_the_opt_of_every_input(offload):
    proto = model(
        "(float[B,S] x, float[B,1] z, float[U] unused) => (float[B,S] y) { y = Add(x, z) }"
    )
    samples = [random_feed(proto, B=b, S=s, U=1) for b, s in ((1, 100), (2, 2), (3, 10))]
    shapes = last_engine(offload(proto, samples, samples=samples))["shapes"]
    assert shapes == {"x": [[1, 2], [3, 10], [3, 100]], "z": [[1, 1], [3, 1], [3, 1]]}


def test_dimensions_named_alike_that_differ_fall_back(bundle, gpu):
    proto = model("(float[N] x, float[N] z) => (float[N] y) { y = Add(x, z) }")
    trtsub.compile(proto, bundle, shapes=dict.fromkeys("xz", ((1,), (2,), (4,))))
    gpu.know(bundle)
    with trtsub.load(bundle, fallback="silent") as session:
        assert session.run(None, {"x": [1], "z": [1, 2]})[0].tolist() == [2, 3]
    assert session.stats()["engine_0"]["fallbacks"] == {"out_of_range": 1}
