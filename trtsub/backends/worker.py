"""A builder in a process of its own, so that its crashes, hangs and noise stay there."""

import atexit
import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from typing import Any, Self, TypeVar

from trtsub.backends.protocol import Backend, BuildSettings, Identity, Job, Outcome
from trtsub.errors import CompileError

# Starting a process and loading TensorRT takes longer than a small compile. So a process waits
# for the next compile, but briefly, because it holds memory on the GPU.
_LINGER_SECONDS = 3
_STARTUP_SECONDS = 120
_Result = TypeVar("_Result")


class Died(Exception):
    """The worker's process crashed or hung."""


class _TimedOut(Died):
    pass


class _Process:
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
                raise _TimedOut(f"it took over {timeout:g} s, the build_timeout") from None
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
        self._held: list[tuple[_Process, int]] = []
        self._timer: threading.Timer | None = None
        atexit.register(self.discard)

    def take(self) -> _Process | None:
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

    def keep(self, process: _Process) -> None:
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


_spare = _Spare()


class Worker:
    """A Builder. A crash or a hang is a failed attempt, and the next gets a new process."""

    def __init__(self, backend: Backend, settings: BuildSettings, timeout: float) -> None:
        self.backend, self.settings = backend, settings
        self._timeout = timeout
        self._identity: Identity | None = None
        self._supported: dict[str, bool] = {}
        self._process: _Process | None = _spare.take() or _Process()
        self._is_open = False
        # The library loads while the caller reads the model.
        self._process.send("open", backend, settings)

    def identity(self) -> Identity:
        if self._identity is None:
            self._opened()
        assert self._identity is not None
        return self._identity

    def supports(self, op: str) -> bool:
        if op not in self._supported:
            try:
                self._supported[op] = self._call(_STARTUP_SECONDS, "supports", op)
            except Died:
                # The parser will be asked about the node itself.
                return True
        return self._supported[op]

    def attempt(self, job: Job) -> Outcome:
        try:
            return self._twice_if_it_crashes("attempt", job)  # type: ignore[no-any-return]
        except Died as death:
            return Outcome(str(death), parsed=job.plan is not None, may_pass=True)

    def run(self, function: Callable[..., _Result], *arguments: Any) -> _Result:
        """Calls a module's function in the worker's process."""
        return self._twice_if_it_crashes("run", function, *arguments)  # type: ignore[no-any-return]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        process, self._process = self._process, None
        if process is not None and process.is_idle and not self.settings.plugin_libraries:
            _spare.keep(process)
        elif process is not None:
            process.stop()

    def _twice_if_it_crashes(self, method: str, *arguments: Any) -> Any:
        """What earlier jobs left in a process may have been the cause."""
        try:
            return self._call(self._timeout, method, *arguments)
        except _TimedOut:
            raise
        except Died:
            return self._call(self._timeout, method, *arguments)

    def _call(self, timeout: float, method: str, *arguments: Any) -> Any:
        process = self._opened()
        try:
            return process.call(timeout, method, *arguments)
        except Died:
            process.stop()
            self._process, self._is_open = None, False
            raise

    def _opened(self) -> _Process:
        self._process = process = self._process or _Process()
        if not self._is_open:
            try:
                self._identity = process.call(_STARTUP_SECONDS, "open", self.backend, self.settings)
            except Died as death:
                raise CompileError(f"{self.backend.name} does not start: {death}.") from None
            self._is_open = True
        return process


def _environment() -> dict[str, str]:
    """The variables that decide what a worker loads, and which GPU it sees."""
    prefixes = ("CUDA_", "NVIDIA_", "LD_", "TRT_")
    chosen = {key: value for key, value in os.environ.items() if key.startswith(prefixes)}
    return chosen | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
