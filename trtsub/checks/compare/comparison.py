"""The one comparison, for the engine check, the accuracy guard, `verify` and `check_converter`.

The default tolerance of 16 bits follows the model: it holds for the whole output, while the worst
row may be three times as far off as rounding the products' operands takes it, as TF32 does.

An output that is beyond its limits is compared with the other right answers that the original
has when it rounds in another way. Those excuse the values that they change, and no others.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from trtsub.checks.compare.rows import error_of_matched_rows
from trtsub.checks.compare.tolerances import Tolerances
from trtsub.checks.reference.original import Case
from trtsub.options.precision import Precision
from trtsub.output_error import (
    FEWEST,
    Measure,
    differences,
    is_amount,
    is_off_scale,
    part_errors,
    parts,
    worst_part,
)
from trtsub.values import Array, Feed, Value, has_nan

# A value may be this many times as far off as rounding alone takes it.
_MARGIN = 3
# A few runs cannot show every value that rounding moves. Where they show this share of a part,
# the part is judged as a whole.
_MANY = 0.25
# Which row rounding hits, and how hard, varies tenfold from one way of rounding to the next. So the
# operands are rounded under each of these factors, and the worst result counts.
_ROUNDINGS = 1.0, 1.3, 1.7, 1.5
_Pick = Callable[[Sequence[Feed]], list[Array]]


@dataclass(frozen=True)
class Comparison:
    error: float
    # What follows the output's name in a sentence.
    note: str = ""
    # Where the tolerance follows the model: the error over the whole output, and what the worst
    # row or channel may have, going by what rounding does to the original.
    whole_error: float = 0
    allowance: float = 0
    # Whether it is far too small or too large as a whole, which no default tolerance allows.
    is_off_scale: bool = False

    def judged(self, verdict: type["Comparison"], note: str) -> "Comparison":
        return verdict(self.error, note, self.whole_error, self.allowance, self.is_off_scale)

    def multiple_of(self, tolerance: float) -> float:
        """At most 1 if it is within its limits."""
        of_the_worst = self.error / max(tolerance, self.allowance)
        return max(of_the_worst, self.whole_error / tolerance, 2 * self.is_off_scale)


class Match(Comparison):
    """The output is right. The error leaves out the values that rounding decides."""


class Inconclusive(Comparison):
    """The original does not agree with itself here. It never counts as a match."""


class Mismatch(Comparison):
    pass


def compare(got: Feed, case: Case, tolerances: Tolerances) -> dict[str, Comparison]:
    return {name: _compare_output(name, value, case, tolerances) for name, value in got.items()}


def compare_outputs(got: Feed, case: Case, tolerances: Tolerances) -> dict[str, Comparison]:
    """For all of a model's own outputs, some of which the user's metric may judge."""
    plain = {name: value for name, value in got.items() if not tolerances.is_by_metric(name)}
    found = compare(plain, case, tolerances.without_metric())
    if tolerances.metric:
        error = tolerances.by_metric(got, case.expected)
        verdict: Comparison = Match(error, "by the metric")
        if error > tolerances.rest:
            verdict = Mismatch(error, "is too far off, by the metric")
        found |= {name: verdict for name in got if name not in plain}
    return found


def plain_error(got: Value, expected: Value, measure: Measure) -> float:
    """The error, with no value excused for rounding. A sequence's is that of its worst tensor."""
    ours, theirs = _tensors(got), _tensors(expected)
    if len(ours) != len(theirs):
        return math.inf
    return max(map(measure.error, ours, theirs), default=0.0)


def measured(name: str, got: Value, case: Case, tolerances: Tolerances) -> Comparison:
    """The output's errors and limits, with no value excused."""
    measure = tolerances.measure_of(name)
    error, whole = errors_in_domain(got, case.expected[name], case, measure)
    # Narrower tolerances do not let an output through that is off in its scale.
    is_wide_default = measure.tolerance == tolerances.usual >= Precision.BF16.tolerance
    if is_wide_default and error <= measure.tolerance and is_off_scale(got, case.expected[name]):
        return Comparison(error, is_off_scale=True)
    is_near = error <= tolerances.aim * measure.tolerance
    if is_near or error == math.inf or not tolerances.follows_the_model(name):
        return Comparison(error)
    allowance = 0.0
    for rounded, _ in _errors_of_rounding(name, case, tolerances):
        allowance = max(allowance, _MARGIN * rounded)
        if error <= tolerances.aim * allowance:
            break
    return Comparison(error, "", whole, allowance)


