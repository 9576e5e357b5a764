"""Keeps a builder's process for a moment, in case another compile follows."""

import atexit
import os
import threading

from trtsub.child import Child, environment

# Starting a process and loading its libraries takes 0.9 s, and a small compile then only 0.1 s.
# So a process waits for the next compile, but briefly, because it holds memory on the GPU.
_LINGER_SECONDS = 3


class _Spare:
    """The one process that may be waiting for another compile."""

    def __init__(self) -> None:
        self._held: list[tuple[Child, int]] = []
        self._timer: threading.Timer | None = None
        atexit.register(self.discard)

    def take(self) -> Child | None:
        try:
            process, owner = self._held.pop()
        except IndexError:
            return None
        if owner != os.getpid():
            return None
        if process.is_idle and process.environment == environment():
            return process
        process.close()
        return None

    def keep(self, process: Child) -> None:
        self.discard()
        self._held.append((process, os.getpid()))
        self._timer = threading.Timer(_LINGER_SECONDS, self.discard)
        self._timer.daemon = True
        self._timer.start()

    def discard(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if process := self.take():
            process.close()


spare = _Spare()
