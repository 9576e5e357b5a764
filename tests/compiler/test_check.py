"""Each plan that will ship is run, and one that is wrong costs a node and never an answer."""

import os
import signal

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import trtsub
from tests.support import (
    assert_same,
    cpu_reasons,
    layout,
    model,
    normal,
    random_feed,
    reference,
    segments,
)
from trtsub.backend_rules import openvino as rules
from trtsub.backend_rules.tensorrt.tellers import MisreadingTeller
from trtsub.backends import worker
from trtsub.backends.hosted_builder import attempt
from trtsub.checks.engine_check import check_engine
from trtsub.child import Child
from trtsub.cli import main
from trtsub.compiler import build_cache

# The determinant of one number is that number. OpenVINO has no Det, so only a converter offloads it.
CHAIN = model("(float[N,1,1] x) => (float[N] y) { a = Sin(x)  b = Det(a)  y = Exp(b) }")
SHAPES = {"x": ((1, 1, 1), (4, 1, 1), (40, 1, 1))}


class Mistaken(trtsub.Converter):
    """Gives `mistake(graph, right)` for the right result."""

    ops = "Abs", "Det"

    def __init__(self, mistake):
        self._mistake = mistake

    def convert(self, node, graph):
        x = node.inputs[0]
        right = graph.op("Abs", x) if node.op == "Abs" else graph.op("Squeeze", x, [-2, -1])
        return self._mistake(graph, right)


def no_mistake(graph, right):
    return right


def doubled(graph, right):
    return graph.op("Add", right, right)


def doubled_at(size):
    def mistake(graph, right):
        is_that_size = graph.op("Equal", graph.op("Shape", right), [size])
        return graph.op("Where", is_that_size, doubled(graph, right), right)

    return mistake


def first_eight(graph, right):
    return graph.op("Slice", right, [0], [8])


def in_fours(graph, right):
    sums = graph.op("CumSum", graph.op("Reshape", right, [-1, 4, 1]), 2)
    return graph.op("Reshape", sums, [-1])


def not_a_number(graph, right):
    return graph.op("Sqrt", graph.op("Sub", right, np.float32(2)))


def compiled(proto, bundle, mistake=no_mistake, **options):
    usual = {"backend": "openvino", "offload": "all", "converters": [Mistaken(mistake)]}
    return trtsub.compile(proto, bundle, **usual | options)


def assert_answers(proto, bundle, *feeds):
    with trtsub.load(bundle, fallback="error") as session:
        for feed in feeds:
            assert_same(session.run(None, feed), reference(proto, feed))


def checked(report):
    return [each["checked"] for each in segments(report) if each["kind"] == "engine"]


@pytest.fixture
def checks(monkeypatch):
    """The checks that reached the worker."""
    seen, run = [], worker.Worker.run_plans

    def noting(self, function, *arguments):
        seen.extend([arguments] * (function is check_engine))
        return run(self, function, *arguments)

    monkeypatch.setattr(worker.Worker, "run_plans", noting)
    return seen


@pytest.fixture
def crash(monkeypatch):
    """Kills the worker at the first `times` doomed requests, and lists all that were doomed."""

    def on_requests(is_doomed, times):
        doomed, send = [], Child.send

        def send_after_the_signal(process, function, *arguments):
            if is_doomed(function, *arguments):
                doomed.append(arguments)
                if len(doomed) <= times:
                    os.kill(process.pid, signal.SIGKILL)
            send(process, function, *arguments)

        monkeypatch.setattr(Child, "send", send_after_the_signal)
        return doomed

    return on_requests


@pytest.mark.parametrize(
    ("mistake", "difference"),
    [
        (doubled, "% off ONNX Runtime's, on a made-up request"),
        (doubled_at(1), "% off ONNX Runtime's, on a made-up request with a[1, 1, 1]"),
        (doubled_at(4), "% off ONNX Runtime's, on a made-up request with a[4, 1, 1]"),
        (doubled_at(40), "% off ONNX Runtime's, on a made-up request with a[40, 1, 1]"),
        (first_eight, "'b' is float32[8] where ONNX Runtime gives float32["),
        (in_fours, "it fails on a made-up request"),
        (not_a_number, "finite"),
    ],
    ids=["always", "at min", "at opt", "at max", "shape", "error", "NaN"],
)
def test_a_wrong_node_goes_to_the_cpu_with_what_differed(mistake, difference, bundle):
    report = compiled(CHAIN, bundle, mistake, shapes=SHAPES)
    assert layout(report) == ["engine: a", "cpu: b", "engine: y"]
    assert "openvino gets it wrong: " in cpu_reasons(report)["b"]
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
        return graph.op("Min", right, np.float32(100))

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


def test_the_report_says_what_was_checked(bundle):
    report = compiled(CHAIN, bundle, shapes=SHAPES)
    (done,) = checked(report)
    assert (done["by"], done["requests"] >= 3) == ("engine", True)
    assert f"matched ONNX Runtime on {done['requests']} requests" in " ".join(str(report).split())
    assert checked(trtsub.explain(bundle)) == [done]


