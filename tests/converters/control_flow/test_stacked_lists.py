"""A Loop that appends to a list is one engine."""

import numpy as np
import onnx
import pytest

import trtsub
from tests.support import assert_same, cpu_reasons, model, normal, reference

FEEDS = [{"x": normal(2, n, 3)} for n in (1, 5)]


def scan(join, item="Tanh(next)", outputs="y, end"):
    return model(
        f"""(float[2,n,3] x) => ({outputs}) {{
            sizes = Shape(x)  count = Gather(sizes, one)  empty = SequenceEmpty<dtype = 1>()
            list, end = Loop(count, yes, empty, start) <body = step
                (int64 i, bool go, seq(float) old, float[2,3] state)
                => (bool more, seq(float) new, float[2,3] next) {{
                u = Gather<axis = 1>(x, i)  kept = Sin(state)  next = Add(kept, u)  item = {item}
                new = SequenceInsert(old, item)  more = Identity(go) }}>
            y = ConcatFromSequence<{join}>(list) }}""",
        one=1,
        yes=True,
        start=np.zeros((2, 3), "f"),
    )


@pytest.mark.parametrize(
    "join", ["axis = 1, new_axis = 1", "axis = -1, new_axis = 1", "axis = 0", "axis = -1"]
)
def test_with_its_last_state(join, wholly):
    wholly(scan(join), None, FEEDS, dims={"n": (1, 4, 8)})


def test_an_item_from_outside_the_body(wholly):
    proto = scan("axis = 1, new_axis = 1")
    proto.graph.node[3].attribute[0].g.node[4].input[1] = "start"
    wholly(proto, None, FEEDS, dims={"n": (1, 4, 8)})


def test_on_openvino(bundle):
    proto = scan("axis = 0, new_axis = 1")
    trtsub.compile(proto, bundle, backend="openvino", dims={"n": (1, 4, 8)}, require_full=True)
    with trtsub.load(bundle, fallback="error") as session:
        for feed in FEEDS:
            assert_same(session.run(None, feed), reference(proto, feed))


def test_a_list_that_the_body_reads_stays_a_list(offload):
    proto = scan("axis = 0", "ConcatFromSequence<axis = 0>(longer)")
    body = proto.graph.node[3].attribute[0].g
    body.node.insert(3, onnx.helper.make_node("SequenceInsert", ["old", "next"], ["longer"]))
    assert "y" in cpu_reasons(offload(proto, FEEDS, dims={"n": (1, 4, 8)}))
