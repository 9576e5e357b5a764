import numpy as np
import pytest

import trtsub
from tests.support import layout, model, normal, random_feed, runs, segments

LOOP = """(float[4] x, int64 n) => (float[4] last, float[T,4] all) {
    start = Exp(x)
    last, all = Loop(n, "", start) <body = b (int64 i, bool go, float[4] h) => (bool on, float[4] next, float[4] seen) {
        on = Less(i, limit)
        m = MatMul(h, w)
        c = Cos(m)
        next = Add(c, start)
        seen = Neg(next) }> }"""
WEIGHTS = {"w": normal(4, 4), "limit": 5}


def turns(count):
    return {"x": normal(4, seed=count), "n": np.array(count)}


def test_control_flow_that_tensorrt_takes_goes_in_whole(offload):
    proto = model(
        """(float[4] x, bool p) => (float[4] y) { y = If(p) <
            then_branch = t () => (float[4] a) { g = com.microsoft.Gelu(x)  a = Neg(g) },
            else_branch = e () => (float[4] b) {
                b = Loop(limit, "", x) <body = l (int64 i, bool go, float[4] h) => (bool on, float[4] next) {
                    on = Identity(go)  next = Tanh(h) }> }> }""",
        **WEIGHTS,
    )
    report = offload(
        proto, [{"x": normal(4), "p": np.array(p)} for p in (True, False)], require_full=True
    )
    assert [(s["kind"], s["bodies"]) for s in segments(report)] == [("engine", {})]


def test_a_loop_with_a_cpu_node_is_driven_turn_by_turn(offload, bundle):
    report = offload(model(LOOP, **WEIGHTS), [turns(n) for n in (3, 1, 0, 50)], cpu_ops="Cos")
    assert [(s["depth"], s["kind"]) for s in segments(report)] == [
        (0, "engine"),
        (0, "cpu"),
        (1, "engine"),
        (1, "cpu"),
        (1, "engine"),
    ]
    assert "  body: engine_1" in str(report)
    with trtsub.load(bundle) as session:
        session.run(None, turns(3))
    assert runs(session) == {"engine_0": (1, 0), "engine_1": (3, 0), "engine_2": (3, 0)}
    assert trtsub.verify(bundle, [turns(3)]).segments.keys() == session.stats().keys()


@pytest.mark.parametrize(
    "attrs",
    [
        "",
        "scan_input_axes = [1], scan_input_directions = [1], scan_output_axes = [-1], scan_output_directions = [1],",
    ],
)
def test_a_scan(attrs, offload):
    proto = model(
        f"""(float[4,4] x) => (float[4] last, float[4,4] all) {{
            last, all = Scan<{attrs} num_scan_inputs = 1, body = b (float[4] h, float[4] row) => (float[4] next, float[4] c) {{
                next = Add(h, row)  c = Cos(next) }}>(first, x) }}""",
        first=normal(4),
    )
    assert [line.split(":")[0] for line in layout(offload(proto, cpu_ops="Cos"))] == [
        "cpu",
        "cpu",
        "engine",
        "cpu",
    ]


def test_nesting_to_any_depth(offload):
    body = "v0 = Cos(a)"
    for depth in range(1, 6):
        body = f"""v{depth} = If(p) <
            then_branch = t () => (float[4] t{depth}) {{ {body}  t{depth} = Add(v{depth - 1}, a) }},
            else_branch = e () => (float[4] e{depth}) {{ e{depth} = Neg(a) }}>"""
    proto = model(f"(float[4] x, bool p) => (float[4] v5) {{ a = Exp(x)  {body} }}")
    report = offload(
        proto, [{"x": normal(4), "p": np.array(p)} for p in (True, False)], cpu_ops="Cos"
    )
    assert {s["depth"] for s in segments(report) if s["kind"] == "engine"} == set(range(6))


def test_a_carried_tensor_that_grows_takes_its_range_from_the_user(offload):
    proto = model(
        """(float[1,4] x) => (float[T,4] all) {
            all = Loop(limit, "", x) <body = b (int64 i, bool go, float[N,4] h) => (bool on, float[M,4] next) {
                on = Identity(go)  m = MatMul(h, w)  c = Cos(m)  next = Concat<axis = 0>(c, x) }> }""",
        **WEIGHTS,
    )
    assert "'h' changes shape from iteration to iteration" in str(offload(proto, cpu_ops="Cos"))
    report = offload(proto, cpu_ops="Cos", shapes={"h": ((1, 4), (3, 4), (8, 4))})
    assert sum(s["kind"] == "engine" for s in segments(report)) == 2


def test_a_body_that_captures_a_type_that_numpy_lacks_is_not_driven(offload):
    proto = model(
        """(float[4] x, bool p) => (float[4] y) {
            half = Cast<to = 17>(x)
            y = If(p) <
                then_branch = t () => (float[4] a) { f = Cast<to = 1>(half)  r = Relu(f)  a = Cos(r) },
                else_branch = e () => (float[4] b) { b = Cast<to = 1>(half) }> }""",
        opset=21,
    )
    assert [s["kind"] for s in segments(offload(proto, [random_feed(proto)], cpu_ops="Cos"))] == [
        "cpu"
    ]


def test_a_driven_loop_keeps_its_state_on_the_device(offload, gpu):
    proto = model(
        """(float[4] x, float[4] z, int64 n) => (float[4] p, float[4] q) {
            p, q = Loop(n, "", x, z) <body = b (int64 i, bool go, float[4] g, float[4] h) => (bool on, float[4] g2, float[4] h2) {
                on = Less(i, limit)  m = MatMul(h, w)  g2 = Tanh(m)  h2 = Add(g, h) }> }""",
        **WEIGHTS | {"limit": 99},
    )
    feeds = [turns(20) | {"z": normal(4)}]
    offload(proto, feeds, cpu_ops="Less", check=False)
    assert (gpu.calls["upload"], gpu.calls["download"], gpu.calls["enqueue"]) == (2, 2, 20)
