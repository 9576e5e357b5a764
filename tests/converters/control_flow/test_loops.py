"""Loops that only count, and loops whose iterations do not depend on each other."""

import numpy as np
import pytest

import trtsub
from tests.network import parsed_session
from tests.support import (
    assert_same,
    cpu_reasons,
    layout,
    model,
    normal,
    reference,
    segments,
    source_ops,
)

INTEGERS = {"zero": 0, "one": 1, "a0": [0], "a1": [1], "flat": [-1], "go": True}


@pytest.fixture
def as_parsed(wholly, bundle):
    """As `wholly`, and the network that TensorRT's parser made gives the same."""

    def check(proto, converter, feeds, **options):
        wholly(proto, converter, feeds, **options)
        with parsed_session(bundle) as session:
            for feed in feeds:
                assert_same(session.run(None, feed), reference(proto, feed))

    return check


def recurrent(count, first, condition):
    return model(
        f"""(float[T,4] x) => (float[?,4] y) {{
            shape = Shape(x)  n = Gather(shape, zero)  less = Sub(n, one)
            real = Cast<to = 1>(n)  starts = Less(nought, real)
            last_i, last_n, last_h, all = Loop({count}, {first}, zero, n, h0) <body = step
                (int64 iteration, bool c, int64 i, int64 most, float[4] h)
                => (bool c2, int64 i2, int64 most2, float[4] h2, float[4] out) {{
                row = Gather(x, i)  sum = Add(row, h)  h2 = Tanh(sum)  out = Identity(h2)
                i2 = Add(i, one)  most2 = Identity(most)  {condition} }}>
            flat_all = Reshape(all, rows)  y = Cos(flat_all) }}""",
        nought=np.float32(0),
        rows=[-1, 4],
        h0=normal(4),
        many=np.int64(2**40),
        **INTEGERS,
    )


@pytest.mark.parametrize(
    ("count", "first", "condition"),
    [
        ("n", "starts", "c2 = Less(i2, n)"),
        ('""', "go", "c2 = Less(i2, most)"),
        ('""', "starts", "a = Cast<to = 1>(i2)  b = Cast<to = 1>(most)  c2 = Less(a, b)"),
        (
            "many",
            "starts",
            "t2 = Add(one, iteration)  a = Less(t2, less)  b = Less(i2, n)  c2 = And(a, b)",
        ),
    ],
)
def test_a_condition_that_only_counts_is_dropped(as_parsed, count, first, condition):
    feeds = [{"x": normal(length, 4)} for length in (1, 2, 6)]
    as_parsed(recurrent(count, first, condition), "CountedLoop", feeds, dims={"T": (1, 6)})


def test_a_counted_loop_gives_a_cut_after_it_a_range(offload):
    proto, feeds = recurrent('""', "starts", "c2 = Less(i2, n)"), [{"x": normal(6, 4)}]
    report = offload(proto, feeds, dims={"T": (1, 6)}, cpu_nodes="flat_all")
    assert layout(report)[-2:] == ["cpu: flat_all", "engine: y"]


def test_a_condition_on_the_data_stays_and_its_count_bounds_what_follows(offload):
    proto = model(
        """(float[3] x, float limit) => (float[?,3] y) {
            last, all = Loop(six, go, x) <body = step (int64 iteration, bool c, float[3] h)
                => (bool c2, float[3] h2, float[3] out) {
                h2 = Sigmoid(h)  out = Identity(h2)
                top = ReduceMax<keepdims = 0>(h2)  c2 = Less(top, limit) }>
            y = Tanh(all) }""",
        six=6,
        go=True,
    )
    feeds = [{"x": normal(3), "limit": np.array(limit, np.float32)} for limit in (0, 2)]
    assert layout(offload(proto, feeds))[-1] == "engine: y"


BAGS = [
    {"ids": np.array([1, 7, 3, 3, 0, 5]), "edges": np.array([0, 2, 2, 5, 6])},
    {"ids": np.array([4]), "edges": np.array([0, 1])},
]
BAG_SIZES = {"dims": {"N": (1, 8), "E": (2, 6)}}
BAG_PORTS = "(int64[N] ids, int64[E] edges) => (float[?,3] y)"
BAG_COUNT = "size = Size(edges)  n = Sub(size, one)"


