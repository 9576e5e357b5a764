"""Work beside the requests: a thread that can be stopped, with the child process that it uses."""

import contextlib
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from trtsub.child import Child, Died


class BackgroundTask:
    """Runs one function at a time on a thread of its own."""

    def __init__(self) -> None:
        self.is_stopped = False
        # The garbage collector may call `stop` on a thread that holds it.
        self._lock = threading.RLock()
        self._thread: threading.Thread | None = None
        self._children: set[Child] = set()
        # Not `Thread.join`: once Ctrl-C has interrupted that, Python takes the thread for ended.
        self._done = threading.Event()
        self._done.set()

    @property
    def is_running(self) -> bool:
        return not self._done.is_set()

    def start(self, work: Callable[[], None]) -> None:
        """Does nothing while earlier work runs, or after `stop`."""
        done = threading.Event()

        def run() -> None:
            try:
                work()
            finally:
                done.set()

        # No thread starts while Python exits, and the request must not fail for that.
        with self._lock, contextlib.suppress(RuntimeError):
            if not (self.is_running or self.is_stopped):
                self._thread = threading.Thread(target=run, name="trtsub", daemon=True)
                self._thread.start()
                self._done = done

    @contextlib.contextmanager
    def child(self) -> Iterator[tuple[Child, Path]]:
        """With a private folder, which the child removes even if this process is killed."""
        with contextlib.ExitStack() as held:
            with self._lock:
                if self.is_stopped:
                    raise Died("the session was closed")
                scratch = tempfile.TemporaryDirectory(prefix="trtsub-", ignore_cleanup_errors=True)
                folder = Path(held.enter_context(scratch))
                self._children.add(child := held.enter_context(Child(folder)))
                held.callback(self._children.discard, child)
            yield child, folder

    def wait(self, timeout: float | None = None) -> None:
        if self._thread is not threading.current_thread():
            with self._lock:
                done = self._done
            done.wait(timeout)

    def stop(self) -> None:
        """Kills its child processes and refuses further work, without waiting for the thread."""
        with self._lock:
            self.is_stopped = True
            for child in list(self._children):
                child.kill()