def test_without_the_check_a_wrong_engine_ships(bundle, checks):
    report = compiled(CHAIN, bundle, doubled, shapes=SHAPES, check=False)
    assert (layout(report), checks) == (["engine: a b y"], [])
    assert checked(report) == [{"by": None, "requests": 0, "note": "The check is turned off."}]


@pytest.mark.parametrize(("flags", "by"), [([], "engine"), (["--no-check"], None)])
def test_the_commands_check_unless_told_not_to(flags, by, bundle, tmp_path):
    path = tmp_path / "m.onnx"
    onnx.save(model("(float[4] x) => (float[4] y) { y = Exp(x) }"), path)
    for line in ["compile", path, "-o", bundle, "--backend", "openvino"], ["rebuild", bundle]:
        result = CliRunner().invoke(main, [*map(str, line), *flags])
        assert result.exit_code == 0, result.output
        assert checked(trtsub.explain(bundle))[0]["by"] == by


def test_a_second_compile_takes_the_check_from_the_cache(bundle, checks):
    first = compiled(CHAIN, bundle, shapes=SHAPES)
    assert checked(compiled(CHAIN, bundle, shapes=SHAPES)) == checked(first)
    assert len(checks) == 1
    compiled(CHAIN, bundle, shapes=SHAPES, samples=[random_feed(CHAIN, N=4)])
    assert len(checks) == 2


def test_a_cached_plan_that_was_never_checked_is_not_believed(bundle):
    compiled(CHAIN, bundle, doubled, shapes=SHAPES, check=False)
    for _ in "first", "again":
        assert list(cpu_reasons(compiled(CHAIN, bundle, doubled, shapes=SHAPES))) == ["b"]


def test_another_version_of_trtsub_shares_nothing_in_the_cache(bundle, checks, monkeypatch):
    compiled(CHAIN, bundle, shapes=SHAPES)
    jobs, attempt = [], worker.Worker.attempt
    monkeypatch.setattr(
        worker.Worker, "attempt", lambda w, job: jobs.append(job) or attempt(w, job)
    )
    monkeypatch.setattr(build_cache, "own_version", lambda: "another")
    compiled(CHAIN, bundle, shapes=SHAPES)
    assert (sum(b"Sin" in job.model for job in jobs if job.plan), len(checks)) == (1, 2)


def test_rebuild_checks(bundle):
    compiled(CHAIN, bundle, shapes=SHAPES, check=False)
    (done,) = checked(trtsub.rebuild(bundle))
    assert (done["by"], done["requests"] >= 3) == ("engine", True)


def test_rebuild_refuses_a_wrong_engine_and_leaves_the_bundle(bundle):
    compiled(CHAIN, bundle, doubled_at(40), shapes=SHAPES, check=False)
    before = (bundle / "manifest.json").read_bytes()
    with pytest.raises(trtsub.CompileError, match=r"gets engine_0 wrong: 'y' is .*x\[40, 1, 1\]"):
        trtsub.rebuild(bundle)
    assert (bundle / "manifest.json").read_bytes() == before


def test_without_a_gpu_the_report_says_why_nothing_ran(bundle, no_gpu, checks):
    proto = model("(float[4] x) => (float[4] y) { y = Exp(x) }")
    for report in trtsub.compile(proto, bundle), trtsub.rebuild(bundle):
        (done,) = checked(report)
        assert (done["by"], done["requests"], checks) == ("parser", 0, [])
        assert "cannot run its plan: `trtsub rebuild` on the GPU checks it" in done["note"]
    assert checked(trtsub.explain(proto))[0]["note"] == "It is not built."


def test_without_a_gpu_the_parser_shows_a_wrong_rank(no_gpu, monkeypatch):
    monkeypatch.setattr(MisreadingTeller, "tell", lambda *_: trtsub.Verdict.accept())
    proto = model("(float[N,3] x) => (float[] y) { a = Sin(x)  y = Squeeze(a) }")
    report = trtsub.explain(proto, shapes={"x": ((1, 3), (2, 3), (4, 3))}, offload="all")
    assert layout(report) == ["engine: a", "cpu: y"]
    assert "rank 2, where ONNX has float32 of rank 1" in cpu_reasons(report)["y"]


def test_a_crashed_build_is_tried_again_before_any_search(bundle, crash):
    builds = crash(
        lambda function, job=None, *_: function is attempt and job.plan and b"Sin" in job.model, 1
    )
    assert layout(compiled(CHAIN, bundle, shapes=SHAPES)) == ["engine: a b y"]
    assert builds == [builds[0]] * 2


def test_a_node_that_crashes_its_check_goes_to_the_cpu(bundle, crash):
    proto = model("(float[4] x) => (float[4] y) { y = Sin(x) }")
    crash(lambda function, *_: function is check_engine, times=99)
    report = compiled(proto, bundle)
    assert layout(report) == ["cpu: y"]
    assert "gets it wrong: it crashed (Killed)" in cpu_reasons(report)["y"]
