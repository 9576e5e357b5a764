"""Picks the backend, by trying. A GPU that is present is never skipped quietly."""

import contextlib
from collections.abc import Iterator

from trtsub.backends import AUTOMATIC, BACKENDS
from trtsub.backends.protocol import BuildSettings
from trtsub.backends.worker import Worker
from trtsub.errors import CompileError, DeviceFullError, EngineError, OptionError


class BackendChoice(contextlib.ExitStack):
    """Starts the first candidate at once, so that it loads while the model is read."""

    def __init__(self, name: str, settings: BuildSettings, timeout: float) -> None:
        super().__init__()
        self._candidates = AUTOMATIC if name == "auto" else (BACKENDS[name],)
        self._settings, self._timeout = settings, timeout
        self._workers = self._start_each()
        self._first = next(self._workers, None)

    def worker(self) -> Worker:
        problems = {b.name: f"not installed. {b.how_to_install}" for b in self._candidates}
        worker = self._first
        while worker is not None:
            try:
                # Without a GPU, there is no card for the builder to refuse.
                if worker.identity().runs_here:
                    worker.check_machine()
                return worker
            except DeviceFullError:
                # A full GPU is temporary, and the other backend would fail on it too.
                raise
            except (CompileError, EngineError, OptionError) as error:
                if len([each for each in self._candidates if each.installed()]) == 1 and isinstance(
                    error, OptionError
                ):
                    raise
                problems[worker.backend.name] = str(error)
            worker = next(self._workers, None)
        details = "".join(f"\n  {name}: {problem}" for name, problem in problems.items())
        raise CompileError(f"No backend can make engines that work here.{details}")

    def _start_each(self) -> Iterator[Worker]:
        for backend in self._candidates:
            if backend.installed():
                yield self.enter_context(Worker(backend, self._settings, self._timeout))
