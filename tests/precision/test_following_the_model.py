"""The default tolerance of 16 bits follows the model, and the report gives the guard's price."""

import numpy as np
import pytest

import trtsub
from tests.support import model, normal
from trtsub.backends.cpu import Cpu
from trtsub.checks.compare.comparison import Inconclusive, Match, Mismatch, compare
from trtsub.checks.compare.tolerances import default_tolerances
from trtsub.checks.reference.original import Case, Original
from trtsub.compiler.build.builder import Failure
from trtsub.compiler.judges.bisect_passes import _least, _undoing
from trtsub.compiler.judges.precision_search import cheapest_to_raise

# The weights of each channel sum to 0, so a row with a large offset amplifies rounding.
W = normal(64, 64) / 8
PROTO = model("(float[400,64] x) => (float[400,64] y) { y = MatMul(x, w) }", w=W - W.mean(0))


def request(offset, rows=1):
    x = normal(400, 64)
    x[:rows] += offset
    return {"x": x}


def compiled(bundle, proto=PROTO, **options):
    options = {"precision": "fp16", "offload": "all", "require_full": True} | options
    return trtsub.compile(proto, bundle, **options)


def test_a_row_that_tf32_moves_as_far_costs_nothing(bundle):
    samples = [request(100)]
    accuracy = compiled(bundle, samples=samples).to_dict()["accuracy"]
    assert not accuracy["raised"]
    assert accuracy["whole_error"] < 0.01 < accuracy["error"] <= accuracy["tolerance"]
    assert "amplifies rounding" in str(result := trtsub.verify(bundle, samples)) and result.ok
    assert not trtsub.verify(bundle, samples, tolerance=0.01).ok
    assert not trtsub.verify(bundle, samples, tolerance={"y": 0.01}).ok
    assert compiled(bundle, samples=samples, tolerance=0.01).to_dict()["accuracy"]["raised"]


def test_the_whole_output_is_held_to_one_percent(bundle):
    compiled(bundle)
    result = trtsub.verify(bundle, [request(0), request(100, rows=400), request(0)])
    assert not result.ok and result.outputs["y"].request == "1"
    assert "as a whole, on request 1" in str(result)


@pytest.mark.parametrize(
    ("feed", "change", "is_made_up", "verdict"),
    [
        (request(100), (0, 1.03), False, Match),
        (request(100), (0, 1.2), False, Mismatch),
        (request(0), (0, 1.03), False, Mismatch),
        (request(70, rows=400), (slice(None), 1.02), False, Mismatch),
        (request(70, rows=400), (slice(None), 1.02), True, Inconclusive),
        (request(70, rows=400), (slice(None), 1.04), True, Mismatch),
        (request(0), (slice(None), 1.02), True, Mismatch),
    ],
)
def test_the_two_limits(feed, change, is_made_up, verdict, tmp_path):
    original = Original(PROTO.SerializeToString(), tmp_path, Cpu())
    case = Case(feed, original.run(feed), is_made_up, original)
    got = case.expected["y"].copy()
    got[change[0]] *= change[1]
    assert type(compare({"y": got}, case, default_tolerances(0.01))["y"]) is verdict


def test_the_drop_in_session_shares_them(machine):
    machine(rounds_at_random=True)
    options = {"precision": "fp16", "offload": "all", "wait": True}
    session = trtsub.InferenceSession(PROTO.SerializeToString(), **options)
    for _ in range(2):
        session.run(None, request(100))
    stats = session.stats()
    session.close()
    assert (stats["engine_0"]["engine_runs"], stats["onnxruntime"]["beyond_tolerance"]) == (2, 0)


def test_the_check_leaves_rounding_to_the_guard(machine, bundle):
    machine(rounds_at_random=True)
    report = compiled(bundle, samples=[request(300, rows=3)], tolerance=np.inf).to_dict()
    assert (report["work_by_precision"], report["warnings"]) == ({"fp16": 1}, [])
    assert report["segments"][0]["checked"]["by"] == "engine"


def test_the_search_for_a_failing_node_is_bounded():
    attempts = []

    def attempt(overrides):
        attempts.append(overrides)
        return Failure("wrong")

    suspects = [(f"rewrite {n}", "node") for n in range(400)]
    assert len(_least(suspects, _undoing, attempt, 20).undone) == 400
    assert len(attempts) == 20


def test_the_search_prefers_cheap_layers():
    caused = {("scores", "mix"): 5.0, ("a",): 2.0, ("b",): 2.0, ("c",): 0.1}
    seconds = dict.fromkeys(caused, 1.0) | {("scores", "mix"): 30.0}

    def error_with(raised):
        return sum(each for unit, each in caused.items() if unit not in raised) / 5.5

    assert cheapest_to_raise(caused, seconds, error_with, aim=0.5) == [("a",), ("b",)]


def test_a_first_layer_that_is_cheap_leaves_a_budget_for_the_margin():
    caused = {("first",): 3, ("second",): 0.5, ("the rest",): 0.2}
    seconds = {("first",): 1, ("second",): 2, ("the rest",): 97}

    def error_with(raised):
        return sum(each for unit, each in caused.items() if unit not in raised)

    assert cheapest_to_raise(caused, seconds, error_with, aim=0.5) == [("first",), ("second",)]
    assert cheapest_to_raise(caused, seconds, error_with, aim=1) == [("first",)]


def test_only_the_attention_at_fault_is_given_up(bundle):
    """The keys of the second have a large offset, which leaves them few bits."""
    attention = "s# = MatMul(x, k#)  p# = Softmax<axis = -1>(s#)  y# = MatMul(p#, x)"
    keys, outputs, nodes = (
        [text.replace("#", str(n)) for n in range(3)]
        for text in ("float[1,4,16,64] k#", "float[1,4,64,16] y#", attention)
    )
    proto = model(
        f"(float[1,4,64,16] x, {', '.join(keys)}) => ({', '.join(outputs)}) {{ {' '.join(nodes)} }}"
    )
    samples = [{f"k{n}": normal(1, 4, 16, 64) + each for n, each in enumerate((0, 500, 0))}]
    samples[0]["x"] = normal(1, 4, 64, 16) / 2
    report = compiled(bundle, proto, samples=samples, tolerance=0.01, target="8.9")
    accuracy = report.to_dict()["accuracy"]
    assert (accuracy["raised"], accuracy["price"]["lost_attention"]) == (["s1", "y1"], 1)
    assert "Its products stay in fp32" in str(report)


def test_one_compile_is_enough_to_pick_a_tolerance(bundle):
    samples = [request(1000)]
    report = compiled(bundle, samples=samples, tolerance=0.01, target="8.9")
    unraised, chosen = report.to_dict()["accuracy"]["price"]["trade_offs"]
    assert (unraised["raised"], unraised["output"], unraised["extra_bytes"]) == (0, "y", 0)
    assert (chosen["raised"], chosen["extra_bytes"]) == (1, 2 * (2 * 400 * 64 + 64 * 64))
    assert f"With nothing raised, the error in 'y' is {unraised['error']:.2g}" in str(report)
    assert str(trtsub.explain(bundle)) == str(report)
    accuracy = compiled(bundle, samples=samples, tolerance=1.05 * unraised["error"]).to_dict()[
        "accuracy"
    ]
    assert (accuracy["raised"], accuracy["price"]) == ([], None)
