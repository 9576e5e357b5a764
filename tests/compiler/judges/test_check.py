"""Each plan that will ship is run, and one that is wrong costs a node and never an answer."""

import numpy as np
import pytest

import trtsub
from tests.compiler.judges.mistakes import (
    CHAIN,
    SHAPES,
    Mistaken,
    assert_answers,
    checked,
    compiled,
    doubled,
    doubled_at,
    no_mistake,
)
from tests.support import (
    cpu_reasons,
    engine_count,
    layout,
    model,
    normal,
    random_feed,
    segments,
)
from trtsub.backend_rules import openvino as rules


def first_eight(graph, right):
    return graph.op("Slice", right, [0], [8])


def in_fours(graph, right):
    sums = graph.op("CumSum", graph.op("Reshape", right, [-1, 4, 1]), 2)
    return graph.op("Reshape", sums, [-1])


def not_a_number(graph, right):
    return graph.op("Sqrt", graph.op("Sub", right, np.float32(2)))


@pytest.mark.parametrize(
    ("mistake", "difference"),
    [
        (doubled, "% off ONNX Runtime's, on a made-up request"),
        (doubled_at(1), "% off ONNX Runtime's, on a made-up request with a[1, 1, 1]"),
        (doubled_at(4), "% off ONNX Runtime's, on a made-up request with a[4, 1, 1]"),
        (doubled_at(40), "% off ONNX Runtime's, on a made-up request with a[40, 1, 1]"),
        (first_eight, "'b' is float32[8] where ONNX Runtime gives float32["),
        (in_fours, "it fails on a made-up request"),
        (not_a_number, "NaN or infinity"),
    ],
    ids=["always", "at min", "at opt", "at max", "shape", "error", "NaN"],
)
def test_a_wrong_node_goes_to_the_cpu_with_what_differed(mistake, difference, bundle):
    report = compiled(CHAIN, bundle, mistake, shapes=SHAPES)
    assert layout(report) == ["engine: a", "cpu: b", "engine: y"]
    assert " gets it wrong: " in cpu_reasons(report)["b"]
    assert difference in cpu_reasons(report)["b"]
    assert [each["by"] for each in checked(report)] == ["engine", "engine"]
    assert_answers(CHAIN, bundle, *(random_feed(CHAIN, N=size) for size in (1, 4, 40)))


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_wrong_converter_does_not_pass_for_rounding(precision, bundle):
    proto = model(
        "(float[4,8] x) => (float[4] y) { a = MatMul(x, w)  b = Reshape(a, s)  y = Det(b) }",
        w=normal(8, 1),
        s=[4, 1, 1],
    )
    options = {"backend": "openvino", "precision": precision, "offload": "all"}
    assert not cpu_reasons(
        trtsub.compile(proto, bundle, converters=[Mistaken(no_mistake)], **options)
    )
    report = trtsub.compile(proto, bundle, converters=[Mistaken(doubled)], **options)
    assert "gets it wrong" in cpu_reasons(report)["y"]


def test_swapped_rows_do_not_excuse_other_values(bundle):
    proto = model(
        """(float[3000,4] x) => (float[1500] y) {
            s = MatMul(x, w)  flat = Squeeze(s)  top, rows = TopK(flat, k)
            first = Gather<axis = 1>(x, column)  picked = Gather(first, rows)  y = Det(picked)
        }""",
        w=normal(4, 1),
        k=[1500],
        column=[[0]],
    )
    options = {"backend": "openvino", "precision": "fp16", "offload": "all"}
    assert not cpu_reasons(
        trtsub.compile(proto, bundle, converters=[Mistaken(no_mistake)], **options)
    )
    erased = Mistaken(lambda graph, right: graph.op("Sub", right, right))
    assert "y" in cpu_reasons(trtsub.compile(proto, bundle, converters=[erased], **options))


