"""An overflow of fp16 never reaches the caller, and an infinity that the model means costs nothing."""

import numpy as np
import pytest

import trtsub
from tests.decoders.models import PlainLoop, decoder
from tests.support import assert_same, kernels, model, normal, reference, source_ops

W = normal(16, 16) / 4
ORDINARY = normal(4, 16)
# A price among features of the usual size. The first weights make it ordinary again.
PRICES = np.where(np.arange(16) == 0, np.float32(350_000), ORDINARY)
WEIGHTS = {
    "w": W,
    "first": np.where(np.arange(16)[:, None] == 0, W * 1e-5, W).astype("f"),
    "zero": np.float32(0),
    "six": np.float32(6),
    "endless": np.float32(-np.inf),
    "lowest": np.finfo(np.float32).min,
    "banned": np.where(np.arange(16) % 2, -np.inf, 0).astype("f"),
    "allowed": np.arange(16) % 2 == 0,
    "k": [2],
    "last": [1],
    "twice": np.int64(2),
    "yes": np.True_,
}
REAL = "float[4,16] y"
ENDINGS = {
    "plain": (REAL, "y = MatMul(h, w)"),
    "a final Sigmoid": (REAL, "y = Sigmoid(h)"),
    "a final Relu": (REAL, "y = Relu(h)"),
    "a final Clip": (REAL, "y = Clip(h, zero, six)"),
    "Softmax": (REAL, "y = Softmax(h)"),
    "ArgMax": ("int64[4,1] y", "y = ArgMax<axis = 1>(h)"),
    "TopK": ("int64[4,2] y", "top, y = TopK(h, k)"),
    "a comparison": ("bool[4,16] y", "y = Greater(h, zero)"),
    "a Tanh between layers": (REAL, "t = Tanh(h)  y = MatMul(t, w)"),
    "Relu6 between layers": (REAL, "t = Clip(h, zero, six)  y = MatMul(t, w)"),
    "Relu between layers": (REAL, "a = Relu(h)  b = MatMul(a, w)  c = Relu(b)  y = MatMul(c, w)"),
    "NaN replaced": (REAL, "b = MatMul(h, w)  c = IsNaN(b)  y = Where(c, zero, b)"),
    "infinity replaced": (REAL, "c = IsInf(h)  y = Where(c, zero, h)"),
    "a Where as a Relu": (REAL, "b = MatMul(h, w)  c = Greater(b, zero)  y = Where(c, b, zero)"),
    "rows with a NaN replaced": (
        REAL,
        """b = MatMul(h, w)  e = IsNaN(b)  f = Cast<to = 1>(e)  m = ReduceMax(f, last)
        c = Greater(m, zero)  d = Where(c, zero, b)  y = MatMul(d, w)""",
    ),
    "masked by a constant": (REAL, "y = Add(h, banned)"),
    "masked by a Where": (REAL, "m = Where(allowed, h, endless)  y = LogSoftmax(m)"),
    "masked by the lowest float": (REAL, "y = Where(allowed, h, lowest)"),
    "masked, then ArgMax": ("int64[4,1] y", "m = Add(h, banned)  y = ArgMax<axis = 1>(m)"),
    "masked, then the Log of a Softmax": (
        REAL,
        "m = Where(allowed, h, endless)  p = Softmax(m)  y = Log(p)",
    ),
    "in a Loop": (
        REAL,
        """y = Loop(twice, yes, h) <body = turn (int64 n, bool go, float[4,16] s) => (bool on, float[4,16] t) {
            on = Identity(go)  u = MatMul(s, w)  t = Tanh(u) }>""",
    ),
}


@pytest.fixture(params=["tensorrt-rtx", "openvino"])
def served(request, bundle, gpu):
    """Compiles to one engine in fp16, and checks each answer. Returns the engine's counts."""

    def compile_and_run(proto, *feeds):
        options = {"precision": "fp16", "backend": request.param, "offload": "all"}
        report = trtsub.compile(proto, bundle, require_full=True, tolerance=np.inf, **options)
        assert report.to_dict()["work_by_precision"] == {"fp16": 1}
        gpu.know(bundle)
        with trtsub.load(bundle, fallback="silent") as session:
            for feed in feeds:
                assert_same(session.run(None, feed), reference(proto, feed), 0.02)
        counts = session.stats()["engine_0"]
        return counts["engine_runs"], counts["fallbacks"]

    compile_and_run.rounds = request.param != "openvino"
    return compile_and_run


