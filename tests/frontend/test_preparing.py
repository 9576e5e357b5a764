import numpy as np
import onnx

import trtsub
from tests.support import assert_same, engine_count, layout, model, normal, reference, runs


def test_constants_are_folded_and_dead_nodes_dropped(offload):
    proto = model(
        """(float[2,3] x) => (float[3,2] y) {
            size = Shape(x)  flipped = Gather(size, order)  y = Reshape(x, flipped)  unused = Exp(x) }""",
        order=[1, 0],
    )
    assert layout(offload(proto)) == ["engine: y"]


def test_random_ops_and_large_results_are_not_folded():
    proto = model(
        """(float[4096] x) => (float[4096] y) {
            noise = RandomNormal<shape = [1]>()  big = ConstantOfShape(size)
            a = Add(x, noise)  y = Mul(a, big) }""",
        size=[4096],
    )
    assert layout(trtsub.explain(proto)) == ["engine: noise big a y"]


def test_local_functions_are_inlined(offload):
    proto = model("(float[4] x) => (float[4] y) { y = custom.Twice(x) }")
    text = '<domain: "custom", opset_import: ["": 18]> Twice (a) => (b) { b = Add(a, a) }'
    proto.functions.append(onnx.parser.parse_function(text))
    assert [
        n["op"] for n in offload(proto, require_full=True).to_dict()["segments"][0]["nodes"]
    ] == ["Add"]


def test_unnamed_repeated_and_unordered_nodes():
    proto = model("(float[4] x) => (float[4] y) { y = Abs(b)  b = Neg(a)  a = Exp(x) }")
    for node, name in zip(proto.graph.node, ["", "same", "same"], strict=True):
        node.name = name
    assert layout(trtsub.explain(proto)) == ["engine: same_1 same Abs_0"]


def test_an_old_opset(bundle):
    proto = model("(float[4] x) => (float[4] y) { y = Clip<min = 0.0, max = 1.0>(x) }", opset=6)
    assert engine_count(trtsub.compile(proto, bundle)) == 1
    assert trtsub.verify(bundle).ok


def test_overriding_a_default_falls_back_for_that_request(bundle, gpu):
    proto = model(
        "(float[4] x, float[4] gain) => (float[4] y) { g = Exp(gain)  y = Mul(x, g) }",
        gain=normal(4),
    )
    assert layout(trtsub.compile(proto, bundle)) == ["engine: g y"]
    gpu.know(bundle)
    with trtsub.load(bundle, fallback="silent") as session:
        for feed in (
            {"x": normal(4)},
            {"x": normal(4), "gain": np.ones(4, np.float32)},
            {"x": normal(4)},
        ):
            assert_same(session.run(None, feed), reference(proto, feed))
    assert runs(session) == {"engine_0": (2, 1)}
    assert session.stats()["engine_0"]["fallbacks"] == {"overridden_default": 1}