def test_a_wrong_form_gives_way_to_the_nodes_own(bundle):
    proto = model("(float[4] x) => (float[4] y) { b = Abs(x)  y = Exp(b) }")
    report = compiled(proto, bundle, doubled)
    assert layout(report) == ["engine: b y"]
    assert segments(report)[0]["nodes"][0]["converters"] == []
    assert_answers(proto, bundle, random_feed(proto))


def test_a_sample_shows_what_no_made_up_request_does(bundle):
    def capped(graph, right):
        is_hit = graph.op("Equal", right, np.float32(400))
        return graph.op("Where", is_hit, np.float32(100), right)

    proto = model("(float[2,1,1] x) => (float[2] y) { b = Det(x)  y = Neg(b) }")
    assert layout(compiled(proto, bundle, capped)) == ["engine: b y"]
    sample = {"x": np.float32([1, 400]).reshape(2, 1, 1)}
    report = compiled(proto, bundle, capped, samples=[sample])
    assert layout(report) == ["cpu: b", "engine: y"]
    assert "on a sample with x[2, 1, 1]" in cpu_reasons(report)["b"]
    assert_answers(proto, bundle, sample)


def test_integers_are_made_negative(bundle):
    class RoundsDown(trtsub.Converter):
        ops = ("Div",)

        def convert(self, node, graph):
            half = graph.op("Mul", graph.cast(node.inputs[0], np.float32), np.float32(0.5))
            return graph.cast(graph.op("Floor", half), np.int32)

    proto = model("(int32[6] x) => (int32[6] y) { b = Div(x, two)  y = Neg(b) }", two=np.int32(2))
    report = compiled(proto, bundle, converters=[RoundsDown()], samples=[random_feed(proto)])
    assert layout(report) == ["engine: b y"]
    assert segments(report)[0]["nodes"][0]["converters"] == ["ExactDivision"]
    assert_answers(proto, bundle, {"x": np.arange(-3, 3, dtype=np.int32)})


def test_integers_stay_within_what_the_model_accepts(bundle):
    proto = model("(int64[5] i) => (float[5,2] y) { y = Gather(table, i) }", table=normal(3, 2))
    report = compiled(proto, bundle)
    assert (layout(report), checked(report)[0]["by"]) == (["engine: y"], "engine")


DETERMINANT, SUM = "Det(x)", "ReduceSum<keepdims = 0>(x, last)"


@pytest.mark.parametrize(("then", "otherwise"), [(DETERMINANT, SUM), (SUM, DETERMINANT)])
@pytest.mark.parametrize(
    ("given", "condition", "values"),
    [
        ("bool k", "Identity(k)", [np.array(True), np.array(False)]),
        ("int64 k", "Equal(k, special)", [np.array(731), np.array(0)]),
    ],
    ids=["flag", "one integer"],
)
def test_both_sides_of_a_condition_are_taken(then, otherwise, given, condition, values, bundle):
    proto = model(
        f"""(float[8,1,1] x, {given}) => (float[8] y) {{
            c = {condition}
            y = If<then_branch = t () => (float[8] p) {{ [on_true] p = {then} }},
                   else_branch = e () => (float[8] q) {{ [on_false] q = {otherwise} }}>(c) }}""",
        special=731,
        last=[1, 2],
    )
    report = compiled(proto, bundle, doubled)
    wrong = "on_true" if then == DETERMINANT else "on_false"
    assert "gets it wrong" in cpu_reasons(report)[wrong]
    assert cpu_reasons(report).keys() <= {wrong, "y"}
    assert_answers(proto, bundle, *({"x": normal(8, 1, 1), "k": each} for each in values))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_fault_of_openvino_that_no_rule_lists_is_found(precision, bundle, monkeypatch):
    # It multiplies int64 in 32 bits.
    monkeypatch.setattr(rules, "_IN_32_BITS", "")
    proto = model(
        "(int64[8] a, int64[8] b, float[2,2] x) => (int64[8] p, float[2,2] y) { p = Mul(a, b)  y = MatMul(x, x) }"
    )
    assert layout(compiled(proto, bundle, precision=precision, check=False)) == ["engine: p y"]
    report = compiled(proto, bundle, precision=precision)
    assert sorted(layout(report)) == ["cpu: p", "engine: y"]
    assert cpu_reasons(report)["p"].startswith("openvino gets it wrong: 'p' differs")
    large = {"a": np.full(8, 10**5), "b": np.full(8, -(10**6))}
    assert_answers(proto, bundle, large | {"x": np.ones((2, 2), np.float32)})