@pytest.mark.parametrize("ending", ENDINGS)
def test_only_the_request_that_overflows_falls_back(ending, served):
    output, nodes = ENDINGS[ending]
    proto = model(f"(float[4,16] x) => ({output}) {{ h = MatMul(x, first)  {nodes} }}", **WEIGHTS)
    counts = served(proto, {"x": ORDINARY}, {"x": PRICES}, {"x": ORDINARY})
    # A CPU without fp16 arithmetic may not overflow at all.
    assert counts == (2, {"overflow": 1}) or (not served.rounds and counts == (3, {}))


@pytest.mark.parametrize(
    "nodes",
    [
        "a = Abs(h)  b = Mul(a, six)  d = Add(b, six)  y = Div(h, d)",
        "m = Where(allowed, h, endless)  y = Mul(m, six)",
    ],
    ids=["in a divisor", "after a mask"],
)
def test_an_overflow_that_leaves_no_trace_of_its_own(nodes, served):
    """One row is large, and its product still fits fp16."""
    proto = model(
        f"(float[4,16] x) => ({REAL}) {{ h = MatMul(x, same)  {nodes} }}",
        **WEIGHTS | {"same": np.eye(16, dtype="f")},
    )
    large = np.where(np.arange(4)[:, None] == 0, np.float32(20_000), ORDINARY)
    runs, fallbacks = served(proto, {"x": large})
    assert runs + fallbacks.get("overflow", 0) == 1


def test_a_norm_over_another_axis_does_not_bound_a_row(served):
    proto = model(
        """(float[256,16] x) => (float[256,16] y) {
            s = Mul(x, x)  m = ReduceMean(s, rows)  r = Sqrt(m)  n = Div(x, r)  y = MatMul(n, heavy) }""",
        heavy=np.full((16, 16), 300, "f"),
        rows=[0],
    )
    counts = served(proto, {"x": np.float32(np.arange(256)[:, None] == np.zeros(16))})
    assert counts == (0, {"overflow": 1}) or (not served.rounds and counts == (1, {}))


def test_classes_that_a_bias_bans_are_no_overflow(offload):
    proto = model(
        f"(float[4,16] x) => ({REAL}) {{ h = MatMul(x, w)  y = Gemm(h, w, banned) }}", **WEIGHTS
    )
    report = offload(proto, within=0.01, precision="fp16", require_full=True)
    assert report.to_dict()["work_by_precision"] == {"fp16": 0.5, "fp32": 0.5}


def test_the_report_warns_of_an_engine_that_always_falls_back(bundle):
    proto = model(
        f"(float[4,16] x) => ({REAL}) {{ h = MatMul(x, w)  r = Relu(h)  y = Log(r) }}", **WEIGHTS
    )
    report = trtsub.compile(proto, bundle, precision="fp16", require_full=True)
    assert any("went to the fallback" in each for each in report.to_dict()["alerts"])


def test_a_relu_does_not_hide_an_overflow_of_a_layer_before_it(served):
    """The request fits fp16. The first product does not, and the second makes NaN of that."""
    proto = model(
        f"""(float[4,16] x) => ({REAL}) {{
            h = MatMul(x, heavy)  a = Relu(h)  b = MatMul(a, signs)  c = Relu(b)  y = MatMul(c, w) }}""",
        heavy=np.abs(W) * 8,
        signs=np.where(np.arange(16)[:, None] % 2, -np.abs(W), np.abs(W)) / 64,
        w=W,
    )
    counts = served(proto, {"x": ORDINARY}, {"x": np.full((4, 16), 20_000, "f")})
    assert counts == (1, {"overflow": 1}) or (not served.rounds and counts == (2, {}))


@pytest.mark.parametrize("fill", [-np.inf, -1e9])
def test_a_mask_in_the_request_is_no_overflow(fill, served):
    proto = model(
        "(float[4,16] x, float[16] mask) => (float[4,16] y) { h = MatMul(x, w)  y = Add(h, mask) }",
        w=W,
    )
    mask = np.where(WEIGHTS["allowed"], 0, fill).astype("f")
    assert served(proto, {"x": ORDINARY, "mask": mask}) == (1, {})


