"""The counts of `stats()` for Prometheus, from the `prometheus` extra."""

import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from trtsub.errors import OptionError
from trtsub.runtime.fallbacks import CAUSES

try:
    from prometheus_client import registry
    from prometheus_client.core import CounterMetricFamily
except ImportError as error:
    raise ImportError(
        "trtsub.serving.metrics needs prometheus_client. Install trtsub's `prometheus` extra."
    ) from error

# Each counter's help, and the labels that follow the session and the segment.
_COUNTERS: dict[str, tuple[str, list[str]]] = {
    "engine_runs": ("Runs of a segment that its engine served.", []),
    "cpu_runs": ("Runs of a segment that the CPU served, fallbacks included.", []),
    "fallbacks": ("Runs of an engine's segment that fell back to the CPU.", ["cause"]),
    "profile_runs": ("Runs of an engine in one optimization profile.", ["profile"]),
    "compared": ("Requests whose answers were compared with the caller's own session's.", []),
    "beyond_tolerance": ("Compared requests whose error was beyond the tolerance.", []),
    "segment_seconds": ("Time that requests spent in a segment, on the host's clock.", []),
}
# A counter, then the values of its labels.
_Series = tuple[str, ...]


class _Counts(Protocol):
    def stats(self) -> dict[str, dict[str, Any]]: ...


class _Session(Protocol):
    @property
    def stats_source(self) -> _Counts: ...


@dataclass
class _Added:
    name: str
    session: weakref.ref[_Session]
    # They outlive the session, so that its last requests are counted too.
    counts: _Counts
    # How much of each series is in the totals already.
    counted: dict[_Series, float]


class Collector(registry.Collector):
    """Register one, and add any number of sessions to it. It keeps none of them alive."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._added: list[_Added] = []
        self._totals: dict[_Series, float] = defaultdict(float)

    def add(self, name: str, session: _Session) -> None:
        """Sessions of one name add up, so one that replaces another continues its counters."""
        if not (isinstance(name, str) and name and hasattr(session, "stats_source")):
            raise OptionError(
                "add takes a name, then a session from trtsub.load or trtsub.InferenceSession. "
                f"Got {name!r} and {type(session).__name__}."
            )
        with self._lock:
            known = next((each.name for each in self._added if each.session() is session), None)
            if known is None:
                self._catch_up()
                self._added.append(
                    _Added(name, weakref.ref(session), session.stats_source, defaultdict(float))
                )
        if known not in (None, name):
            raise OptionError(f"This session has been added already, as '{known}'.")

    def collect(self) -> list[CounterMetricFamily]:
        families = {
            counter: CounterMetricFamily(
                f"trtsub_{counter}", about, labels=["session", "segment", *labels]
            )
            for counter, (about, labels) in _COUNTERS.items()
        }
        with self._lock:
            self._catch_up()
            for (counter, *labels), total in self._totals.items():
                families[counter].add_metric(labels, total)
        return list(families.values())

    def _catch_up(self) -> None:
        alive = [each for each in self._added if each.session() is not None]
        for each in self._added:
            for series, value in _series(each.name, each.counts.stats()):
                # A warmup's seconds show in `stats()` while it runs, and are then taken back.
                self._totals[series] += max(0, value - each.counted[series])
                each.counted[series] = max(value, each.counted[series])
        self._added = alive


def _series(name: str, stats: Mapping[str, Mapping[str, Any]]) -> Iterator[tuple[_Series, float]]:
    for segment, counts in stats.items():
        yield ("cpu_runs", name, segment), counts["cpu_runs"]
        # An InferenceSession does not time ONNX Runtime, and 0 would pass for a measurement.
        if counts["seconds"]:
            yield ("segment_seconds", name, segment), counts["seconds"]
        if "compared" in counts:
            for counter in "compared", "beyond_tolerance":
                yield (counter, name, segment), counts[counter]
            for cause, runs in counts["fallbacks"].items():
                yield ("fallbacks", name, segment, cause), runs
        if counts["kind"] == "engine":
            yield ("engine_runs", name, segment), counts["engine_runs"]
            # Prometheus sees the first fallback as an increase only if it has seen a 0 before.
            for cause in CAUSES:
                yield ("fallbacks", name, segment, cause), counts["fallbacks"].get(cause, 0)
            for profile, runs in counts.get("profiles", {}).items():
                yield ("profile_runs", name, segment, profile), runs
