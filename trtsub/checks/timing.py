"""Times one engine against its original nodes on the CPU. It runs in the worker."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from trtsub.backends.cpu import Cpu
from trtsub.backends.runtime_protocol import RunSettings
from trtsub.bundle.draft import Draft
from trtsub.checks.draft_sessions import open_draft
from trtsub.errors import BundleError, RequestError
from trtsub.runtime.session import Session
from trtsub.values import Value

_ROUNDS, _ROUND_TIME_SECONDS, _MOST_RUNS_A_ROUND_TIME = 3, 0.03, 50


def time_engine(
    draft: Draft, cpu: Cpu, settings: RunSettings, feed: Mapping[str, Value]
) -> tuple[float, float] | None:
    """The engine's seconds and the CPU's. None if the CPU cannot run the nodes on this feed."""
    # As a service runs by default, once the kernels for this shape have been compiled.
    settings = replace(settings, specialization="eager")
    try:
        with Session(draft, cpu, lambda: None, "silent", 1) as original:
            original.run(None, feed)
            with open_draft(draft, cpu, settings) as engine:
                contenders = [partial(each.run, None, feed) for each in (engine, original)]
                round_times = [list(map(_round_time, contenders)) for _ in range(_ROUNDS)]
    except (BundleError, RequestError):
        return None
    ours, theirs = map(min, zip(*round_times, strict=True))
    return ours, theirs


def _round_time(action: Callable[[], object]) -> float:
    """The median of a few runs, after one that warms the caches up."""
    action()
    times: list[float] = []
    while sum(times) < _ROUND_TIME_SECONDS and len(times) < _MOST_RUNS_A_ROUND_TIME:
        started = time.perf_counter()
        action()
        times.append(time.perf_counter() - started)
    return statistics.median(times)