@pytest.mark.parametrize("reduction", ["ReduceSum", "ReduceMean", "ReduceMax"])
def test_embedding_bags_as_torchscript_exports_them(as_parsed, bundle, reduction):
    table = normal(8, 3)
    table[7, 1] = np.nan if reduction == "ReduceSum" else 1
    table[1, 0], table[5, 2] = -np.inf, np.inf
    proto = model(
        f"""{BAG_PORTS} {{ {BAG_COUNT}  weights = Cast<to = 1>(ids)
            y = Loop(n, go) <body = bag (int64 i, bool c) => (bool c2, float[3] sum) {{
                next = Add(i, one)  low = Gather(edges, i)  high = Gather(edges, next)
                from = Unsqueeze(low, a0)  to = Unsqueeze(high, a0)
                part = Slice(ids, from, to, a0)  rows = Gather(table, part)
                some = Slice(weights, from, to, a0)  column = Unsqueeze(some, a1)
                scaled = Mul(rows, column)  sum = {reduction}<keepdims = 0>(scaled, a0)
                c2 = Identity(c) }}> }}""",
        table=table,
        **INTEGERS,
    )
    as_parsed(proto, "IndependentIterations", BAGS, **BAG_SIZES)
    assert "Loop" not in source_ops(bundle)


@pytest.mark.parametrize("backend", ["tensorrt-rtx", "openvino"])
def test_many_bags_take_memory_in_proportion_to_their_ids(backend, answered):
    proto = model(
        f"""{BAG_PORTS} {{ {BAG_COUNT}
            y = Loop(n, go) <body = bag (int64 i, bool c) => (bool c2, float[3] sum) {{
                next = Add(i, one)  low = Gather(edges, i)  high = Gather(edges, next)
                from = Unsqueeze(low, a0)  to = Unsqueeze(high, a0)  part = Slice(ids, from, to, a0)
                rows = Gather(table, part)  sum = ReduceSum<keepdims = 0>(rows, a0)
                c2 = Identity(c) }}> }}""",
        table=normal(8, 3),
        **INTEGERS,
    )
    random = np.random.default_rng(0)
    # The bags overlap, and some are empty, count from the end, or reach past it.
    feeds = [
        {"ids": random.integers(0, 8, n), "edges": random.integers(-n - 2, n + 3, 200)}
        for n in (1, 2, 255, 256, 777)
    ]
    report = answered(
        proto, feeds, backend, 1e-3, dims={"N": (1, 65536), "E": (2, 2049)}, require_full=True
    )
    (engine,) = segments(report)
    assert engine["flops"] > 1000
    assert backend == "openvino" or engine["kernels"]["scratch_bytes"] < 20e6


def test_bags_of_more_rows_than_the_samples_had(answered):
    proto = model(
        """(float[1,3] row, int64[2] times, int64[2] edges) => (float[?,3] y) { rows = Tile(row, times)
            y = Loop(one, go) <body = bag (int64 i, bool c) => (bool c2, float[3] sum) {
                next = Add(i, one)  low = Gather(edges, i)  high = Gather(edges, next)
                from = Unsqueeze(low, a0)  to = Unsqueeze(high, a0)  part = Slice(rows, from, to, a0)
                sum = ReduceSum<keepdims = 0>(part, a0)  c2 = Identity(c) }> }""",
        **INTEGERS,
    )
    feeds = [
        {"row": normal(1, 3), "times": np.array([n, 1]), "edges": np.array([0, n])} for n in (4, 99)
    ]
    answered(proto, feeds, "openvino", samples=feeds[:1], require_full=True)


