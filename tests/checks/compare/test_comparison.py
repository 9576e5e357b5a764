"""No part of a tensor hides another, and what cannot be compared is never a match."""

import numpy as np
import pytest

from tests.support import model, normal
from trtsub.backends.cpu import Cpu
from trtsub.checks.compare.comparison import Inconclusive, Match, Mismatch, compare
from trtsub.checks.compare.tolerances import Tolerances, default_tolerances
from trtsub.checks.reference.original import Case, Original
from trtsub.options.precision import Precision
from trtsub.output_error import Measure


@pytest.fixture
def judged(tmp_path):
    """The verdict on `y`, once `change` has altered the right answer in place."""

    def judge(proto, feed, change):
        original = Original(proto.SerializeToString(), tmp_path, Cpu())
        case = Case(feed, original.run(feed), original=original)
        change(got := case.expected["y"].copy())
        return type(compare({"y": got}, case, Tolerances(1e-3))["y"])

    return judge


def scaled(array, at, factor=1.05):
    changed = array.copy()
    changed[at] *= factor
    return changed


@pytest.mark.parametrize(
    "at", [np.s_[0, 7], np.s_[:, :, 3], np.s_[1]], ids=["row", "channel", "batch"]
)
def test_one_wrong_part_is_not_averaged_away(at):
    right = normal(2, 2048, 16)
    assert Measure().error(scaled(right, at), right) > 0.02


@pytest.mark.parametrize("mask", [-1e4, -1e9, np.finfo(np.float32).min, -np.inf])
def test_a_masked_logit_hides_no_other(mask):
    right = normal(4, 100)
    right[:, 0] = mask
    assert Measure().error(scaled(right, np.s_[:, 1:]), right) > 0.02


def test_pixels_hide_no_score_beside_them():
    right = np.abs(normal(100, 5)) * np.float32([600, 600, 600, 600, 0.1])
    assert Measure().error(scaled(right, np.s_[:, 4]), right) > 0.005


@pytest.mark.parametrize(
    ("got", "right", "error"),
    [
        ([1.0, np.nan], [1.0, np.nan], 0),
        ([1.0, np.nan], [1.0, 2.0], np.inf),
        ([1.0, 3e38], [1.0, np.inf], np.inf),
        ([1.0], [1.0, 1.0], np.inf),
        ([1, 2], [1.0, 2.0], np.inf),
        ([1, 2, 3, 0], [1, 2, 3, 4], 0.25),
        ([1e-6, 0.0], [0.0, 0.0], 1e-4 / 2**0.5),
    ],
)
def test_the_edges_of_the_measure(got, right, error):
    assert Measure().error(np.array(got), np.array(right)) == pytest.approx(error)


def test_rounding_excuses_only_the_values_that_it_touches(judged):
    proto = model(
        "(float[64] x) => (float[64] y) { s = Mul(x, three)  y = Floor(s) }", three=np.float32(3)
    )
    feed = {"x": np.float32([1, *np.arange(63) + 0.1])}
    assert judged(proto, feed, lambda y: np.put(y, 0, 2)) is Match
    assert judged(proto, feed, lambda y: np.put(y, 1, -1)) is Mismatch


def test_a_nan_that_rounding_makes_excuses_no_other_value(judged):
    proto = model("(float[64] x) => (float[64] y) { t = Tanh(x)  y = Asin(t) }")
    feed = {"x": np.float32([50, *normal(63)])}
    assert judged(proto, feed, lambda y: np.negative(y[1:], y[1:])) is Mismatch


@pytest.mark.filterwarnings("error")
def test_an_output_that_rounding_may_empty_is_compared_without_a_warning():
    case = Case({}, {"y": normal(1)})
    case.answers["variants"] = [{"y": normal(0)}]
    assert type(compare({"y": normal(0)}, case, Tolerances(1e-3))["y"]) is Match


def test_an_output_that_is_all_nan_is_no_match(judged):
    proto = model("(float[8] x) => (float[8] y) { y = Log(x) }")
    assert judged(proto, {"x": -np.ones(8, np.float32)}, lambda y: None) is Inconclusive


@pytest.mark.parametrize(("rows", "verdict"), [([1, 2], Match), ([0, 3], Mismatch)])
def test_only_rows_with_nearly_equal_scores_may_swap(rows, verdict, judged):
    proto = model(
        "(float[6] x, float[6,8] rows) => (float[4,8] y) { s = Tanh(x)  v, i = TopK(s, k)  y = Gather(rows, i) }",
        k=[4],
    )

    def swap(y):
        y[rows] = y[rows[::-1]]

    feed = {"x": np.float32([0.9, 0.5, 0.5001, 0.2, 0.1, 0]), "rows": normal(6, 8)}
    assert judged(proto, feed, swap) is verdict


@pytest.mark.parametrize("opset", [9, 22])
def test_the_original_rounds_in_other_ways_in_any_opset(opset, tmp_path):
    proto = model("(float[64] x) => (float[64] y) { y = Exp(x) }", opset=opset)
    variants = Original(proto.SerializeToString(), tmp_path, Cpu()).variants({"x": normal(64)})
    assert len({each["y"].tobytes() for each in variants}) == 5


@pytest.mark.parametrize(("scale", "verdict"), [(0.1, Match), (0.125, Mismatch)])
def test_a_value_at_half_a_step_may_round_up_only_if_the_division_is_inexact(
    scale, verdict, judged
):
    proto = model(
        "(float[8] x) => (int8[8] y) { y = QuantizeLinear(x, scale, zero) }",
        scale=np.float32(scale),
        zero=np.int8(0),
    )

    def round_up(y):
        y[0] += 1

    assert (
        judged(proto, {"x": np.float32([2.5, *range(7)]) * np.float32(scale)}, round_up) is verdict
    )


@pytest.mark.parametrize("precision", ["bf16", "int8", "int4+fp16"])
@pytest.mark.parametrize(
    "expected", [normal(4, 100), np.eye(100, dtype="f")[:4]], ids=["dense", "peaked"]
)
def test_no_default_passes_an_output_that_is_halved(precision, expected):
    allowed, case = default_tolerances(Precision(precision).tolerance), Case({}, {"y": expected})
    verdicts = [type(compare({"y": expected * e}, case, allowed)["y"]) for e in (0.99, 0.5, 0)]
    assert verdicts == [Match, Mismatch, Mismatch]
