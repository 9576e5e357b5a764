"""`trtsub.profile`: where a request's time goes, and what each segment computes."""

import contextlib
import importlib
import time
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

import numpy as np

from trtsub.bundle.reading import PathLike
from trtsub.checks.inputs.typical_requests import requests_for
from trtsub.checks.reference.answers import Reference
from trtsub.checks.reference.original import Case
from trtsub.options.readers import whole_number
from trtsub.profiling.profile import Profile, Span
from trtsub.runtime.executor import Executor
from trtsub.runtime.loading import load_for_timing
from trtsub.runtime.program.schedule import Instruction
from trtsub.shapes.ranges.samples import SamplesLike
from trtsub.values import Value

_WARM_UP_RUNS = 2


def profile(
    bundle: PathLike,
    feeds: SamplesLike = None,
    *,
    runs: int = 10,
    values: bool = False,
    **options: Any,
) -> Profile:
    """Runs each feed `runs` times. It takes `load`'s options too."""
    runs = whole_number("runs", runs, least=1)
    timer = _Timer()
    with load_for_timing(bundle, **options) as session:
        opened, cpu = session.core.bundle, session.core.cpu
        requests = list(requests_for(opened.manifest, feeds))
        for feed in requests:
            for _ in range(_WARM_UP_RUNS):
                session.run(None, feed)
            for _ in range(runs):
                with timer.request():
                    session.core.run_watched(feed, timer)
        described = None
        if values:
            watcher = _Watcher(Reference(opened, cpu).cases(requests[0]))
            session.core.run_watched(requests[0], watcher)
            described = watcher.described
    return Profile(opened.manifest.build.backend, timer.spans, described)


class _Timer:
    """Waits for the device after each phase of an instruction, which a normal request does not."""

    def __init__(self) -> None:
        self.spans: list[Span] = []
        self._nvtx = importlib.import_module("nvtx") if find_spec("nvtx") else None
        self._open: list[Span] = []

    def request(self) -> contextlib.AbstractContextManager[Span]:
        return self._span("request")

    def run(self, instruction: Instruction, values: list[Value], executor: Executor) -> None:
        outer = executor.lap

        def lap(phase: str) -> None:
            executor.wait()
            start = span.phases[-1][2] if span.phases else span.start
            span.phases.append((phase, start, time.perf_counter()))

        with self._span(instruction.segment.name) as span:
            executor.lap = lap
            try:
                instruction.run(values, executor)
            finally:
                executor.lap = outer
            span.served = executor.trail[-1][1]

    @contextlib.contextmanager
    def _span(self, name: str) -> Iterator[Span]:
        with self._nvtx.annotate(name, domain="trtsub") if self._nvtx else contextlib.nullcontext():
            span = Span(name, len(self._open), time.perf_counter())
            self.spans.append(span)
            self._open.append(span)
            yield span
            self._open.pop().end = time.perf_counter()


class _Watcher:
    def __init__(self, cases: dict[str, list[Case]]) -> None:
        self.described: dict[str, dict[str, Any]] = {}
        self._cases = cases

    def run(self, instruction: Instruction, values: list[Value], executor: Executor) -> None:
        segment, slots = instruction.segment, instruction.slots
        # In a loop, each shows its last iteration. The reference may have taken another branch.
        expected = self._cases[segment.name][-1].expected if segment.name in self._cases else {}
        instruction.run(values, executor)
        self.described[segment.name] = {
            name: {
                "bundle": _statistics(executor.to_host(values[slots[name]])),
                "reference": _statistics(expected.get(name)),
            }
            for name in segment.outputs
        }


def _statistics(value: Value) -> dict[str, Any] | None:
    if not isinstance(value, np.ndarray) or value.dtype == object:
        return None
    numbers = value.astype(np.float64)
    finite = numbers[np.isfinite(numbers)]
    measures = {"mean": np.mean, "deviation": np.std, "min": np.min, "max": np.max}
    return {
        "shape": list(value.shape),
        **{name: float(of(finite)) if finite.size else None for name, of in measures.items()},  # type: ignore[operator]
        "nan": int(np.isnan(numbers).sum()),
        "inf": int(np.isinf(numbers).sum()),
    }
