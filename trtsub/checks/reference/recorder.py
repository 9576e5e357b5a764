"""Has the worker record the reference's answers, to which the judges compare the engines."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from trtsub.backends.cpu import Cpu
from trtsub.backends.worker import Worker
from trtsub.bundle.draft import Draft
from trtsub.checks.inputs.varied_requests import Hints
from trtsub.checks.reference.answers import Reference
from trtsub.checks.reference.recording import (
    THOROUGH,
    Effort,
    Recording,
    record,
    record_magnitudes,
    record_own_prompts,
    record_part,
    record_traces,
)
from trtsub.child import Died
from trtsub.errors import BundleError, OptionError, RequestError
from trtsub.values import Feed


@dataclass(frozen=True)
class Traces:
    """The samples, or else made-up requests, with the right answer of every segment."""

    reference: Reference
    # A pickled Trace for each request.
    files: list[Path]
    # Why there are none.
    problem: str = ""


class ReferenceRecorder:
    def __init__(
        self, worker: Worker, cpu: Cpu, samples: Sequence[Path], hints: Hints, scratch: Path
    ) -> None:
        self._worker, self._cpu = worker, replace(cpu, spin=False)
        self._samples, self._hints, self._scratch = samples, hints, scratch
        self._latest_traces: tuple[object, Traces] | None = None

    @cached_property
    def samples_digest(self) -> list[str]:
        return [hashlib.sha256(file.read_bytes()).hexdigest() for file in self._samples]

    def without_samples(self) -> "ReferenceRecorder":
        (scratch := self._scratch / "made-up").mkdir(exist_ok=True)
        return ReferenceRecorder(self._worker, self._cpu, (), self._hints, scratch)

    def cases(self, draft: Draft, effort: Effort = THOROUGH) -> Recording:
        """For the engine check: what goes into each engine, and what should come out."""
        is_all_engines = all(each.engine for each in draft.manifest.program.walk())
        if effort is not THOROUGH and is_all_engines:
            # For so few requests, ONNX Runtime's optimizer takes longer than it saves. But some
            # models run only with it.
            quick = self._cases(draft, replace(self._cpu, optimize=False), effort)
            if not quick.problem:
                return quick
        return self._cases(draft, self._cpu, effort)

    def _cases(self, draft: Draft, cpu: Cpu, effort: Effort) -> Recording:
        problem = ""
        for make_up in (True, False) if self._samples else (True,):
            try:
                given = self._samples, self._hints, effort, make_up, self._scratch / "cases"
                return self._worker.run(record, draft, cpu, *given)
            except Died as death:
                # A made-up request has brought ONNX Runtime down, which is no fault of an engine.
                problem = f"ONNX Runtime's process ended on a request: {death}."
        return Recording(problem=problem)

    def cases_of_part(self, draft: Draft, whole: Path) -> Recording:
        """For a draft that takes the inputs of the engine whose cases are in the file `whole`."""
        given = self._hints, whole, self._scratch / "part"
        return self._worker.run(record_part, draft, self._cpu, *given)

    def magnitudes(self, draft: Draft, names: Sequence[str]) -> dict[str, float]:
        """On made-up requests. Beside samples, only the extremes that the model declares count."""
        given = self._hints, names, bool(self._samples)
        try:
            return self._worker.run(
                record_magnitudes, draft, replace(self._cpu, optimize=False), *given
            )
        except (BundleError, Died):
            # The accuracy guard says so, if ONNX Runtime cannot run the model.
            return {}

    def own_prompts(self, draft: Draft, rows: int) -> list[Feed]:
        """Text that a decoder has sampled itself. Empty if it cannot."""
        try:
            return self._worker.run(record_own_prompts, draft, self._cpu, rows)
        except (BundleError, Died, RequestError):
            return []

    def traces(self, cuts: object, draft: Draft, on_own_text: bool) -> Traces:
        """For the accuracy guard. They are recorded again only when the `cuts` have changed."""
        if self._latest_traces is None or self._latest_traces[0] != cuts:
            self._latest_traces = cuts, self._new_traces(draft, on_own_text)
        return self._latest_traces[1]

    def _new_traces(self, draft: Draft, on_own_text: bool) -> Traces:
        files, problem = [], "The model takes no made-up request. Give samples."
        try:
            given = self._samples, self._hints, on_own_text, self._scratch / "traces"
            files = self._worker.run(record_traces, draft, self._cpu, *given)
        except RequestError as error:
            raise OptionError(f"The model fails on the samples: {error}") from error
        except (BundleError, Died) as error:
            problem = f"ONNX Runtime cannot run the original: {str(error).rstrip('.')}."
        return Traces(Reference(draft, self._cpu), files, "" if files else problem)
