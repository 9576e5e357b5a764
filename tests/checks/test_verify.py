import json

import trtsub
from tests.support import model, normal

PROTO = model("(float[N] x) => (float[N] y) { a = Exp(x)  c = Cos(a)  y = Neg(c) }")
OPTIONS = {"shapes": {"x": ((1,), (4,), (8,))}, "cpu_ops": "Cos", "offload": "all"}
FEEDS = [{"x": normal(4)}]


def summary(result):
    return {
        name: {(f.ran, f.status) for f in each.values()} for name, each in result.segments.items()
    }


def test_it_says_that_it_ran_the_onnx_without_a_gpu(bundle, no_gpu):
    trtsub.compile(PROTO, bundle, **OPTIONS)
    result = trtsub.verify(bundle, FEEDS)
    assert (result.ok, result.ran) == (True, "onnx")
    assert "no plan ran" in str(result)
    assert summary(result) == {
        "engine_0": {("onnx", "passed")},
        "cpu_0": {("cpu", "passed")},
        "engine_1": {("onnx", "passed")},
    }


def test_it_runs_the_plans_where_it_can(bundle, gpu):
    trtsub.compile(PROTO, bundle, **OPTIONS)
    gpu.know(bundle)
    result = trtsub.verify(bundle, FEEDS)
    assert (result.ok, result.ran, summary(result)["engine_1"]) == (
        True,
        "plan",
        {("plan", "passed")},
    )


def test_a_wrong_engine_fails_alone(bundle, no_gpu):
    class Wrong(trtsub.Converter):
        ops = ("Exp",)

        def convert(self, node, graph):
            return graph.op("Abs", node.inputs[0])

    trtsub.compile(PROTO, bundle, converters=[Wrong()], check=False, **OPTIONS)
    result = trtsub.verify(bundle, FEEDS)
    assert not result.ok
    assert [name for name, each in summary(result).items() if ("onnx", "failed") in each] == [
        "engine_0"
    ]
    assert json.loads(json.dumps(result.to_dict()))["outputs"]["y"]["error"] > 0.1
    assert trtsub.verify(bundle, FEEDS, tolerance=100).ok


def test_a_request_out_of_range_does_not_count_as_a_check_of_the_engine(bundle, no_gpu):
    trtsub.compile(PROTO, bundle, **OPTIONS)
    result = trtsub.verify(bundle, [{"x": normal(20)}])
    assert summary(result)["engine_0"] == {("fallback", "not checked")}
    assert not result.ok
    mixed = trtsub.verify(bundle, [{"x": normal(20)}, *FEEDS])
    assert (mixed.ok, mixed.fallbacks) == (True, {"engine_0": 1, "engine_1": 1})


def test_weights_inside_a_body(bundle, no_gpu):
    proto = model(
        """(float[2,64] x, bool p) => (float[2,64] y) { y = If(p) <
            then_branch = t () => (float[2,64] a) { a = MatMul(x, w) },
            else_branch = e () => (float[2,64] b) { b = Neg(x) }> }""",
        w=normal(64, 64),
    )
    proto.graph.node[0].attribute[0].g.initializer.append(proto.graph.initializer.pop())
    trtsub.compile(proto, bundle)
    assert summary(trtsub.verify(bundle)) == {"engine_0": {("onnx", "passed")}}


def test_what_depends_on_a_random_op_is_not_comparable(bundle):
    proto = model(
        "(float[9] x) => (float[9] y, float[9] e) { n = RandomNormalLike(x)  y = Add(x, n)  e = Exp(x) }"
    )
    trtsub.compile(proto, bundle, backend="openvino", offload="all")
    result = trtsub.verify(bundle)
    assert result.ok
    assert {name: f.status for name, f in result.outputs.items()} == {
        "y": "not comparable",
        "e": "passed",
    }


def test_a_bundle_of_which_nothing_can_be_compared_does_not_pass(bundle):
    proto = model("(float[64] x) => (y) { r = RandomNormalLike(x)  y = Add(x, r) }")
    trtsub.compile(proto, bundle, backend="openvino")
    found = trtsub.verify(bundle)
    assert not found.ok and "Inconclusive, at" in str(found)