def _errors_of_rounding(
    name: str, case: Case, tolerances: Tolerances
) -> Iterator[tuple[float, float]]:
    """The original's own two errors, for each way of rounding its operands. Each takes a run."""
    measure, bits = tolerances.measure_of(name), tolerances.mantissa_bits or 0
    for factor in _ROUNDINGS:
        if (key := (name, measure, bits, factor)) not in case.errors:
            rounded = (each[name] for each in case.with_rounded_operands(bits, factor))
            found = (errors_in_domain(e, case.expected[name], case, measure) for e in rounded)
            # Where rounding changes a size or makes a NaN, it says nothing of how far values move.
            case.errors[key] = next((each for each in found if each[0] < math.inf), (0, 0))
        yield case.errors[key]


def _compare_output(name: str, got: Value, case: Case, tolerances: Tolerances) -> Comparison:
    found, tolerance = measured(name, got, case, tolerances), tolerances.of(name)
    if found.multiple_of(tolerance) <= 1:
        if _is_all_nan(case.expected[name]):
            return Inconclusive(found.error, "is all NaN in the original too")
        note = f"is {found.whole_error:.2%} off as a whole, and the model amplifies rounding"
        return found.judged(Match, note if found.error > tolerance else "")
    if found.is_off_scale and not (case.is_random(name) or case.is_amplified(name)):
        return found.judged(Mismatch, "is much smaller or larger as a whole than ONNX Runtime's")
    if _is_too_sensitive(found, name, case, tolerances):
        return found.judged(
            Inconclusive, "changes as much when the original's operands are rounded"
        )
    verdict = _by_other_answers(name, got, found.error, case, tolerances)
    if isinstance(verdict, Match) or not found.whole_error:
        return verdict
    note = verdict.note
    if isinstance(verdict, Mismatch):
        note += (
            f" in its worst row or channel, which may be {max(tolerance, found.allowance):.1%} "
            f"off, and {found.whole_error:.2%} as a whole"
        )
    return found.judged(type(verdict), note)


def _is_too_sensitive(found: Comparison, name: str, case: Case, tolerances: Tolerances) -> bool:
    """For a made-up request on which the original misses the tolerance too, once it is in TF32.

    Such a request is noise to the model, as a blank picture is to a detector, and tells nothing of
    real ones. An output that is far off counts all the same.
    """
    tolerance = tolerances.of(name)
    is_near = tolerance < found.whole_error <= 2 * tolerance and found.error <= found.allowance
    rounded = _errors_of_rounding(name, case, tolerances)
    return case.is_made_up and is_near and any(whole > tolerance for _, whole in rounded)


def _by_other_answers(
    name: str, got: Value, error: float, case: Case, tolerances: Tolerances
) -> Comparison:
    """For an output that is beyond its limits."""
    measure = tolerances.measure_of(name)
    if error < math.inf and case.is_amplified(name):
        return Inconclusive(error, "follows a point where the model amplifies rounding")
    # Without VNNI, the int8 kernels that ONNX Runtime's optimizer picks saturate.
    expected = case.as_written[name]
    if (error := errors_in_domain(got, expected, case, measure)[0]) <= measure.tolerance:
        return Match(error, "against the original with no optimization")
    if case.is_random(name):
        return Inconclusive(error, "depends on a random op")
    ours, theirs = _tensors(got), _tensors(expected)
    if len(ours) != len(theirs):
        return Mismatch(error, f"has {len(ours)} tensors where ONNX Runtime gives {len(theirs)}")

    def compare_tensor(position: int) -> Comparison:
        def pick(answers: Sequence[Feed]) -> list[Array]:
            each_answer = (_tensors(each[name]) for each in answers)
            return [each[position] for each in each_answer if len(each) == len(theirs)]

        wanted = theirs[position]
        tensor = _in_domain(ours[position], wanted, case)
        return _with_rounding(name, tensor, wanted, pick, case, tolerances)

    found = map(compare_tensor, range(len(theirs)))
    return max(found, key=lambda e: ((Match, Inconclusive, Mismatch).index(type(e)), e.error))


