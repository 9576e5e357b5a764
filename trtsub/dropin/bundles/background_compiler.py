"""Compiles a session's model in another process, one compile at a time for all sessions."""

import functools
import logging
import os
import threading
import time
import warnings
from collections.abc import Callable

from trtsub.bundle.reading import Bundle
from trtsub.dropin.bundles.compile_job import CompileOrder, compile_or_fetch, import_compiler
from trtsub.dropin.engines.background import BackgroundTask
from trtsub.errors import DeviceFullError, FallbackWarning, OptionError

_MOST_COMPILES = 4
# After a full device, the wait before the next try. It doubles each time, up to a limit.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 30, 900
_log = logging.getLogger("trtsub")


class BackgroundCompiler:
    """`order` is called as late as possible, to take in more requests. `deliver` gets each bundle,
    and `fail` the reason why there will be none.
    """

    def __init__(
        self,
        name: str,
        order: Callable[[], CompileOrder],
        deliver: Callable[[Bundle], None],
        fail: Callable[[str], None],
    ) -> None:
        self.task = BackgroundTask()
        self._name, self._order, self._deliver, self._fail = name, order, deliver, fail
        self._compiles, self._pause, self._paused_until = 0, 0.0, 0.0

    @property
    def is_finished(self) -> bool:
        """Whether it will not compile again."""
        is_spent = self.task.is_stopped or self._compiles == _MOST_COMPILES
        return is_spent and not self.task.is_running

    @property
    def may_deliver_soon(self) -> bool:
        """Whether it compiles now, or would if it were asked. After a full device, it pauses."""
        return self.task.is_running or not (
            self.is_finished or time.monotonic() < self._paused_until
        )

    def start(self) -> None:
        if self.may_deliver_soon:
            self.task.start(self._work)

    def pause(self) -> None:
        if not self._pause:
            message = f"{self._name} gets no new engines for now: the device has too little free"
            warnings.warn(f"{message} memory. A later request tries again.", FallbackWarning, 2)
        self._pause = min(2 * self._pause or _FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)
        self._paused_until = time.monotonic() + self._pause

    def _work(self) -> None:
        started = time.monotonic()
        try:
            if bundle := self._compile_in_turn():
                self._deliver(bundle)
                # A bundle for which the device had no room does not count.
                self._compiles += self._paused_until < started
        except DeviceFullError:
            self.pause()
        except Exception as error:
            if not self.task.is_stopped:
                self._fail(f"its compile failed: {error}")

    def _compile_in_turn(self) -> Bundle | None:
        """Compiles when no other model is compiling. None if ranges are needed, and no request has
        come.
        """
        lock = _lock_of(os.getpid())
        while not lock.acquire(timeout=0.1):
            if self.task.is_stopped:
                return None
        try:
            with self.task.child() as (child, scratch):
                _log.info("Compiling %s in another process.", self._name)
                child.call(import_compiler)
                order = self._order()
                while True:
                    try:
                        return Bundle(child.call(compile_or_fetch, order, scratch))
                    except OptionError:
                        if order.requests:
                            raise
                        if not (order := self._order()).requests:
                            return None
        finally:
            lock.release()


@functools.cache
def _lock_of(pid: int) -> threading.Lock:
    """Builds that run together take a service's memory, and spoil each other's timings.

    A fork gets a lock of its own, since the one that it inherits may be held.
    """
    return threading.Lock()
