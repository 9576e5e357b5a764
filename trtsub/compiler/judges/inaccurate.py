"""The accuracy guard: the judge of engines whose outputs are beyond the tolerance."""

from trtsub.compiler.accuracy import AccuracyEvaluator, worst_multiples
from trtsub.compiler.candidate import Candidate
from trtsub.compiler.decisions import Decisions
from trtsub.compiler.raising import Unreachable, layers_to_raise
from trtsub.errors import CompileError
from trtsub.graph.index import walk
from trtsub.graph.work import MATRIX_OPS


def inaccurate(candidate: Candidate) -> Decisions:
    """Raises layers to a higher precision. If that is not enough, drops inexact converters."""
    evaluator = AccuracyEvaluator(candidate)
    if not evaluator.is_on:
        return Decisions()
    errors, engines = evaluator.errors(), candidate.program.engines
    inexact = [each for segment in engines for each in segment.converters if each.inexact]
    # An exact form stays in the engine, so even an inconclusive comparison is reason to use it.
    optional = [each for each in inexact if not each.last_resort]
    counts_inconclusive = bool(optional)
    if max(worst_multiples(errors, counts_inconclusive), default=0) <= 1:
        is_comparable = any(error.is_conclusive for each in errors for error in each)
        return Decisions() if is_comparable else _around_an_exact_form(candidate)
    try:
        return Decisions() | layers_to_raise(candidate, evaluator, counts_inconclusive)
    except Unreachable as left:
        times = f"{left.multiple:.3g} times the tolerance"
    if products := _products_in_tf32(candidate):
        return Decisions(raised=products)
    if inexact:
        name = type((optional or inexact)[0]).__name__
        return Decisions(dropped_converters={name: f"with it, the error is {times}"})
    worst = max((error for each in errors for error in each), key=lambda each: each.multiple)
    cause = "the metric, which may give NaN or more than 0 for equal outputs, "
    raise CompileError(
        f"The tolerance {worst.tolerance:g} cannot be met: with no node in a lower precision, the "
        f"error is still {times}. That comes from {cause if candidate.options.metric else ''}"
        "float32 rounding or a fault of the backend. "
        "Compile with tolerance=inf, and `verify` shows the segment."
    )


def _around_an_exact_form(candidate: Candidate) -> Decisions:
    """A model that needed a converter's exact form amplifies every rounding that comes before it.

    So if nothing can be compared in 16 bits, its other layers go back to float32 too.
    """
    decisions, casting = candidate.decisions, candidate.passes.casting
    engines = candidate.program.engines if decisions.dropped_converters else ()
    return Decisions(raised=frozenset(n for e in engines for n in casting.layers(e, decisions)))


def _products_in_tf32(candidate: Candidate) -> frozenset[str]:
    """TensorRT has one switch for tf32, so they are raised all at once."""
    is_tf32 = candidate.options.precision == "tf32" and candidate.builder.runs_plans
    if not is_tf32 or candidate.decisions.raised:
        return frozenset()
    nodes = (node for each in candidate.program.engines for node in walk(each.converted.nodes))
    return frozenset(node.name for node in nodes if node.op in MATRIX_OPS)