@pytest.mark.parametrize("cleaned", ["x", "scaled"])
def test_a_missing_value_that_the_model_replaces_is_no_overflow(cleaned, served):
    proto = model(
        f"""(float[4,16] x) => ({REAL}) {{
            scaled = Div(x, six)  c = IsNaN({cleaned})  d = Where(c, zero, {cleaned})  y = MatMul(d, w) }}""",
        **WEIGHTS,
    )
    assert served(proto, {"x": np.where(WEIGHTS["allowed"], ORDINARY, np.nan)}) == (1, {})


def test_the_strict_policy_names_the_cause(bundle, gpu):
    proto = model(f"(float[4,16] x) => ({REAL}) {{ y = MatMul(x, first) }}", **WEIGHTS)
    trtsub.compile(proto, bundle, precision="fp16", require_full=True, offload="all")
    gpu.know(bundle)
    raises = pytest.raises(trtsub.EngineError, match="NaN or infinite in fp16")
    with trtsub.load(bundle, fallback="error") as session, raises:
        session.run(None, {"x": PRICES})


def test_a_sequence_goes_on_rightly_after_an_overflow(bundle, gpu):
    """Token 7 overflows, and leaves keys in the cache that fp16 cannot hold."""
    proto = decoder(layers=1)
    (table,) = [each for each in proto.graph.initializer if each.name == "table"]
    rows = np.frombuffer(table.raw_data, "f").reshape(table.dims).copy()
    rows[7] = 60_000 * np.sign(rows[7])
    table.raw_data = rows.tobytes()
    options = {"precision": "fp16", "tolerance": np.inf, "context": 4, "require_full": True}
    trtsub.compile(proto, bundle, **options)
    gpu.know(bundle)
    with trtsub.load(bundle, fallback="silent") as session:
        for ids in (3, 7, 4), (3, 4):
            plain = PlainLoop(proto)
            with session.sequence() as steps:
                for each in ids:
                    feed = {"input_ids": np.array([[each]])}
                    assert_same(steps.run(["logits"], feed), [plain.run(feed)], 0.02)
    counts = session.stats()["engine_0"]
    assert (counts["engine_runs"], counts["fallbacks"]) == (3, {"overflow": 2})


def test_a_state_that_overflows_is_carried_in_fp32(bundle, gpu):
    proto = model(
        "(float[4,16] x, float[4,16] state) => (float[4,16] next) { h = MatMul(state, w)  next = Add(h, x) }",
        w=np.eye(16, dtype="f") / 2,
    )
    trtsub.compile(proto, bundle, precision="fp16", require_full=True, offload="all")
    gpu.know(bundle)
    state = np.zeros((4, 16), "f")
    with (
        trtsub.load(bundle, fallback="silent") as session,
        session.sequence({"next": "state"}) as steps,
    ):
        for number, x in enumerate([PRICES, *[ORDINARY] * 4]):
            (got,) = steps.run(None, {"x": x} | ({} if number else {"state": state}))
            state = state / 2 + x
            np.testing.assert_allclose(got, state, 0.01, 0.01)
    assert session.stats()["engine_0"]["fallbacks"] == {"overflow": 3}


def test_the_drop_in_session_learns_from_an_overflow(machine):
    machine()
    proto = model(
        f"(float[4,16] x) => ({REAL}) {{ h = MatMul(x, first)  y = MatMul(h, w) }}", **WEIGHTS
    )
    options = {"precision": "fp16", "offload": "all", "wait": True, "fallback": "silent"}
    session = trtsub.InferenceSession(proto.SerializeToString(), **options)
    for x in ORDINARY, PRICES, PRICES * 2, PRICES * 3:
        assert_same(session.run(None, {"x": x}), reference(proto, {"x": x}), 0.02)
    assert session.wait_for_engines()
    assert_same(session.run(None, {"x": PRICES}), reference(proto, {"x": PRICES}), 0.02)
    counts = session.stats()["engine_0"]
    session.close()
    assert (counts["engine_runs"], counts["fallbacks"]) == (2, {"overflow": 3})


