"""What `verify` found, and how it is shown."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

from trtsub.errors import listing
from trtsub.report.layout import lines_of, plural, table

PASSED, FAILED, NOT_COMPARABLE = "passed", "failed", "not comparable"
# No request reached the engine. One that does, replaces this.
NOT_CHECKED = "not checked"
_SEVERITY = (NOT_CHECKED, NOT_COMPARABLE, PASSED, FAILED)


@dataclass(frozen=True)
class Finding:
    """One output. `ran` is "plan", "onnx" (the engine's source), "cpu", "fallback" or "bundle"."""

    status: str
    error: float | None
    ran: str
    note: str = ""
    # The request that it is from: its file in quotes, or else its position, from 0.
    request: str = ""

    @property
    def severity(self) -> tuple[int, float]:
        return _SEVERITY.index(self.status), self.error or 0.0


@dataclass(frozen=True)
class Verification:
    """Each finding is the worst over the requests."""

    # "plan" if the engines ran, "onnx" if their sources did, and "cpu" if there are none.
    ran: str
    description: str
    tolerance: float
    requests: int
    outputs: dict[str, Finding]
    segments: dict[str, dict[str, Finding]]
    # How many times each engine fell back, and so went unchecked.
    fallbacks: dict[str, int]
    # The outputs that have their own.
    output_tolerances: dict[str, float] = field(default_factory=dict)
    # Whether plans were required, and none ran.
    lacks_plans: bool = False

    @property
    def ok(self) -> bool:
        return not self._has_failed and any(each.status == PASSED for _, _, each in self._rows())

    @property
    def _has_failed(self) -> bool:
        statuses = {finding.status for _, _, finding in self._rows()}
        return self.lacks_plans or bool(statuses & {FAILED, NOT_CHECKED})

    def to_dict(self) -> dict[str, Any]:
        def plain(findings: dict[str, Finding]) -> dict[str, Any]:
            # JSON has no infinity.
            return {
                name: asdict(each) | ({"error": None} if each.error == math.inf else {})
                for name, each in findings.items()
            }

        segments = {name: plain(findings) for name, findings in self.segments.items()}
        return {"ok": self.ok, **asdict(self), "outputs": plain(self.outputs), "segments": segments}

    def __str__(self) -> str:
        rows: list[tuple[str, ...]] = [("Part", "Ran", "Outputs", "Worst error", "Result", "")]
        for part, findings in (*self.segments.items(), ("whole", self.outputs)):
            for status in reversed(_SEVERITY):
                alike = {name: each for name, each in findings.items() if each.status == status}
                if alike:
                    name, worst = max(alike.items(), key=lambda item: item[1].severity)
                    error = "" if worst.error is None else f"{worst.error:.1e}"
                    about = "" if status == PASSED else f"'{name}' {worst.note}"
                    if status in (FAILED, NOT_CHECKED):
                        about += f", on request {worst.request}"
                    elif status == PASSED and worst.note and (worst.error or 0) > self.tolerance:
                        about = f"'{name}' {worst.note}"
                    if status == FAILED and len(alike) > 1:
                        about += f"; also {listing([each for each in alike if each != name], 4)}"
                    rows.append((part, worst.ran, str(len(alike)), error, status, about))
        skipped = sum(each.status == NOT_COMPARABLE for _, _, each in self._rows())
        own = listing(f"{each:g} for '{name}'" for name, each in self.output_tolerances.items())
        word = "Passed" if self.ok else "FAILED" if self._has_failed else "Inconclusive"
        verdict = (
            f"{word}, at a tolerance of {self.tolerance:g}"
            f"{f' ({own})' if self.output_tolerances else ''}, "
            f"on {plural(self.requests, 'request')}."
        )
        if unchecked := {part: 0 for part, _, each in self._rows() if each.status == NOT_CHECKED}:
            verdict += f" No request ran on {listing(unchecked)}."
        if self.lacks_plans:
            verdict += " require_plans is set, but no plan ran."
        if skipped:
            verdict += f" Not comparable: {skipped} of the outputs."
        if partly := [name for name in self.fallbacks if name not in unchecked]:
            verdict += f" Not checked on every request: {listing(partly)}."
        return lines_of([self.description, "", *table(rows, left=(0, 1, 4, 5)), "", verdict])

    def _rows(self) -> list[tuple[str, str, Finding]]:
        parts = (*self.segments.items(), ("whole", self.outputs))
        return [(part, name, each) for part, findings in parts for name, each in findings.items()]
