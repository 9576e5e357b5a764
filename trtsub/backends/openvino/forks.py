"""Holds a fork back until OpenVINO's threads sleep.

Its pool is oneTBB's, whose threads spin for a moment after their work, and then take a lock to
retire. A child that is forked in that moment inherits the lock, and hangs on its first load.
"""

import contextlib
import functools
import os
import threading
import time
from pathlib import Path

# Threads that are busy for longer have real work, which a fork cannot wait for.
_MOST_SECONDS = 0.25


@functools.cache
def settle_before_forks() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_wait_for_sleep)


def _wait_for_sleep() -> None:
    deadline = time.monotonic() + _MOST_SECONDS
    while _a_native_thread_is_awake() and time.monotonic() < deadline:
        time.sleep(0.001)


def _a_native_thread_is_awake() -> bool:
    pythons = {str(thread.native_id) for thread in threading.enumerate()}
    for task in Path("/proc/self/task").glob("*"):
        with contextlib.suppress(OSError):  # It has ended since.
            if task.name not in pythons and b"State:\tS" not in (task / "status").read_bytes():
                return True
    return False
