"""One compile in another process, which ends when this one does."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trtsub.bundle.manifest import Manifest
from trtsub.serving.bundle_cache import BundleCache

# The reply when the options alone are not enough.
NEEDS_A_REQUEST = "it needs a request"
# The reply when the same order may succeed later.
DEVICE_IS_FULL = "the device has too little free memory"
# A fork in the middle of `Popen` keeps one of its pipes open, and `Popen` waits for that to close.
_no_fork = threading.RLock()
# The pipe whose end tells each job that this process has ended.
_lifelines: dict["Job", int] = {}


@dataclass(frozen=True)
class Order:
    model: Path
    digest: str
    bundle: Path
    options: Mapping[str, Any]
    requests: list[dict[str, Any]]
    # Whether the ranges are to come from the requests, and not from the options.
    learns: bool
    # The bundle that has proved too narrow, or does not load.
    had: Manifest | None
    cache: BundleCache | None


class Job:
    def __init__(self, scratch: Path) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        # All that it writes lies in `scratch`, so that nothing remains if it is killed.
        paths = os.pathsep.join(each or os.curdir for each in sys.path if isinstance(each, str))
        with _no_fork:
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", "trtsub.serving.job_process", scratch],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env=os.environ | {"PYTHONPATH": paths, "TMPDIR": str(scratch)},
                start_new_session=True,
            )
            assert self._child.stdin
            _lifelines[self] = self._child.stdin.fileno()

    def run(self, order: Callable[[], Order]) -> str:
        """Returns why it failed, or "". The order is made late, to take in more requests."""
        child = self._child
        assert child.stdin and child.stdout
        try:
            pickle.load(child.stdout)
            child.stdin.write(pickle.dumps(pickle.dumps(order())))
            child.stdin.flush()
            return str(pickle.load(child.stdout))
        except (EOFError, BrokenPipeError):
            code = child.wait()
            self._log.seek(0)
            last_words = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
            return ": ".join([f"its process ended with status {code}", *last_words])

    def close(self) -> None:
        del _lifelines[self]
        self.kill()
        with contextlib.suppress(OSError), self._log, self._child:
            pass

    def kill(self) -> None:
        """With its builder, which is in its group."""
        if self._child.returncode is None:
            with contextlib.suppress(OSError):
                if sys.platform == "win32":
                    self._child.kill()
                else:
                    os.killpg(self._child.pid, signal.SIGKILL)


def _let_go_in_a_fork() -> None:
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
