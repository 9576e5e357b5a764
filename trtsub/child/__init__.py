"""Calls functions in another process, which ends when this one does."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self, TypeVar

# `trtsub exec` names its folder in this variable. It is meant for the program's own processes.
EXEC_VARIABLE = "TRTSUB_EXEC"
_Result = TypeVar("_Result")
# A fork in the middle of `Popen` keeps one of its pipes open, and `Popen` waits for that to close.
_no_fork = threading.RLock()
# For each child, the pipe whose closing tells it that this process has ended.
_lifelines: dict["Child", int] = {}


class Died(Exception):
    """The child crashed or hung."""


class TimedOut(Died):
    pass


class Child:
    """With `scratch`, it works in the background: at a low priority, with that as its temporary
    folder. If this process is killed, it removes the folder and ends its own children.
    """

    def __init__(self, scratch: Path | None = None) -> None:
        self.environment, self._is_in_background = environment(), scratch is not None
        variables = {name: each for name, each in os.environ.items() if name != EXEC_VARIABLE}
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        with _no_fork:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, *filter(None, [scratch])],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env=variables | self.environment | ({"TMPDIR": str(scratch)} if scratch else {}),
                start_new_session=self._is_in_background,
            )
            assert self._process.stdin and self._process.stdout
            self._requests, self._replies = self._process.stdin, self._process.stdout
            _lifelines[self] = self._requests.fileno()
        self.pid, self._unanswered = self._process.pid, 0

    def send(self, function: Callable[..., object], *arguments: Any) -> None:
        """Starts a call whose result is not needed."""
        # Pickled twice, so that a call which the child cannot read fails there as any other does.
        message = pickle.dumps((function, arguments))
        self._unanswered += 1
        with contextlib.suppress(OSError):
            pickle.dump(message, self._requests)
            self._requests.flush()

    def call(
        self, function: Callable[..., _Result], *arguments: Any, timeout: float | None = None
    ) -> _Result:
        """Raises the function's trtsub.Error or OSError. Any other exception ends the child."""
        expired = threading.Event()

        def expire() -> None:
            expired.set()
            self.kill()

        timer = threading.Timer(timeout or 0, expire)
        if timeout:
            timer.start()
        try:
            self.send(function, *arguments)
            while self._unanswered:
                reply = pickle.load(self._replies)
                self._unanswered -= 1
        except (EOFError, pickle.UnpicklingError):
            if expired.is_set():
                raise TimedOut(f"it took over {timeout:g} s, the build_timeout") from None
            raise Died(self._cause_of_death()) from None
        finally:
            timer.cancel()
        if isinstance(reply, Exception):
            raise reply
        return reply  # type: ignore[no-any-return]

    @property
    def is_idle(self) -> bool:
        return not self._unanswered and self._process.poll() is None

    def kill(self) -> None:
        """Any thread may call this. A call that is under way raises Died."""
        if self._is_in_background and sys.platform != "win32" and self._process.returncode is None:
            with contextlib.suppress(OSError):
                os.killpg(self.pid, signal.SIGKILL)
        self._process.kill()

    def close(self) -> None:
        _lifelines.pop(self, None)
        self.kill()
        with contextlib.suppress(OSError), self._log, self._process:
            pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _cause_of_death(self) -> str:
        code = self._process.wait()
        self._log.seek(0)
        last_words = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        how = signal.strsignal(-code) if code < 0 else ": ".join([f"exit code {code}", *last_words])
        return f"it crashed ({how})"


def environment() -> dict[str, str]:
    """The variables that decide what a child loads, and which GPU it sees."""
    prefixes = ("CUDA_", "NVIDIA_", "LD_", "TRT_")
    chosen = {key: value for key, value in os.environ.items() if key.startswith(prefixes)}
    paths = (each or os.curdir for each in sys.path if isinstance(each, str))
    return chosen | {"PYTHONPATH": os.pathsep.join(paths)}


def _let_go_in_a_fork() -> None:
    """A fork that held the pipes open would keep the children alive after their parent."""
    _no_fork.release()
    # The number stays open, since a file object that this process has inherited still owns it.
    for pipe in _lifelines.values():
        with Path(os.devnull).open("wb") as nothing:
            os.dup2(nothing.fileno(), pipe, inheritable=False)
    _lifelines.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_no_fork.acquire, after_in_parent=_no_fork.release, after_in_child=_let_go_in_a_fork
    )