def test_embedding_bags_that_fill_a_sequence(as_parsed):
    proto = model(
        f"""{BAG_PORTS} {{ {BAG_COUNT}  rows = Gather(table, ids)  none = SequenceEmpty()
            filled, last = Loop("", go, none, zero) <body = bag
                (int64 iteration, bool c, seq(float) done, int64 i) => (bool c2, seq(float) more, int64 i2) {{
                k = Reshape(i, flat)  like = CastLike(a1, k)  k1 = Add(k, like)  k2 = Add(k1, a1)
                from = Slice(edges, k, k1)  to = Slice(edges, k1, k2)  empty = Equal(from, to)
                row = If(empty) <then_branch = a () => (float[1,3] r) {{ r = Identity(filler) }},
                    else_branch = b () => (float[1,3] r) {{
                        is_last = Equal(i, two)
                        part = If(is_last) <
                            then_branch = c () => (float[?,3] p) {{ p = Slice(rows, from, four) }},
                            else_branch = d () => (float[?,3] q) {{ q = Slice(rows, from, to) }}>
                        r = ReduceMean(part, a0) }}>
                more = SequenceInsert(done, row)  i2 = Add(i, one)  c2 = Less(i2, n) }}>
            joined = ConcatFromSequence<axis = 0>(filled)  y = Reshape(joined, three_wide) }}""",
        two=2,
        four=[4],
        three_wide=[-1, 3],
        table=normal(8, 3),
        filler=normal(1, 3),
        **INTEGERS,
    )
    as_parsed(proto, "IndependentIterations", BAGS, **BAG_SIZES)


CROP = 'coordinate_transformation_mode = "tf_crop_and_resize", extrapolation_value = 9.0'
BOXES = np.float32(
    [[0.1, 0.2, 0.7, 0.9], [0, 0, 1, 1], [0.5, -0.3, 1.2, 0.8], [0.9, 0.8, 0.1, 0.3]]
)
CORNERS = {"z": np.zeros(2, np.float32), "o": np.ones(2, np.float32)}


@pytest.mark.parametrize("picture", ["Identity(x)", "Gather(x, own)"])
def test_a_loop_of_crops_is_one_sampling(as_parsed, picture):
    batch = 2 if "Identity" in picture else 1
    proto = model(
        f"""(float[2,3,8,9] x, float[N,4] boxes) => (float[N,{batch},3,4,5] y) {{
            shape = Shape(boxes)  n = Gather(shape, zero)
            y = Loop(n, go) <body = step (int64 i, bool c) => (bool c2, float[{batch},3,4,5] crop) {{
                k = Unsqueeze(i, a0)  k1 = Add(k, a1)  own = Slice(owners, k, k1, a0)
                picture = {picture}  box = Gather(boxes, i)  low, high = Split<num_outputs = 2>(box)
                roi = Concat<axis = 0>(z, low, o, high)
                crop = Resize<mode = "linear", {CROP}>(picture, roi, "", sizes)  c2 = Identity(c) }}> }}""",
        sizes=[batch, 3, 4, 5],
        owners=[1, 0, 0, 1],
        **CORNERS | INTEGERS,
    )
    feeds = [{"x": normal(2, 3, 8, 9), "boxes": BOXES[:count]} for count in (1, 4)]
    as_parsed(proto, "IndependentIterations", feeds, dims={"N": (1, 4)})


@pytest.mark.parametrize("mode", ["linear", "nearest"])
@pytest.mark.parametrize("size", [(4, 5), (1, 3), (8, 5)])
def test_one_crop(as_parsed, mode, size):
    proto = model(
        f"""(float[2,3,8,9] x, float[4] box) => (float[2,3,{size[0]},{size[1]}] y) {{
            low, high = Split<num_outputs = 2>(box)  roi = Concat<axis = 0>(z, low, o, high)
            y = Resize<mode = "{mode}", {CROP}>(x, roi, "", sizes) }}""",
        sizes=[2, 3, *size],
        **CORNERS,
    )
    as_parsed(proto, "CropAndResize", [{"x": normal(2, 3, 8, 9), "box": box} for box in BOXES])


def test_each_remedy_for_a_size_in_a_body_works_when_it_is_followed():
    proto = model(
        """(float[2,4] x, int64[2,1] sizes) => (float[?] y) {
            y = Loop(two, go, none) <body = step (int64 i, bool c, float[?] done)
                => (bool c2, float[?] more) {
                row = Gather(x, i)  size = Gather(sizes, i)  part = Slice(row, a0, size)
                bent = Tanh(part)  last = Det(square)  far = Mul(bent, last)
                more = Concat<axis = 0>(done, far)  c2 = Identity(c) }> }""",
        two=2,
        none=np.zeros(0, np.float32),
        square=normal(30, 30) / 3,
        **INTEGERS,
    )
    options = {"offload": "all", "samples": [{"x": normal(2, 4), "sizes": np.array([[1], [3]])}]}
    reasons = " ".join(cpu_reasons(trtsub.explain(proto, **options)).values())
    assert "give samples" not in reasons
    assert "'done' changes shape from iteration to iteration; give its shapes" in reasons
    options["shapes"] = {"done": ((0,), (4,), (8,))}
    options["shape_values"] = {"size": (1, 2, 4)}
    assert "no range" not in " ".join(cpu_reasons(trtsub.explain(proto, **options)).values())


