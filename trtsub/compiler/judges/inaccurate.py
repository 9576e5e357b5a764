"""The accuracy guard: the judge of engines whose outputs are beyond the tolerance."""

from trtsub.analysis.work import MATRIX_OPS
from trtsub.checks.compare.output_errors import worst_multiples
from trtsub.compiler.candidate import Candidate
from trtsub.compiler.decisions import Decisions
from trtsub.compiler.judges.accuracy import AccuracyEvaluator
from trtsub.compiler.judges.precision_search import Unreachable, layers_to_raise
from trtsub.errors import CompileError
from trtsub.ir.index import walk
from trtsub.ir.op_facts import rounds_activations
from trtsub.options.precision import Precision
from trtsub.partition.refusals import Refusal


def inaccurate(candidate: Candidate) -> Decisions:
    """Raises layers to a higher precision. If that is not enough, drops inexact converters."""
    evaluator = AccuracyEvaluator(candidate)
    if not evaluator.is_on:
        return Decisions()
    errors, engines = evaluator.errors(), candidate.program.engines
    inexact = [each for segment in engines for each in segment.converters if each.inexact]
    # These can be dropped at no cost in placement, since the node has another form that builds.
    droppable = [each for each in inexact if not each.last_resort]
    # `verify` passes no bundle that it cannot compare at all.
    is_blind = not any(error.is_conclusive for each in errors for error in each)
    counts_inconclusive = bool(droppable) or is_blind
    if max(worst_multiples(errors, counts_inconclusive), default=0) <= 1:
        return Decisions()
    try:
        return Decisions.overriding(layers_to_raise(candidate, counts_inconclusive))
    except Unreachable as left:
        times = f"{left.multiple:.3g} times the tolerance"
    if is_blind and not droppable:
        return _all_raised_if_sensitive(candidate)
    if products := _products_in_tf32(candidate):
        return Decisions(raised=products)
    if inexact:
        name = type((droppable or inexact)[0]).__name__
        return Decisions(dropped_converters={name: f"with it, the error is {times}"})
    if candidate.options.tolerance is None and not candidate.options.metric:
        return _on_the_cpu(candidate, times)
    worst = max((error for each in errors for error in each), key=lambda each: each.multiple)
    cause = "the metric, which may give NaN or more than 0 for equal outputs, "
    raise CompileError(
        f"The tolerance {worst.tolerance:g} cannot be met: with no node in a lower precision, the "
        f"error is still {times}. That comes from {cause if candidate.options.metric else ''}"
        "float32 rounding or a fault of the backend. "
        "Compile with tolerance=inf, and `verify` shows the segment."
    )


def _on_the_cpu(candidate: Candidate, times: str) -> Decisions:
    """Any model compiles by default. Quantizers are the likely cause, so their engines go first.

    OpenVINO's are not exact: they can give -1e-6 for 0, which a Floor makes -1.
    """
    engines = candidate.program.engines
    quantized = [each for each in engines if any(map(rounds_activations, walk(each.nodes)))]
    reason = f"in an engine, the error is {times} in any precision"
    refusal = Refusal("wrong", reason, "a larger tolerance would allow it")
    return Decisions.demoting(dict.fromkeys(quantized or engines, refusal))


def _all_raised_if_sensitive(candidate: Candidate) -> Decisions:
    """For a model whose outputs cannot be compared in any precision, as when they are random.

    It keeps its precision, unless an inexact converter had to be dropped. That shows that the
    model amplifies small errors, so all its layers go back to float32.
    """
    decisions, casting = candidate.decisions, candidate.lowering.casting
    engines = candidate.program.engines if decisions.dropped_converters else ()
    return Decisions(raised=frozenset(n for e in engines for n in casting.layers(e, decisions)))


def _products_in_tf32(candidate: Candidate) -> frozenset[str]:
    """TensorRT has one switch for tf32, so they are raised all at once."""
    is_tf32 = candidate.options.precision is Precision.TF32 and candidate.builder.runs_plans
    if not is_tf32 or candidate.decisions.raised:
        return frozenset()
    nodes = (node for each in candidate.program.engines for node in walk(each.converted.nodes))
    return frozenset(node.name for node in nodes if node.op in MATRIX_OPS)