def test_the_guard_does_not_leave_an_overflow_to_the_fallback(machine, bundle):
    """The magnitudes inside a Loop are not measured, so only the guard can find this."""
    machine()
    proto = model(
        f"""(float[4,16] x) => ({REAL}) {{
            y = Loop(twice, yes, x) <body = turn (int64 n, bool go, float[4,16] s) => (bool on, float[4,16] t) {{
                on = Identity(go)  u = MatMul(s, large)  t = MatMul(u, small) }}> }}""",
        large=W * 5e4,
        small=np.eye(16, dtype="f") / 1024,
        **WEIGHTS,
    )
    trtsub.compile(proto, bundle, precision="fp16", require_full=True, offload="all")
    result = trtsub.verify(bundle, [{"x": ORDINARY}], require_plans=True)
    assert (result.ok, result.fallbacks) == (True, {})


def test_a_transformers_logits_are_watched_for_one_kernel(bundle):
    """The norm bounds them, so its small result is watched in their place. GELU hides nothing."""
    proto = model(
        """(int64[1,S] ids) => (float[1,S,4096] y) {
            e = Gather(table, ids)  up = MatMul(e, w)  half = Div(up, root)  erf = Erf(half)  gate = Add(erf, one)
            act = Mul(up, gate)  down = MatMul(act, w)  sum = Add(e, down)  n = LayerNormalization(sum, gain)
            y = MatMul(n, head) }""",
        table=normal(100, 64),
        w=normal(64, 64) / 8,
        gain=np.ones(64, "f"),
        head=normal(64, 4096) / 8,
        root=np.float32(2**0.5),
        one=np.float32(1),
    )
    counts = {}
    for precision in "bf16", "fp16":
        options = {"precision": precision, "target": "8.9", "dims": {"S": (1, 64)}}
        counts[precision] = kernels(trtsub.compile(proto, bundle, require_full=True, **options))
        assert "Where" not in source_ops(bundle)
    assert counts["fp16"]["count"] == counts["bf16"]["count"] + 1
    assert counts["fp16"]["scratch_bytes"] < 1.1 * counts["bf16"]["scratch_bytes"]


@pytest.mark.parametrize(
    ("port", "nodes", "feed"),
    [
        (
            "uint8[1,512] x",
            "f = Cast<to = 1>(x)  y = MatMul(f, heavy)",
            np.full((1, 512), 250, "B"),
        ),
        (
            "int64[1,S] x",
            "m = Cast<to = 1>(x)  t = Transpose(m)  e = MatMul(t, row)  y = MatMul(m, e)",
            np.ones((1, 4096), np.int64),
        ),
    ],
    ids=["a bright picture", "a full mask at the greatest length"],
)
@pytest.mark.parametrize("has_samples", [False, True])
def test_made_up_requests_reach_what_the_model_declares(port, nodes, feed, has_samples, bundle):
    proto = model(
        f"({port}) => (float[1,16] y) {{ {nodes} }}",
        heavy=np.abs(normal(512, 16)),
        row=np.full((1, 16), 20, "f"),
    )
    options = {"dims": {"S": (1, 8, 4096)}} if "S" in port else {}
    options["samples"] = [{"x": np.ones_like(feed)[:, :512]}] if has_samples else None
    trtsub.compile(proto, bundle, precision="fp16", require_full=True, offload="all", **options)
    result = trtsub.verify(bundle, [{"x": feed}])
    assert (result.ok, result.fallbacks) == (True, {})


@pytest.mark.parametrize("length", ["16", "s"])
def test_outputs_of_different_ranks_stay_in_fp16_in_any_batch(length, bundle):
    proto = model(
        f"(float[n,{length},64] x, float[n,64] u) => (y, z) {{ y = MatMul(x, w)  z = MatMul(u, w) }}",
        w=normal(64, 64) / 8,
    )
    shapes = {"x": [(n, 16, 64) for n in (1, 1, 4)], "u": [(n, 64) for n in (1, 1, 4)]}
    report = trtsub.compile(proto, bundle, backend="tensorrt-rtx", precision="fp16", shapes=shapes)
    assert report.to_dict()["warnings"] == []