def by_iteration(body):
    return model(
        f"""(float[N,3] x) => (float[?,3] y) {{ shape = Shape(x)  n = Gather(shape, zero)
            y = Loop(n, go) <body = step (int64 i, bool c) => (bool c2, float[3] out) {{
                c2 = Identity(c)  k = Unsqueeze(i, a0)  {body} }}> }}""",
        **INTEGERS,
    )


@pytest.mark.parametrize("offset", ["flat", "a1"])
@pytest.mark.parametrize("then", ["Identity", "Tanh"])
def test_a_row_beyond_either_end_is_no_row(offset, then, bundle):
    row = f"from = Add(k, {offset})  to = Add(from, a1)  row = Slice(x, from, to, a0)"
    last = "row" if then == "Identity" else "bent"
    proto = by_iteration(f"{row}  bent = {then}(row)  out = ReduceSum<keepdims = 0>({last}, a0)")
    report = trtsub.compile(proto, bundle, backend="openvino", offload="all", dims={"N": (1, 6)})
    assert not cpu_reasons(report)
    with trtsub.load(bundle, fallback="silent") as session:
        for feed in {"x": normal(5, 3)}, {"x": normal(1, 3)}:
            assert_same(session.run(None, feed), reference(proto, feed))


def test_a_lookup_that_an_if_keeps_in_range_stays_in_its_loop(offload, bundle):
    proto = by_iteration(
        """j = Add(i, one)  fits = Less(j, n)  own = Slice(x, a0, a1, a0)
        out = If(fits) <then_branch = a () => (float[3] p) { p = Gather(x, j) },
            else_branch = b () => (float[3] q) { q = ReduceSum<keepdims = 0>(own, a0) }>"""
    )
    offload(proto, [{"x": normal(4, 3)}], dims={"N": (1, 6)})
    assert "Loop" in source_ops(bundle)


def test_a_bad_id_in_a_bag_raises(bundle):
    proto = model(
        f"""{BAG_PORTS} {{ {BAG_COUNT}
            y = Loop(n, go) <body = bag (int64 i, bool c) => (bool c2, float[3] sum) {{
                k = Unsqueeze(i, a0)  k1 = Add(k, a1)  from = Gather(edges, k)  to = Gather(edges, k1)
                part = Slice(ids, from, to, a0)  rows = Gather(table, part)
                sum = ReduceSum<keepdims = 0>(rows, a0)  c2 = Identity(c) }}> }}""",
        table=normal(8, 3),
        **INTEGERS,
    )
    report = trtsub.compile(proto, bundle, backend="openvino", offload="all", **BAG_SIZES)
    assert not cpu_reasons(report)
    assert "Loop" not in source_ops(bundle)
    with trtsub.load(bundle) as session, pytest.raises(trtsub.RequestError, match="out of"):
        session.run(None, {"ids": np.array([1, 8]), "edges": np.array([0, 2])})


def test_a_counter_of_real_numbers_is_not_counted(wholly):
    proto = model(
        """(float[N] x) => (float[N] y) { shape = Shape(x)  n = Gather(shape, zero)
            last, y = Loop(many, go, start, x) <body = step (int64 iteration, bool c, float i, float[N] h)
                => (bool c2, float i2, float[N] h2) {
                h2 = Add(h, unit)  i2 = Add(i, unit)  most = Cast<to = 1>(n)  c2 = Less(i2, most) }> }""",
        many=100,
        start=np.float32(-0.5),
        unit=np.float32(1),
        **INTEGERS,
    )
    wholly(proto, None, [{"x": normal(3)}], dims={"N": (1, 6)})
