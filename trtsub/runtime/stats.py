"""Adds up what each executor has counted."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from trtsub.bundle.manifest import ProgramEntry
from trtsub.runtime.executor import Executor, Served
from trtsub.runtime.fallbacks import CAUSES, Fallbacks
from trtsub.runtime.sequence.kv_cache import TURN


@dataclass(frozen=True)
class Counts:
    """Those of one session. It keeps no engine alive once that is closed, so it may outlive it."""

    program: ProgramEntry
    executors: Sequence[Executor]
    fallbacks: Fallbacks

    def stats(self) -> dict[str, dict[str, Any]]:
        counts: Counter[Served] = Counter()
        seconds: dict[str, float] = defaultdict(float)
        for executor in list(self.executors):
            counts.update(dict.copy(executor.counts))
            for name, each in dict.copy(executor.seconds).items():
                seconds[name] += each
        stats = {}
        for segment in self.program.walk():
            name, labels = segment.name, segment.engine.profiles if segment.engine else ()
            # A later turn shares the prompt's profile in an engine that keeps the cache.
            has_turns = segment.engine and segment.engine.cache and "prompt" in labels
            causes = {cause: counts[name, cause, ""] for cause in CAUSES if counts[name, cause, ""]}
            profiles = {label: counts[name, "engine", label] for label in labels}
            profiles |= {TURN: counts[name, "engine", TURN]} if has_turns else {}
            stats[name] = {
                "kind": segment.kind,
                "engine_runs": counts[name, "engine", ""] + sum(profiles.values()),
                "cpu_runs": counts[name, "cpu", ""] + sum(causes.values()),
                "seconds": seconds[name],
                "fallbacks": causes,
                "missed": self.fallbacks.misses(name),
            } | ({"profiles": profiles} if profiles else {})
        return stats
