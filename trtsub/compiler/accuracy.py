"""The accuracy guard's judge: compares a draft with the original model, as `verify` would."""

import math
import pickle
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from trtsub.backends.worker import Worker
from trtsub.bundle.draft import Draft
from trtsub.bundle.manifest import Accuracy
from trtsub.checks.answers import Answers, compare_answers, save_answers
from trtsub.checks.comparison import Inconclusive, plain_error
from trtsub.checks.draft_sessions import for_all_kernels
from trtsub.checks.error import TOLERANCES
from trtsub.checks.recording import record_traces
from trtsub.checks.reference import Reference, Trace
from trtsub.checks.tolerances import Tolerances
from trtsub.checks.varied_requests import Hints
from trtsub.child import Died
from trtsub.compiler.build.building import Building
from trtsub.compiler.build.engine_source import Built
from trtsub.compiler.decisions import Decisions
from trtsub.compiler.emitting import Forms, usual_tolerance
from trtsub.compiler.options import Options
from trtsub.errors import BundleError, CompileError, OptionError, RequestError
from trtsub.graph.index import walk
from trtsub.graph.work import MATRIX_OPS
from trtsub.partition.segments import Program, Segment
from trtsub.precision import guard
from trtsub.precision.concessions import Concessions
from trtsub.precision.rounding import with_explicit_rounding
from trtsub.shapes.prepared import Prepared

_Engines = Mapping[Segment, Built]
# A model that misses its tolerance on made-up requests is sensitive, and real requests will find
# other weak spots in it. So its error is brought down to this share of the tolerance.
_AIM_ON_MADE_UP = 0.5


class _Error(NamedTuple):
    """An output's error, as a multiple of its tolerance."""

    multiple: float
    tolerance: float
    output: str | None = None
    by_metric: bool = False
    is_conclusive: bool = True


@dataclass(frozen=True)
class _Requests:
    """The samples, or made-up requests, as one program's segments should answer them."""

    reference: Reference
    traces: list[Path]
    # Why there are none.
    problem: str = ""


def tolerances_for(prepared: Prepared, options: Options, usual: float) -> Tolerances:
    defaults = Tolerances(usual, metric=options.metric, usual=usual)
    return defaults.with_globs(options.tolerance or {}, prepared.graph.outputs)


