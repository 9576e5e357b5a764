from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tests.support import assert_same, layout, model, normal, random_feed, reference, runs

LAYER = model(
    "(float[N,8] x) => (float[N,8] y, bool[N,8] on) { m = MatMul(x, w)  y = Tanh(m)  on = Less(x, y) }",
    w=normal(8, 8),
)
ROWS = {"x": ((0, 8), (4, 8), (64, 8))}
HYBRID = model("(float[N,8] x) => (float[N,8] y) { a = Exp(x)  c = Cos(a)  y = Add(a, c) }")
# TensorRT takes no size that is computed from floats in the same engine.
ADJACENT = model(
    """(float[64] x, float n) => (float[K] y) {
        e = Exp(x)  count = Cast<to = 7>(n)  steps = Range(zero, count, one)  y = Gather(e, steps) }""",
    zero=0,
    one=1,
)


def check(session, proto, feed):
    assert_same(session.run(None, feed), reference(proto, feed))


def test_shapes_that_grow_shrink_repeat_and_are_empty(rig):
    sizes = 4, 4, 4, 64, 1, 0, 0, 4, 4, 4
    with rig.load(LAYER, shapes=ROWS) as session:
        for seed, rows in enumerate(sizes):
            check(session, LAYER, random_feed(LAYER, seed, N=rows))
    assert runs(session) == {"engine_0": (len(sizes), 0)}
    assert rig.calls["allocate"] == rig.calls["free"] > 0


def test_a_shape_seen_before_allocates_nothing_and_synchronizes_once(rig):
    with rig.load(LAYER, shapes=ROWS) as session:
        for rows in 2, 32:
            session.run(None, random_feed(LAYER, N=rows))
        rig.calls.clear()
        for rows in 2, 32, 32, 32, 7:
            check(session, LAYER, random_feed(LAYER, N=rows))
        assert (rig.calls["allocate"], rig.calls["allocate_pinned"]) == (0, 0)
        assert (rig.calls["synchronize"], rig.calls["upload"], rig.calls["download"]) == (5, 5, 10)


def test_a_tensor_between_engines_stays_on_the_device(rig):
    with rig.load(HYBRID, shapes=ROWS, cpu_ops="Cos") as session:
        # The first request also waits, while the scratch grows for the second engine.
        check(session, HYBRID, random_feed(HYBRID, N=4))
        rig.calls.clear()
        check(session, HYBRID, random_feed(HYBRID, 1, N=4))
        # x and c go up, a and y come down. The second engine reads a where it is.
        assert (rig.calls["upload"], rig.calls["download"], rig.calls["synchronize"]) == (2, 2, 2)
    assert runs(session) == {"engine_0": (2, 0), "engine_1": (2, 0)}


def test_a_shape_tensor_from_another_engine_is_read_on_the_host(rig):
    with rig.load(ADJACENT, shape_values={"count": (1, 8, 64)}) as session:
        for count in 3, 3, 3, 40, 3:
            check(
                session, ADJACENT, {"x": normal(64, seed=count), "n": np.array(count, np.float32)}
            )
    assert [line.split(":")[0] for line in layout(rig.report)] == ["engine", "engine"]
    assert runs(session) == {"engine_0": (5, 0), "engine_1": (5, 0)}


def test_outputs_belong_to_the_caller(rig):
    feeds = [random_feed(LAYER, seed, N=4) for seed in range(4)]
    with rig.load(LAYER, shapes=ROWS) as session:
        results = [session.run(None, feed) for feed in feeds]
    for feed, outputs in zip(feeds, results, strict=True):
        assert_same(outputs, reference(LAYER, feed))
        assert outputs[0].flags.writeable
    assert runs(session) == {"engine_0": (4, 0)}


def test_inputs_of_any_layout(rig):
    wide = normal(8, 16)
    with rig.load(LAYER, shapes=ROWS) as session:
        for x in wide[:, ::2], np.asfortranarray(wide[:, :8]), np.broadcast_to(wide[0, :8], (3, 8)):
            assert_same(session.run(None, {"x": x}), reference(LAYER, {"x": x.copy()}))
    assert runs(session) == {"engine_0": (3, 0)}


def test_every_boundary_type(rig):
    proto = model(
        """(float16[2] h, int32[2] i, int64 n, int8[2] b, uint8[2] u, bool[2] p)
           => (float16[2] ho, int32[2] io, int64 no, int32[2] bo, float[2] uo, bool[2] po) {
            ho = Neg(h)  io = Neg(i)  no = Neg(n)  bo = Cast<to = 6>(b)  uo = Cast<to = 1>(u)  po = Not(p) }"""
    )
    with rig.load(proto, require_full=True) as session:
        check(session, proto, random_feed(proto) | {"n": np.array(2**40)})
    assert runs(session) == {"engine_0": (1, 0)}


def test_other_threads_may_call_and_close(rig):
    session = rig.load(LAYER, shapes=ROWS)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: check(session, LAYER, random_feed(LAYER, n, N=n % 5)), range(40)))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(session.close).result()
    assert runs(session) == {"engine_0": (40, 0)}
