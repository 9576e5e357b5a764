"""Starts, calls and stops the process that hosts a builder."""

import atexit
import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from typing import Any

# Starting a process and loading TensorRT takes longer than a small compile. So a process waits
# for the next compile, but briefly, because it holds memory on the GPU.
_LINGER_SECONDS = 3


class Died(Exception):
    """The worker's process crashed or hung."""


class TimedOut(Died):
    pass


class Process:
    def __init__(self) -> None:
        self.environment = _environment()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-m", "trtsub.backends.worker_process"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ | self.environment,
        )
        self._unanswered = 0

    def send(self, method: str, *arguments: Any) -> None:
        requests: Any = self._child.stdin
        self._unanswered += 1
        with contextlib.suppress(OSError):
            pickle.dump((method, arguments), requests)
            requests.flush()

    def call(self, timeout: float, method: str, *arguments: Any) -> Any:
        replies: Any = self._child.stdout
        expired = threading.Event()

        def expire() -> None:
            expired.set()
            self._child.kill()

        timer = threading.Timer(timeout, expire)
        timer.start()
        try:
            self.send(method, *arguments)
            while self._unanswered:
                reply = pickle.load(replies)
                self._unanswered -= 1
        except (EOFError, pickle.UnpicklingError):
            if expired.is_set():
                raise TimedOut(f"it took over {timeout:g} s, the build_timeout") from None
            raise Died(self._cause_of_death()) from None
        finally:
            timer.cancel()
        if isinstance(reply, Exception):
            raise reply
        return reply

    @property
    def is_idle(self) -> bool:
        return not self._unanswered and self._child.poll() is None

    def stop(self) -> None:
        self._child.kill()
        with contextlib.suppress(OSError), self._log, self._child:
            pass

    def _cause_of_death(self) -> str:
        code = self._child.wait()
        self._log.seek(0)
        last_words = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        how = signal.strsignal(-code) if code < 0 else ": ".join([f"exit code {code}", *last_words])
        return f"it crashed ({how})"


class _Spare:
    """The one process that may be waiting for another compile."""

    def __init__(self) -> None:
        self._held: list[tuple[Process, int]] = []
        self._timer: threading.Timer | None = None
        atexit.register(self.discard)

    def take(self) -> Process | None:
        try:
            process, owner = self._held.pop()
        except IndexError:
            return None
        if owner != os.getpid():
            return None
        if process.is_idle and process.environment == _environment():
            return process
        process.stop()
        return None

    def keep(self, process: Process) -> None:
        self.discard()
        self._held.append((process, os.getpid()))
        self._timer = threading.Timer(_LINGER_SECONDS, self.discard)
        self._timer.daemon = True
        self._timer.start()

    def discard(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if process := self.take():
            process.stop()


spare = _Spare()


def _environment() -> dict[str, str]:
    """The variables that decide what a worker loads, and which GPU it sees."""
    prefixes = ("CUDA_", "NVIDIA_", "LD_", "TRT_")
    chosen = {key: value for key, value in os.environ.items() if key.startswith(prefixes)}
    return chosen | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
