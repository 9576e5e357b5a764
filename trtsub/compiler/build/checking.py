"""Has the worker run each plan that will ship, and compare it with ONNX Runtime."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from trtsub.backends.protocol import Outcome
from trtsub.backends.worker import Worker
from trtsub.bundle.draft import Draft
from trtsub.bundle.manifest import Checked, SegmentEntry
from trtsub.checks.engine_check import Form, check_engine
from trtsub.checks.recording import Recording, record, record_part
from trtsub.checks.varied_requests import Hints
from trtsub.child import Died
from trtsub.cpu import Cpu


class Checker:
    def __init__(
        self, worker: Worker, cpu: Cpu, samples: Sequence[Path], hints: Hints, scratch: Path
    ) -> None:
        self._worker, self._cpu = worker, replace(cpu, spin=False)
        self._samples, self._hints, self._scratch = samples, hints, scratch

    def record(self, draft: Draft) -> Recording:
        problem = ""
        for make_up in (True, False) if self._samples else (True,):
            try:
                given = self._samples, self._hints, make_up, self._scratch / "cases"
                return self._worker.run(record, draft, self._cpu, *given)
            except Died as death:
                # A made-up request has brought ONNX Runtime down, which is no fault of an engine.
                problem = f"ONNX Runtime's process ended on a request: {death}."
        return Recording(problem=problem)

    def record_part(self, draft: Draft, whole: Path) -> Recording:
        given = self._hints, whole, self._scratch / "part"
        return self._worker.run(record_part, draft, self._cpu, *given)

    def check(
        self, draft: Draft, segment: SegmentEntry, recording: Recording, form: Form
    ) -> tuple[str, Checked]:
        """What is wrong with the engine, or else "", and what was done to find out."""
        if (file := recording.files.get(segment.name)) is None:
            cause = recording.problem or "No request took the branch that it is in."
            return "", Checked(by=None, note=f"{cause} Give samples that reach it.")
        runs = self._worker.identity().runs_here
        settings = self._worker.settings.for_running if runs else None
        arguments = draft.only(segment), self._cpu, settings, file, form
        found = self._worker.run_plans(check_engine, *arguments)
        if isinstance(found, Outcome):
            return found.failure, Checked(by=None)
        if recording.skipped and found.requests:
            note = (
                f"{recording.skipped} more were left out, to stay within its budget. {found.note}"
            )
            found = found.model_copy(update={"note": note.strip()})
        return "", found


def unrun(check: bool, by_parser: bool, has_plan: bool) -> Checked:
    """For an engine that was not run."""
    if not check:
        return Checked(by=None, note="The check is turned off.")
    why = "This machine cannot run its plan: `trtsub rebuild` on the GPU checks it."
    return Checked(by="parser" if by_parser else None, note=why if has_plan else "It is not built.")
