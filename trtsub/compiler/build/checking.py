"""Has the worker run each plan that will ship, and compare it with ONNX Runtime."""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from trtsub.backends.protocol import Outcome
from trtsub.backends.worker import Worker
from trtsub.backends.worker_handle import Died
from trtsub.bundle.draft import Draft
from trtsub.bundle.manifest import Checked, SegmentEntry
from trtsub.checks.engine_check import check_engine
from trtsub.checks.recording import Recording, record, record_part
from trtsub.checks.varied_requests import Hints
from trtsub.cpu import Cpu

# Recording is about half of a check, which must not take longer than the compile before it.
_SHARE_OF_THE_COMPILE, _LEAST_SECONDS = 0.25, 0.4


class Checker:
    def __init__(
        self,
        worker: Worker,
        cpu: Cpu,
        samples: Sequence[Path],
        hints: Hints,
        scratch: Path,
        started: float,
    ) -> None:
        self._worker, self._cpu = worker, replace(cpu, spin=False)
        self._samples, self._hints, self._scratch = samples, hints, scratch
        self._started, self._seconds = started, 0.0

    def record(self, draft: Draft) -> Recording:
        taken = time.perf_counter() - self._started
        self._seconds = self._seconds or max(_LEAST_SECONDS, _SHARE_OF_THE_COMPILE * taken)
        for hints in self._hints, None:
            try:
                given = self._samples, hints, self._seconds, self._scratch / "cases"
                return self._worker.run(record, draft, self._cpu, *given)
            except Died:
                # A made-up request has brought ONNX Runtime down, which is no fault of an engine.
                continue
        return Recording({})

    def record_part(self, draft: Draft, whole: Path) -> Recording:
        return self._worker.run(record_part, draft, self._cpu, whole, self._scratch / "part")

    def check(
        self,
        draft: Draft,
        segment: SegmentEntry,
        recording: Recording,
        is_exact: bool,
        unrounded: bytes | None = None,
    ) -> tuple[str, Checked]:
        """What is wrong with the engine, or else "", and what was done to find out."""
        found: int | Outcome = 0
        if file := recording.files.get(segment.name):
            settings = self._worker.settings.for_running
            arguments = draft.only(segment), self._cpu, settings, file, is_exact, unrounded
            found = self._worker.run_plans(check_engine, *arguments)
        if isinstance(found, Outcome):
            return found.failure, Checked(by=None)
        if not found:
            note = "No request that the model takes has reached it within its range. Give samples."
            return "", Checked(by=None, note=note)
        note = f"{recording.skipped} more were left out, to save time." if recording.skipped else ""
        return "", Checked(by="engine", requests=found, note=note)


def unrun(check: bool, by_parser: bool, has_plan: bool) -> Checked:
    """For an engine that was not run."""
    if not check:
        return Checked(by=None, note="The check is turned off.")
    why = "This machine cannot run its plan: `trtsub rebuild` on the GPU checks it."
    return Checked(by="parser" if by_parser else None, note=why if has_plan else "It is not built.")
