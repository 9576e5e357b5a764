"""Has a draft answer traced requests, and measures each output's error as `verify` would."""

import math
import pickle
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

from trtsub.backends.cpu import Cpu
from trtsub.backends.worker import Worker
from trtsub.bundle.draft import Draft
from trtsub.bundle.manifest import Accuracy
from trtsub.checks.compare.comparison import Comparison, Inconclusive, Mismatch
from trtsub.checks.compare.sessions import Answers, compare_answers, save_answers
from trtsub.checks.compare.tolerances import Tolerances
from trtsub.checks.draft_sessions import for_all_kernels
from trtsub.checks.reference.answers import Trace
from trtsub.checks.reference.recorder import Traces
from trtsub.errors import CompileError
from trtsub.runtime.fallbacks import OVERFLOW
from trtsub.values import is_finite


class FellBack(Inconclusive):
    """The engine took a NaN or an infinity that the original has too for an overflow."""


class OutputError(NamedTuple):
    found: Comparison
    tolerance: float
    output: str
    by_metric: bool

    @property
    def multiple(self) -> float:
        """The error, as a multiple of what is allowed."""
        return self.found.multiple_of(self.tolerance)

    @property
    def is_conclusive(self) -> bool:
        return not isinstance(self.found, Inconclusive)


def worst_multiples(errors: list[list[OutputError]], counts_inconclusive: bool) -> list[float]:
    """The worst error of each request."""
    return [
        max((e.multiple for e in each if e.is_conclusive or counts_inconclusive), default=0)
        for each in errors
    ]


def answers_of(
    draft: Draft, traces: Traces, requests: Collection[int], worker: Worker, cpu: Cpu
) -> Iterator[tuple[int, Answers, Trace]]:
    """Each request's number, answers and trace, once for each set of kernels."""
    # ONNX Runtime's optimizer would turn a simulation's Q/DQ into kernels that round otherwise.
    cpu = replace(cpu, spin=False, optimize=False)
    files = {traces.files[n]: traces.files[n].with_suffix(".answers") for n in requests}
    for settings in for_all_kernels(draft.manifest, worker.settings.for_running):
        if files and (failed := worker.run_plans(save_answers, draft, cpu, settings, files)):
            raise CompileError(f"The tolerance cannot be checked: {failed.failure}.")
        for number, (trace, answers) in zip(requests, files.items(), strict=True):
            revived = traces.reference.revived(pickle.loads(trace.read_bytes()))
            known = sum(len(case.answers) for _, case in revived.cases())
            yield number, pickle.loads(answers.read_bytes()), revived
            if sum(len(case.answers) for _, case in revived.cases()) > known:
                # The comparison has run variants of the original, which the next will need.
                trace.write_bytes(pickle.dumps(revived))


def output_errors(
    answers: Answers, trace: Trace, allowed: Tolerances, watched: Collection[str] = ()
) -> Iterator[OutputError]:
    """A simulation has no fallback, so `watched` names the outputs that its engines would watch."""
    compared = compare_answers(answers, trace, allowed)
    for name, each in compared.outputs.items():
        yield OutputError(each, allowed.of(name), name, allowed.is_by_metric(name))
    for segment, runs in compared.segments.items():
        cases = trace.segments.get(segment, [trace.whole])
        for (served, outputs), case in zip(runs, cases, strict=True):
            # The fallback has answered rightly, but that is too slow to be left so.
            would_overflow = any(
                n in watched and not is_finite(e) for n, e in case.expected.items()
            )
            if served == OVERFLOW or would_overflow:
                is_real = all(map(is_finite, case.expected.values()))
                found = Mismatch(math.inf) if is_real else FellBack(0)
                yield OutputError(found, allowed.usual, next(iter(case.expected)), False)
            for name, each in outputs.items():
                error = OutputError(each, allowed.without_metric().of(name), name, False)
                if name not in compared.outputs or (error.is_conclusive and error.multiple > 1):
                    yield error


def worst_accuracy(
    errors: list[list[OutputError]], allowed: Tolerances, outputs: Collection[str]
) -> Accuracy | None:
    """The figures of the worst output, as if of plans on made-up requests, with nothing raised."""
    compared = [error for each in errors for error in each if error.is_conclusive]
    if (worst := max(compared, key=lambda each: each.multiple, default=None)) is None:
        return None
    is_named = allowed.named or worst.output not in outputs
    return Accuracy(
        tolerance=max(worst.tolerance, worst.found.allowance),
        error=worst.found.error,
        whole_error=worst.found.whole_error or None,
        whole_tolerance=worst.tolerance if worst.found.whole_error else None,
        output=worst.output if is_named and not worst.by_metric else None,
        by_metric=worst.by_metric,
        samples=len(errors),
        made_up=True,
        checked_by="engines",
        raised=[],
    )
