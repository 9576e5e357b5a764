"""The bounded pool of executors.

A request holds a plain lock, its claim, and its executor is free once that is released. Nothing has
to be given back, so a KeyboardInterrupt or an alarm cannot lose one.
"""

import contextlib
import queue
import threading
from collections.abc import Callable

from trtsub.errors import RequestError
from trtsub.runtime.executor import Claim, Executor

# A waiting request looks again this often, since an interrupted one does not call `notify`.
_LOOK_AGAIN_SECONDS = 0.05


class Pool:
    """Lends an executor to each request in flight, and makes executors as they are needed."""

    def __init__(self, make: Callable[[], Executor], most: int) -> None:
        self.most = most
        self.made: list[Executor] = []
        self._make = make
        self._waiting: list[Claim] = []
        self._closed = False
        self._lock = threading.Lock()
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()

    def take(self, claim: Claim) -> Executor:
        with self._lock:
            if self._closed:
                raise RequestError("The session is closed.")
            if not self._waiting and (executor := self._lend(claim)):
                return executor
            self._waiting.append(claim)
        while True:
            with self._lock:
                if executor := self._lend(claim):
                    self._waiting = [c for c in self._waiting if c is not claim and c.locked()]
                    return executor
            self._doze()

    def take_idle(self, claim: Claim) -> list[Executor]:
        """Takes every executor that is free or can still be made, without waiting for others."""
        with self._lock:
            return [] if self._closed else list(iter(lambda: self._lend(claim), None))

    def notify(self) -> None:
        """Wakes the requests that wait for an executor, after one has been released."""
        if self._waiting or self._closed:
            self._bell.put(None)

    def drain(self) -> list[Executor]:
        """Refuses new requests, and waits for those that had arrived. Returns the executors."""
        self._closed = True
        while True:
            with self._lock:
                if not any(c.locked() for c in (*self._waiting, *(e.claim for e in self.made))):
                    return self.made
            self._doze()

    def _lend(self, claim: Claim) -> Executor | None:
        """Picks a free executor. One whose engines have failed, as for lack of memory,
        comes last.
        """
        chosen = None
        for executor in self.made:
            if not executor.claim.locked():
                if not executor.has_failed:
                    chosen = executor
                    break
                chosen = chosen or executor
        if chosen is None and len(self.made) < self.most:
            self.made.append(chosen := self._make())
        if chosen is not None:
            chosen.claim = claim
        return chosen

    def _doze(self) -> None:
        with contextlib.suppress(queue.Empty):
            self._bell.get(timeout=_LOOK_AGAIN_SECONDS)
