"""Measures how far a candidate's outputs are from the original model's, as `verify` would."""

import math
import pickle
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

from trtsub.bundle.manifest import Accuracy
from trtsub.checks.answers import Answers, compare_answers, save_answers
from trtsub.checks.comparison import Inconclusive, plain_error
from trtsub.checks.draft_sessions import for_all_kernels
from trtsub.checks.reference import Trace
from trtsub.checks.tolerances import Tolerances
from trtsub.compiler.builder import Built
from trtsub.compiler.candidate import Candidate
from trtsub.compiler.drafting import Forms, usual_tolerance
from trtsub.compiler.options import Options
from trtsub.compiler.recorder import Traces
from trtsub.errors import CompileError
from trtsub.graph.index import Graph, walk
from trtsub.options.precision import Precision
from trtsub.partition.segments import Segment
from trtsub.precision.rounding import with_explicit_rounding
from trtsub.shapes.prepared import Prepared

# Gives another graph for each engine, such as one with some layers raised.
GraphMaker = Callable[[Segment], Graph]


class OutputError(NamedTuple):
    # The error, as a multiple of the tolerance.
    multiple: float
    tolerance: float
    # None where all the outputs have one tolerance.
    output: str | None
    by_metric: bool
    is_conclusive: bool


def tolerances_for(prepared: Prepared, options: Options, usual: float) -> Tolerances:
    defaults = Tolerances(usual, metric=options.metric, usual=usual)
    return defaults.with_globs(options.tolerance or {}, prepared.graph.outputs)


def worst_multiples(errors: list[list[OutputError]], counts_inconclusive: bool) -> list[float]:
    """The worst error of each request."""
    return [
        max((e.multiple for e in each if e.is_conclusive or counts_inconclusive), default=0)
        for each in errors
    ]


