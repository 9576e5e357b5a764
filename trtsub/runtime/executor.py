"""What one request at a time works with."""

import threading
from _thread import LockType as Claim
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Protocol

from trtsub.backends.host_lane import HostLane
from trtsub.backends.runtime_protocol import Lane, Runner, Wiring
from trtsub.errors import EngineError
from trtsub.values import Value

__all__ = ["Claim", "Executor", "NoEngines", "Served", "Watcher"]

# A segment's name; "engine", "cpu" or the cause of its fallback; and the engine's profile, or "".
Served = tuple[str, str, str]


class Watcher(Protocol):
    def run(self, instruction: Any, values: list[Value], executor: "Executor") -> None:
        """Runs the instruction, and watches it."""


class Executor:
    def __init__(self, lane: Lane) -> None:
        self.lane = lane
        self.to_host, self.wait = lane.to_host, lane.wait
        self.runners: dict[str, Runner] = {}
        # Where driven loops keep their state.
        self.stores: dict[Hashable, Any] = {}
        self.counts: Counter[Served] = Counter()
        self.seconds: dict[str, float] = defaultdict(float)
        # Where the request in flight adds its time. A warmup's goes elsewhere.
        self.clock: dict[str, float] = self.seconds
        self.claim = threading.Lock()
        # For the latest request. Its trail is counted once it has been answered.
        self.trail: list[Served] = []
        self.overrides: Mapping[str, Value] = {}
        self.engines_off = self.has_failed = False
        # Whether a decoder's cache may stay in the engine's memory after it.
        self.in_sequence = False
        # How many of the last tokens need their logits, or 0 for all.
        self.logits_to_keep = 0
        self.watcher: Watcher | None = None
        # A profiler's hook, called as each phase of an instruction ends.
        self.lap: Callable[[str], None] | None = None

    def close(self) -> None:
        self.runners.clear()
        self.lane.close()
        # Its counts outlive the session's close, and must not keep the backend alive.
        del self.lane, self.to_host, self.wait


class NoEngines(HostLane):
    def runner(self, engine: Any, wiring: Wiring) -> Runner:
        raise EngineError("There is no device to run engines on.")
