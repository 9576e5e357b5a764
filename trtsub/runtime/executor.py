"""What one request at a time works with, and the bounded pool of those."""

import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from trtsub.backends.protocol import Lane, Runner
from trtsub.errors import RequestError

# A segment's name, and "engine", "cpu" or the cause of its fallback.
Served = tuple[str, str]


class Observer(Protocol):
    def run(self, step: Any, values: list[Any], executor: "Executor") -> None:
        """Runs the step, and watches it."""


class Executor:
    def __init__(self, lane: Lane | None) -> None:
        self.lane = lane
        self.on_device: contextlib.AbstractContextManager[None] = lane or contextlib.nullcontext()
        self.to_host: Callable[[Any], Any] = lane.to_host if lane else lambda value: value
        self.runners: dict[str, Runner] = {}
        self.counts: Counter[Served] = Counter()
        # For the request in flight. Its trail is counted once it has been answered.
        self.trail: list[Served] = []
        self.overrides: Mapping[str, Any] = {}
        self.engines_off = False
        self.observer: Observer | None = None
        # A profiler's hook, called as each phase of a step ends.
        self.lap: Callable[[str], None] | None = None

    def wait(self) -> None:
        if self.lane is not None:
            self.lane.wait()

    def close(self) -> None:
        self.runners.clear()
        if self.lane is not None:
            self.lane.close()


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
        try:
            executor = self._make()
        except BaseException:
            self.give_back(None)
            raise
        self.made.append(executor)
        return executor

    def give_back(self, executor: Executor | None) -> None:
        with self._lock:
            self._lent -= 1
            if executor is not None:
                self._idle.append(executor)
            if self._closed:
                self._changed.notify_all()
            elif self._waiting:
                self._changed.notify()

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