class AccuracyEvaluator:
    """Where the engines cannot run, it simulates them. Requests go by their numbers."""

    def __init__(self, candidate: Candidate) -> None:
        self._candidate, self._builder = candidate, candidate.builder
        self._program = program = candidate.program
        usual = usual_tolerance(program, candidate.options)
        self._allowed = tolerances_for(candidate.prepared, candidate.options, usual)
        self._cuts = tuple((tuple(n.name for n in s.nodes), s.is_engine) for s in program.walk())

    @property
    def is_on(self) -> bool:
        """Whenever the numbers can change. Without samples, `explain` has no weights to run."""
        engines = self._program.engines
        is_inexact = any(each.inexact for segment in engines for each in segment.converters)
        can_change = engines and (self._allowed.usual > Precision.FP32.tolerance or is_inexact)
        options = self._candidate.options
        return bool(
            (can_change or options.tolerance is not None or options.metric)
            and (self._builder.makes_plans or self._candidate.prepared.samples)
            and not self._allowed.are_off
        )

    def errors(self) -> list[list[OutputError]]:
        """For each request: those of the model's outputs and of each segment's, as they stand."""
        candidate = self._candidate

        def measure() -> list[list[OutputError]]:
            forms = (
                candidate.built if self._builder.runs_plans else self._simulated(candidate.graph)
            )
            return self._compare(forms, range(len(self._traces.files)))

        keys = (each.key for each in candidate.built.values())
        return self._builder.once(("accuracy", self._cuts, *keys), measure)

    def errors_with(
        self, graph_of: GraphMaker, requests: Collection[int]
    ) -> list[list[OutputError]]:
        """As `errors`, with other graphs in the engines. One that does not build is simulated."""
        engines = self._program.engines if self._builder.runs_plans else ()
        sources = {e: self._candidate.passes.source(partial(graph_of, e)) for e in engines}
        with self._builder.trial_plans(sources) as plans:
            forms: Forms = {
                segment: built
                if isinstance(built := plans.get(segment), Built)
                else with_explicit_rounding(graph_of(segment))
                for segment in self._program.engines
            }
            return self._compare(forms, requests)

    def rough_errors_with(self, graph_of: GraphMaker, requests: Collection[int]) -> list[float]:
        """On a simulation, and with nothing excused. That is enough to rank layers by."""
        allowed, found = self._allowed, []
        for _, answers, trace in self._answers(self._simulated(graph_of), requests):
            if allowed.metric:
                found.append(allowed.by_metric(answers.whole, trace.whole.expected) / allowed.rest)
                continue
            pairs = [
                (got, case.expected)
                for name, cases in trace.segments.items()
                for (_, got), case in zip(answers.segments[name], cases, strict=True)
            ]
            errors = (
                plain_error(value, expected[name], allowed.measure_of(name)) / allowed.of(name)
                for got, expected in pairs or [(answers.whole, trace.whole.expected)]
                for name, value in got.items()
            )
            found.append(math.hypot(*errors))
        return found

    def accuracy(self) -> Accuracy | None:
        """What the report shows. None if the guard is off, or nothing could be compared."""
        measured, decisions = self.errors() if self.is_on else [], self._candidate.decisions
        compared = [error for each in measured for error in each if error.is_conclusive]
        if not compared:
            return None
        worst = max(compared, key=lambda each: each.multiple)
        nodes = (node.name for each in self._program.engines for node in walk(each.converted.nodes))
        raised = decisions.raised | decisions.unquantized | decisions.in_8_bits
        return Accuracy(
            tolerance=worst.tolerance,
            error=worst.multiple * worst.tolerance,
            output=worst.output,
            by_metric=worst.by_metric,
            samples=len(measured),
            made_up=not self._candidate.prepared.samples,
            checked_by="engines" if self._builder.runs_plans else "simulation",
            raised=list(filter(raised.__contains__, nodes)),
        )

    def alerts(self) -> Iterator[str]:
        if self.is_on and not self.accuracy():
            why = self._traces.problem or "No output can be compared."
            yield f"The accuracy is not checked. {why}"

    @cached_property
    def _traces(self) -> Traces:
        original = self._candidate.drafter.draft(self._program, {})
        return self._candidate.recorder.traces(self._cuts, original)

    def _simulated(self, graph_of: GraphMaker) -> Forms:
        return {each: with_explicit_rounding(graph_of(each)) for each in self._program.engines}

    def _compare(self, forms: Forms, requests: Collection[int]) -> list[list[OutputError]]:
        found = {number: list[OutputError]() for number in requests}
        for number, answers, trace in self._answers(forms, requests):
            known = sum(len(case.answers) for _, case in trace.cases())
            found[number] += self._output_errors(answers, trace)
            if sum(len(case.answers) for _, case in trace.cases()) > known:
                # The comparison has run variants of the original, which the next one will need.
                self._traces.files[number].write_bytes(pickle.dumps(trace))
        return list(found.values())

    def _output_errors(self, answers: Answers, trace: Trace) -> Iterator[OutputError]:
        allowed = self._allowed
        compared = compare_answers(answers, trace, allowed)
        for name, each in compared.outputs.items():
            by_metric, limit = allowed.is_by_metric(name), allowed.of(name)
            shown = name if allowed.named and not by_metric else None
            is_conclusive = not isinstance(each, Inconclusive)
            yield OutputError(each.error / limit, limit, shown, by_metric, is_conclusive)
        of_segments = (outputs for runs in compared.segments.values() for _, outputs in runs)
        for name, each in (pair for outputs in of_segments for pair in outputs.items()):
            limit = allowed.without_metric().of(name)
            is_conclusive = not isinstance(each, Inconclusive)
            if name not in compared.outputs or (is_conclusive and each.error > limit):
                yield OutputError(each.error / limit, limit, name, False, is_conclusive)

    def _answers(
        self, forms: Forms, requests: Collection[int]
    ) -> Iterator[tuple[int, Answers, Trace]]:
        traces, worker = self._traces, self._builder.worker
        draft = self._candidate.drafter.draft(self._program, forms)
        # ONNX Runtime's optimizer would turn a simulation's Q/DQ into kernels that round otherwise.
        cpu = replace(self._candidate.prepared.cpu, spin=False, optimize=False)
        files = {traces.files[n]: traces.files[n].with_suffix(".answers") for n in requests}
        for settings in for_all_kernels(draft.manifest, worker.settings.for_running):
            if files and (failed := worker.run_plans(save_answers, draft, cpu, settings, files)):
                raise CompileError(f"The tolerance cannot be checked: {failed.failure}.")
            for number, (trace, answers) in zip(requests, files.items(), strict=True):
                revived = traces.reference.revived(pickle.loads(trace.read_bytes()))
                yield number, pickle.loads(answers.read_bytes()), revived
