"""What one request at a time works with, and the bounded pool of those."""

import threading
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from trtsub.backends.protocol import HostLane, Lane, Runner, Wiring
from trtsub.errors import EngineError, RequestError

# A segment's name, and "engine", "cpu" or the cause of its fallback.
Served = tuple[str, str]


class Watcher(Protocol):
    def run(self, step: Any, values: list[Any], executor: "Executor") -> None:
        """Runs the step, and watches it."""


class Executor:
    def __init__(self, lane: Lane) -> None:
        self.lane = lane
        self.to_host, self.wait = lane.to_host, lane.wait
        self.runners: dict[str, Runner] = {}
        self.counts: Counter[Served] = Counter()
        # For the request in flight. Its trail is counted once it has been answered.
        self.trail: list[Served] = []
        self.overrides: Mapping[str, Any] = {}
        self.engines_off = False
        self.watcher: Watcher | None = None
        # A profiler's hook, called as each phase of a step ends.
        self.lap: Callable[[str], None] | None = None

    def close(self) -> None:
        self.runners.clear()
        self.lane.close()


class NoEngines(HostLane):
    def runner(self, engine: Any, wiring: Wiring) -> Runner:
        raise EngineError("There is no device to run engines on.")


class Pool:
    """Executors are made as they are needed. The lock is held only to hand one over."""

    def __init__(self, make: Callable[[], Executor], most: int) -> None:
        self.most = most
        self.made: list[Executor] = []
        self._make = make
        self._idle: list[Executor] = []
        self._lent = self._waiting = 0
        self._closed = False
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)

    def take(self) -> Executor:
        with self._lock:
            if self._closed:
                raise RequestError("The session is closed.")
            while self._lent >= self.most:
                self._wait()
            self._lent += 1
            if self._idle:
                return self._idle.pop()
        executor = self._make()
        self.made.append(executor)
        return executor

    def give_back(self, executor: Executor) -> None:
        with self._lock:
            self._lent -= 1
            self._idle.append(executor)
            if self._closed:
                self._changed.notify_all()
            elif self._waiting:
                self._changed.notify()

    def take_idle(self) -> list[Executor]:
        """As many as there is room for, without waiting."""
        with self._lock:
            room = 0 if self._closed else self.most - self._lent
            self._lent += room
            taken, self._idle = self._idle[::-1], []
        new = [self._make() for _ in range(room - len(taken))]
        self.made.extend(new)
        return taken + new

    def drain(self) -> list[Executor]:
        """Refuses new requests, and waits for those that had arrived. Returns the executors."""
        with self._lock:
            self._closed = True
            self._changed.wait_for(lambda: not (self._lent or self._waiting))
            idle, self._idle = self._idle, []
            return idle

    def _wait(self) -> None:
        self._waiting += 1
        try:
            self._changed.wait()
        finally:
            self._waiting -= 1
