"""What the profiler recorded: as a table, as JSON, and as a Chrome trace."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from trtsub.bundle.reading import PathLike
from trtsub.options.readers import path_of
from trtsub.report.layout import lines_of, plural, share, table
from trtsub.store.files import replacing


@dataclass
class Span:
    """A request, at depth 0, or one run of a segment."""

    name: str
    depth: int
    start: float
    end: float = 0.0
    served: str = ""
    # Each is "transfer" or "compute", with its start and end.
    phases: list[tuple[str, float, float]] = field(default_factory=list)

    def seconds(self, phase: str) -> float:
        return sum(end - start for name, start, end in self.phases if name == phase)

    @property
    def served_by(self) -> str:
        return self.served if self.served in ("engine", "cpu") else f"fallback ({self.served})"


class Profile:
    def __init__(self, backend: str, spans: list[Span], values: dict[str, Any] | None) -> None:
        self._backend, self._spans, self._values = backend, spans, values

    def to_dict(self) -> dict[str, Any]:
        """Times are means for one request. A segment that drives bodies includes their time."""
        requests = [span for span in self._spans if not span.depth]
        segments = defaultdict(list)
        for span in self._spans:
            if span.depth:
                segments[span.name, span.served_by].append(span)
        to_ms = 1e3 / len(requests)
        return {
            "backend": self._backend,
            "requests": len(requests),
            "total_ms": sum(span.end - span.start for span in requests) * to_ms,
            "steps": [
                {
                    "name": name,
                    "depth": spans[0].depth - 1,
                    "served_by": served_by,
                    "runs": len(spans),
                    "total_ms": sum(span.end - span.start for span in spans) * to_ms,
                    "transfer_ms": sum(span.seconds("transfer") for span in spans) * to_ms,
                    "compute_ms": sum(span.seconds("compute") for span in spans) * to_ms,
                }
                for (name, served_by), spans in segments.items()
            ],
            "values": self._values,
        }

    def save_trace(self, path: PathLike) -> None:
        """Writes a Chrome trace, which Perfetto opens."""
        origin = self._spans[0].start

        def event(name: str, category: str, start: float, end: float) -> dict[str, Any]:
            times = {"ts": (start - origin) * 1e6, "dur": (end - start) * 1e6}
            return {"name": name, "cat": category, "ph": "X", "pid": 1, "tid": 1, **times}

        events = []
        for span in self._spans:
            category = span.served_by if span.depth else "request"
            events.append(event(span.name, category, span.start, span.end))
            events += [event(phase, category, *times) for phase, *times in span.phases]
        with replacing(path_of("path", path)) as draft:
            draft.write_text(json.dumps({"traceEvents": events}))

    def __str__(self) -> str:
        found = self.to_dict()
        rows = [
            (
                "  " * segment["depth"] + segment["name"],
                segment["served_by"].replace("engine", f"{self._backend} engine"),
                segment["runs"],
                *(f"{segment[f'{part}_ms']:.3f}" for part in ("transfer", "compute", "total")),
                share(segment["total_ms"] / found["total_ms"]),
            )
            for segment in found["steps"]
        ]
        header = "Segment", "Served by", "Runs", "Transfer ms", "Compute ms", "Total ms", "Share"
        title = (
            f"{found['total_ms']:.3f} ms a request, the mean of {plural(found['requests'], 'run')}."
        )
        return lines_of([title, "", *table([header, *rows], left=(0, 1)), *self._value_lines()])

    def _value_lines(self) -> list[str]:
        if self._values is None:
            return []
        rows = [
            (*((segment, name) if side == "bundle" else ("", "")), side, *_cells(described))
            for segment, outputs in self._values.items()
            for name, sides in outputs.items()
            for side, described in sides.items()
        ]
        header = "Segment", "Output", "", "Shape", "Mean", "Deviation", "Min", "Max", "NaN", "Inf"
        return ["", *table([header, *rows], left=(0, 1, 2, 3))]


def _cells(described: dict[str, Any] | None) -> list[str]:
    if described is None:
        return ["not numbers", *[""] * 6]
    return [
        f"{each:.5g}" if isinstance(each, float) else "" if each is None else str(each)
        for each in described.values()
    ]