def _with_rounding(
    name: str, got: Array, wanted: Array, pick: _Pick, case: Case, tolerances: Tolerances
) -> Comparison:
    measure = tolerances.measure_of(name)
    if (error := measure.error(got, wanted)) <= measure.tolerance:
        return Match(error)
    mismatch = Mismatch(error, _difference(got, wanted, error))
    if (got.dtype, got.ndim) != (wanted.dtype, wanted.ndim):
        return mismatch
    variants, choices = pick(case.variants), pick(case.near_choices(name, measure.tolerance))
    if case.has_ranked_rows(name):
        matched = error_of_matched_rows(got, wanted, [*variants, *choices], measure)
        if matched <= measure.tolerance:
            return Match(matched, "with its rows matched, since scores are nearly equal")
    if got.shape != wanted.shape:
        shapes = [each.shape for each in variants if each.ndim == wanted.ndim]
        steady = (n for n, size in enumerate(wanted.shape) if all(e[n] == size for e in shapes))
        if any(got.shape[axis] != wanted.shape[axis] for axis in steady):
            return mismatch
        alike = [each for each in variants if each.shape == got.shape]
        if not alike:
            return Inconclusive(error, "has a size that changes with rounding")
        wanted, mismatch = alike[0], Mismatch(measure.error(got, alike[0]), mismatch.note)
    scale = measure.scale(wanted)
    noise, by_choices = (_noise(each, wanted, scale) for each in (variants, choices))
    most_noise = tolerances.most_noise or measure.tolerance / _MARGIN
    is_drowned = wanted.size and np.mean(noise > most_noise) >= 0.5
    # A nearly even choice may go either way, unless the whole output hangs on it.
    if np.count_nonzero(_MARGIN * by_choices > measure.tolerance) < wanted.size / 2:
        noise = np.maximum(noise, by_choices)
    left = _unexplained(differences(got, wanted, scale), noise, measure.tolerance, is_amount(got))
    if left > measure.tolerance:
        return mismatch
    if is_drowned:
        return Inconclusive(error, "changes as much when the original rounds in another way")
    return Match(left, "apart from the values that rounding decides")


def _noise(variants: Sequence[Array], wanted: Array, scale: Array | None) -> Array:
    noise = np.zeros(wanted.shape)
    for each in variants:
        if each.shape == wanted.shape:
            noise = np.maximum(noise, differences(each, wanted, scale))
    return np.asarray(noise)


def _unexplained(errors: Array, noise: Array, tolerance: float, are_amounts: bool) -> float:
    """The worst part's error, less what the noise explains."""
    if not errors.size:
        return 0.0
    is_touched = _MARGIN * noise > tolerance
    with np.errstate(invalid="ignore"):
        excess = np.where(is_touched, np.fmax(errors - _MARGIN * noise, 0), errors)
    noise, worst = np.where(np.isinf(noise), 0, noise), 0.0
    for axes in parts(errors.shape):
        left = part_errors(excess, axes, are_amounts)
        if math.prod(errors.shape[axis] for axis in axes) >= FEWEST:
            share, usual = is_touched.mean(axes), part_errors(noise, axes, are_amounts)
        else:
            share, usual = is_touched.mean(), np.asarray(worst_part(noise, are_amounts))
        is_noise = (share >= _MANY) & (left <= _MARGIN * usual)
        worst = max(worst, float(np.where(is_noise, 0, left).max(initial=0)))
    return worst


def _tensors(value: Value) -> list[Array]:
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in _tensors(each)]
    if isinstance(value, dict):
        return [np.array(list(value)), np.array(list(value.values()))]
    return [np.asarray(value)]


def _is_all_nan(value: Value) -> bool:
    is_real = isinstance(value, np.ndarray) and value.dtype.kind == "f"
    return is_real and value.size > 0 and bool(np.isnan(value).all())


def _in_domain(got: Array, wanted: Array, case: Case) -> Array:
    """A made-up request may lie outside the model's domain, where NaN and infinity mean nothing.

    A NaN that is in the request is a missing value, and must come out where the original has it.
    """
    if case.is_made_up and got.dtype == wanted.dtype and wanted.dtype.kind == "f":
        is_finite = np.isfinite(wanted)
        if got.shape == wanted.shape and not (is_finite.all() or has_nan(case.inputs)):
            return np.where(is_finite, got, wanted)
    return got


def errors_in_domain(
    got: Value, expected: Value, case: Case, measure: Measure
) -> tuple[float, float]:
    """That of the worst row or channel, and that of the whole."""
    if isinstance(got, np.ndarray) and isinstance(expected, np.ndarray):
        return measure.errors(_in_domain(got, expected, case), expected)
    return (plain_error(got, expected, measure),) * 2


def _difference(got: Array, wanted: Array, error: float) -> str:
    kinds = [f"{each.dtype}{list(each.shape)}" for each in (got, wanted)]
    if kinds[0] != kinds[1]:
        return f"is {kinds[0]} where ONNX Runtime gives {kinds[1]}"
    if error == math.inf:
        return "has NaN or infinity in other places than ONNX Runtime's"
    if is_amount(wanted):
        return (
            f"is {error:.1%} off ONNX Runtime's"
            if error >= 1e-3
            else f"is {error:.1e} off ONNX Runtime's"
        )
    return f"differs from ONNX Runtime's in {np.count_nonzero(got != wanted)} of its values"
