"""Measures the error on the samples, for the accuracy guard."""

import pickle
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from trtsub.backends.worker import Worker
from trtsub.bundle.draft import Draft
from trtsub.bundle.manifest import Accuracy
from trtsub.checks.draft_sessions import for_all_kernels, save_answers
from trtsub.checks.error import error_between
from trtsub.checks.tolerances import Tolerances
from trtsub.compiler.build.building import Building
from trtsub.compiler.build.engine_source import Built
from trtsub.compiler.emitting import Forms
from trtsub.compiler.options import Options
from trtsub.errors import CompileError
from trtsub.graph.evaluating import evaluate
from trtsub.graph.index import walk
from trtsub.graph.op_facts import is_random
from trtsub.partition.segments import Program, Segment
from trtsub.precision import guard
from trtsub.precision.calibration import refuse_nan
from trtsub.precision.concessions import Concessions
from trtsub.precision.rounding import with_explicit_rounding
from trtsub.shapes.prepared import Prepared

_Engines = Mapping[Segment, Built]


class _Error(NamedTuple):
    multiple: float
    tolerance: float
    output: str | None = None
    by_metric: bool = False


def tolerances_for(prepared: Prepared, options: Options, default: float) -> Tolerances:
    outputs = prepared.graph.outputs
    return Tolerances.resolve(options.tolerance or {}, outputs, default, options.metric)


@dataclass(frozen=True)
class Meter:
    """Where the engines cannot run, it simulates them."""

    prepared: Prepared
    options: Options
    building: Building
    draft: Callable[[Program, Forms], Draft]
    worker: Worker
    runs_engines: bool
    scratch: Path
    _measured: dict[tuple[Built, ...], list[_Error]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # A misspelt output is refused before anything is built.
        tolerances_for(self.prepared, self.options, default=1)

    def to_raise(
        self, program: Program, engines: _Engines, concessions: Concessions
    ) -> Concessions:
        if self.options.tolerance is None:
            return Concessions()
        measured = self._shipping(program, engines)
        if max(errors := [each.multiple for each in measured]) <= 1:
            return Concessions()
        simulate = partial(self._with_form, program, False)
        measure = partial(self._with_form, program, self.runs_engines)
        try:
            lowering = self.building.lowering
            return guard.to_raise(program, concessions, lowering, errors, measure, simulate)
        except guard.Unreachable as left:
            raise CompileError(
                f"The tolerance {_worst(measured).tolerance:g} cannot be met: with no node in a "
                f"lower precision, the error is still {left.args[0]:.3g} times what it allows. "
                "That comes from float32 rounding, a converter that is not exact, or a fault of "
                "the backend. Compile without it, and `verify` shows the segment."
            ) from None

    def accuracy(self, program: Program, engines: _Engines, made: Concessions) -> Accuracy | None:
        if self.options.tolerance is None:
            return None
        worst = _worst(self._shipping(program, engines))
        nodes = (node.name for each in program.engines for node in walk(each.converted.nodes))
        return Accuracy(
            tolerance=worst.tolerance,
            error=worst.multiple * worst.tolerance,
            output=worst.output,
            by_metric=worst.by_metric,
            samples=len(self.prepared.samples),
            checked_by="engines" if self.runs_engines else "simulation",
            raised=[name for name in nodes if name in made.raised or name in made.unquantized],
        )

    def _shipping(self, program: Program, engines: _Engines) -> list[_Error]:
        if (key := tuple(engines.values())) not in self._measured:
            simulated = {s: with_explicit_rounding(each.graph) for s, each in engines.items()}
            forms = engines if self.runs_engines else simulated
            self._measured[key] = self._errors(program, forms, range(len(self.prepared.samples)))
        return self._measured[key]

    def _with_form(
        self, program: Program, build: bool, form: guard.Form, samples: Collection[int]
    ) -> list[float]:
        forms: dict[Segment, Any] = {}
        with self.building.trials.passing_plans():
            for segment in program.engines:
                built = build and self.building.attempt(partial(form, segment), True, keep=False)
                is_built = isinstance(built, Built)
                forms[segment] = built if is_built else with_explicit_rounding(form(segment))
            return [each.multiple for each in self._errors(program, forms, samples)]

    def _errors(self, program: Program, forms: Forms, samples: Collection[int]) -> list[_Error]:
        """For each sample, the error that is the largest multiple of its tolerance."""
        draft, worst = self.draft(program, forms), dict[int, _Error]()
        allowed = tolerances_for(self.prepared, self.options, draft.manifest.tolerance)
        # ONNX Runtime's optimizer would turn a simulation's Q/DQ into kernels that round otherwise.
        cpu = replace(self.prepared.cpu, spin=False, optimize=False)
        references, answers = self._expected, {n: self.scratch / f"answer{n}" for n in samples}
        files = {self.prepared.samples.files[number]: file for number, file in answers.items()}
        for settings in for_all_kernels(draft.manifest, self.worker.settings.for_running):
            if failed := self.worker.run_plans(save_answers, draft, cpu, settings, files):
                raise CompileError(f"The tolerance cannot be checked: {failed.failure}.")
            for number, file in answers.items():
                results, expected = (
                    pickle.loads(e.read_bytes()) for e in (file, references[number])
                )
                error = _judged({name: results[name] for name in expected}, expected, allowed)
                worst[number] = _worst([error, worst.get(number, error)])
        return list(worst.values())

    @cached_property
    def _expected(self) -> list[Path]:
        graph, files = self.prepared.graph, []
        times = 2 if any(map(is_random, walk(graph.nodes))) else 1
        feeds = (feed for feed in self.prepared.samples for _ in range(times))
        results = evaluate(self.prepared.cpu, graph, feeds)
        for number, feed in enumerate(self.prepared.samples):
            refuse_nan(number, feed)
            outputs, *others = (next(results) for _ in range(times))
            for again in () if self.options.metric else others:
                outputs = {n: v for n, v in outputs.items() if not error_between(again[n], v)[0]}
            if not outputs:
                raise CompileError("The tolerance cannot be checked: every output is random.")
            files.append(self.scratch / f"expected{number}")
            files[-1].write_bytes(pickle.dumps(outputs))
        return files


def _judged(results: dict[str, Any], expected: dict[str, Any], allowed: Tolerances) -> _Error:
    errors = []
    if allowed.metric:
        multiple = allowed.measure(results, expected) / allowed.rest
        errors.append(_Error(multiple, allowed.rest, by_metric=True))
    for name in (each for each in expected if not allowed.is_by_metric(each)):
        multiple = error_between(results[name], expected[name])[1] / allowed.of(name)
        errors.append(_Error(multiple, allowed.of(name), name if allowed.named else None))
    return _worst(errors)


def _worst(errors: list[_Error]) -> _Error:
    return max(errors, key=lambda each: each.multiple)