@dataclass(frozen=True)
class AccuracyGuard:
    """Where the engines cannot run, it simulates them."""

    prepared: Prepared
    options: Options
    building: Building
    draft: Callable[[Program, Forms], Draft]
    worker: Worker
    hints: Hints
    builds: bool
    scratch: Path
    _measured: dict[tuple[Built, ...], list[list[_Error]]] = field(default_factory=dict)
    _requests: dict[Any, _Requests] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # A misspelt output is refused before anything is built.
        tolerances_for(self.prepared, self.options, usual=1)

    def objections(self, program: Program, engines: _Engines, decisions: Decisions) -> Decisions:
        if not self._is_on(program):
            return Decisions()
        inexact = [each for s in program.engines for each in s.converters if each.inexact]
        # An exact form stays in the engine, so even an inconclusive comparison is reason to use it.
        optional = [each for each in inexact if not each.last_resort]
        shipping = self._shipping(program, engines)
        # `verify` passes no bundle that it cannot compare at all, so raising is tried for that too.
        is_blind = not any(error.is_conclusive for each in shipping for error in each)
        multiples = partial(_multiples, is_strict=bool(optional) or is_blind)
        if max(errors := multiples(shipping), default=0) <= 1:
            return Decisions()

        def measure(form: guard.Form, samples: Collection[int]) -> list[float]:
            return multiples(self._with_form(program, form, samples))

        simulate = partial(self._plain_errors, program)
        try:
            lowering = self.building.lowering
            aim = 1 if self.prepared.samples else _AIM_ON_MADE_UP
            found = guard.to_raise(program, decisions, lowering, errors, measure, simulate, aim)
            return Decisions() | found
        except guard.Unreachable as left:
            times = f"{left.args[0]:.3g} times the tolerance"
        if is_blind and not optional:
            return Decisions()
        if self.options.precision == "tf32" and self._runs_engines and not decisions.raised:
            nodes = (node for each in program.engines for node in walk(each.converted.nodes))
            if products := frozenset(node.name for node in nodes if node.op in MATRIX_OPS):
                return Decisions(raised=products)
        if inexact:
            why = f"with it, the error is {times}"
            return Decisions(dropped_converters={type((optional or inexact)[0]).__name__: why})
        every = (error for each in self._shipping(program, engines) for error in each)
        tolerance = max(every, key=lambda each: each.multiple).tolerance
        cause = "the metric, which may give NaN or more than 0 for equal outputs, "
        raise CompileError(
            f"The tolerance {tolerance:g} cannot be met: with no node in a lower precision, the "
            f"error is still {times}. That comes from {cause if self.options.metric else ''}"
            "float32 rounding or a fault of the backend. "
            "Compile with tolerance=inf, and `verify` shows the segment."
        )

    def accuracy(self, program: Program, engines: _Engines, made: Concessions) -> Accuracy | None:
        measured = self._shipping(program, engines) if self._is_on(program) else []
        compared = [error for each in measured for error in each if error.is_conclusive]
        if not compared:
            return None
        worst = max(compared, key=lambda each: each.multiple)
        nodes = (node.name for each in program.engines for node in walk(each.converted.nodes))
        return Accuracy(
            tolerance=worst.tolerance,
            error=worst.multiple * worst.tolerance,
            output=worst.output,
            by_metric=worst.by_metric,
            samples=len(measured),
            made_up=not self.prepared.samples,
            checked_by="engines" if self._runs_engines else "simulation",
            raised=[name for name in nodes if name in made.raised or name in made.unquantized],
        )

    def alerts(self, program: Program, engines: _Engines) -> Iterator[str]:
        if self._is_on(program) and not self.accuracy(program, engines, Concessions()):
            why = self._requests_for(program).problem or "No output can be compared."
            yield f"The accuracy is not checked. {why}"

    @property
    def _runs_engines(self) -> bool:
        return self.builds and self.worker.identity().runs_here

    def _is_on(self, program: Program) -> bool:
        """Whenever the numbers can change. Without samples, `explain` has no weights to run."""
        usual = usual_tolerance(program, self.options)
        is_inexact = any(each.inexact for s in program.engines for each in s.converters)
        can_change = program.engines and (usual > TOLERANCES["fp32"] or is_inexact)
        return bool(
            (can_change or self.options.tolerance is not None)
            and (self.builds or self.prepared.samples)
            and not self._tolerances(program).are_off
        )

    def _tolerances(self, program: Program) -> Tolerances:
        return tolerances_for(self.prepared, self.options, usual_tolerance(program, self.options))

    def _shipping(self, program: Program, engines: _Engines) -> list[list[_Error]]:
        if (key := tuple(engines.values())) not in self._measured:
            simulated = {s: with_explicit_rounding(each.graph) for s, each in engines.items()}
            forms = engines if self._runs_engines else simulated
            every = range(len(self._requests_for(program).traces))
            self._measured[key] = self._errors(program, forms, every)
        return self._measured[key]

    def _with_form(
        self, program: Program, form: guard.Form, samples: Collection[int]
    ) -> list[list[_Error]]:
        forms: dict[Segment, Any] = {}
        with self.building.trials.passing_plans():
            for segment in program.engines:
                lower = partial(form, segment)
                built = self._runs_engines and self.building.attempt(lower, True, keep=False)
                is_built = isinstance(built, Built)
                forms[segment] = built if is_built else with_explicit_rounding(form(segment))
            return self._errors(program, forms, samples)

    def _errors(
        self, program: Program, forms: Forms, samples: Collection[int]
    ) -> list[list[_Error]]:
        """For each sample, those of the model's outputs and of each segment's."""
        allowed, found = self._tolerances(program), {number: list[_Error]() for number in samples}
        for number, answers, trace in self._answers(program, forms, samples):
            known = sum(len(case.answers) for _, case in trace.cases())
            compared = compare_answers(answers, trace, allowed)
            for name, each in compared.outputs.items():
                is_metrics, limit = allowed.is_by_metric(name), allowed.of(name)
                shown = name if allowed.named and not is_metrics else None
                is_sure = not isinstance(each, Inconclusive)
                found[number].append(_Error(each.error / limit, limit, shown, is_metrics, is_sure))
            inner = (
                pair for runs in compared.segments.values() for _, e in runs for pair in e.items()
            )
            for name, each in inner:
                limit, is_sure = (
                    allowed.without_metric().of(name),
                    not isinstance(each, Inconclusive),
                )
                if name not in compared.outputs or (is_sure and each.error > limit):
                    found[number].append(_Error(each.error / limit, limit, name, False, is_sure))
            if sum(len(case.answers) for _, case in trace.cases()) > known:
                # The next try will need the same variants of the original.
                self._requests_for(program).traces[number].write_bytes(pickle.dumps(trace))
        return list(found.values())

    def _plain_errors(
        self, program: Program, form: guard.Form, samples: Collection[int]
    ) -> list[float]:
        """On a simulation, and with nothing excused. That is enough to rank layers by."""
        allowed, found = self._tolerances(program), []
        forms = {each: with_explicit_rounding(form(each)) for each in program.engines}
        for _, answers, trace in self._answers(program, forms, samples):
            pairs = [
                (got, case.expected)
                for name, cases in trace.segments.items()
                for (_, got), case in zip(answers.segments[name], cases, strict=True)
            ]
            errors = [
                plain_error(value, expected[name], allowed.measure_of(name)) / allowed.of(name)
                for got, expected in pairs or [(answers.whole, trace.whole.expected)]
                for name, value in got.items()
                if not allowed.metric
            ]
            if allowed.metric:
                errors = [allowed.by_metric(answers.whole, trace.whole.expected) / allowed.rest]
            found.append(math.hypot(*errors))
        return found

    def _answers(
        self, program: Program, forms: Forms, samples: Collection[int]
    ) -> Iterator[tuple[int, Answers, Trace]]:
        requests, draft = self._requests_for(program), self.draft(program, forms)
        # ONNX Runtime's optimizer would turn a simulation's Q/DQ into kernels that round otherwise.
        cpu = replace(self.prepared.cpu, spin=False, optimize=False)
        files = {requests.traces[n]: self.scratch / f"answer{n}" for n in samples}
        for settings in for_all_kernels(draft.manifest, self.worker.settings.for_running):
            if files and (
                failed := self.worker.run_plans(save_answers, draft, cpu, settings, files)
            ):
                raise CompileError(f"The tolerance cannot be checked: {failed.failure}.")
            for number, (trace, answers) in zip(samples, files.items(), strict=True):
                revived = requests.reference.revived(pickle.loads(trace.read_bytes()))
                yield number, pickle.loads(answers.read_bytes()), revived

    def _requests_for(self, program: Program) -> _Requests:
        key = tuple((tuple(n.name for n in s.nodes), s.is_engine) for s in program.walk())
        if key not in self._requests:
            draft, cpu, samples = self.draft(program, {}), self.prepared.cpu, self.prepared.samples
            traces, problem = [], "The model takes no made-up request. Give samples."
            try:
                given = samples.files, self.hints, self.scratch / "traces"
                traces = self.worker.run(record_traces, draft, cpu, *given)
            except RequestError as error:
                raise OptionError(f"The model fails on the samples: {error}") from error
            except (BundleError, Died) as error:
                problem = f"ONNX Runtime cannot run the original: {str(error).rstrip('.')}."
            # The files of an earlier program have just been written over.
            self._requests.clear()
            self._requests[key] = _Requests(
                Reference(draft, cpu), traces, "" if traces else problem
            )
        return self._requests[key]


def _multiples(errors: list[list[_Error]], is_strict: bool) -> list[float]:
    """The worst of each sample. No precision mends what the original cannot agree on itself."""
    return [
        max((e.multiple for e in each if e.is_conclusive or is_strict), default=0)
        for each in errors
    ]