@pytest.mark.parametrize(
    ("outputs", "nodes"),
    [
        ("float[16,5] v, int64[16,5] y", "r = Sign(x)  v, y = TopK(r, five)"),
        ("int64[16,1] y", "r = Round(x)  y = ArgMax<axis = 1>(r)"),
        ("int64[16,1] y", "r = Sign(x)  y = ArgMin<axis = 1, select_last_index = 1>(r)"),
        # Each s is 1, give or take a rounding.
        ("float[16,64] y", "ONE  y = Floor(s)"),
        ("int32[16,64] y", "ONE  y = Cast<to = 6>(s)"),
        ("bool[16,64] y", "ONE  y = Less(s, one)"),
        ("float[16,64] y", "ONE  e = Equal(s, one)  y = Where(e, x, one)"),
        ("float[16,64] y", "r = RandomNormalLike(x)  y = Add(x, r)"),
        ("bool[16,64] y", "r = RandomUniformLike(x)  y = Less(x, r)"),
        ("float[16,64] y", "y = Log(x)"),
    ],
)
def test_ties_rounding_chance_and_nan_raise_no_alarm(outputs, nodes, bundle):
    one = "p = Sigmoid(x)  n = Neg(x)  m = Exp(n)  q = Add(m, one)  s = Mul(p, q)"
    proto = model(
        f"(float[16,64] x) => ({outputs}) {{ {nodes.replace('ONE', one)} }}",
        five=[5],
        one=np.float32(1),
    )
    report = compiled(proto, bundle)
    assert cpu_reasons(report) == {}
    # What rounding or chance decides never counts as a match, unless it happens to be equal.
    ((by, note),) = [(each["by"], each["note"]) for each in checked(report)]
    is_steady = "ONE" not in nodes and "Random" not in nodes
    assert by == "engine" or (not is_steady and "'y' is not compared" in note)


@pytest.mark.parametrize("precision", ["fp16", "bf16", "int8"])
def test_a_lower_precision_raises_no_alarm(precision, bundle):
    proto = model(
        "(float[8,64] x) => (float[8,64] y) { a = MatMul(x, v)  b = Abs(a)  y = MatMul(b, w) }",
        v=normal(64, 64) / 8,
        w=normal(64, 64, seed=1) / 8,
    )
    samples = [random_feed(proto, seed) for seed in range(3)]
    report = compiled(proto, bundle, precision=precision, samples=samples)
    assert layout(report) == ["engine: a b y"]
    assert segments(report)[0]["nodes"][0]["precision"] == precision
    assert checked(report)[0]["by"] == "engine"


@pytest.mark.parametrize(
    ("source", "scale"), [("x", 0.1), ("d", 1e-4)], ids=["beside a quantizer", "after a fine one"]
)
def test_a_quantizer_excuses_only_what_its_step_explains(source, scale, bundle):
    def three_percent_more(graph, right):
        return graph.op("Mul", right, np.float32(1.03))

    proto = model(
        f"""(float[64] x) => (float[64] d, float[64] y) {{
            q = QuantizeLinear(x, scale, zero)  d = DequantizeLinear(q, scale, zero)  y = Abs({source}) }}""",
        21,
        scale=np.float32(scale),
        zero=np.int8(0),
    )
    report = compiled(proto, bundle, three_percent_more)
    assert engine_count(report) == 1
    assert any("Mistaken" in each for each in report.to_dict()["alerts"])
