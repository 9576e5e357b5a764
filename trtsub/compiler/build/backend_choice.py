"""Picks the backend, by trying. A GPU that is present is never skipped quietly."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

import onnx

from trtsub.backends import AUTOMATIC, BACKENDS
from trtsub.backends.protocol import BuildSettings, Job
from trtsub.backends.worker import Worker
from trtsub.errors import CompileError, EngineError, OptionError

_SMALLEST = (
    '<ir_version: 8, opset_import: ["": 17]> g (float[1,4] x) => (float[1,4] y) { y = Relu(x) }'
)


def smallest_model() -> onnx.ModelProto:
    return onnx.parser.parse_model(_SMALLEST)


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
                    check_builder(worker)
                return worker
            except (CompileError, EngineError, OptionError) as error:
                if len([each for each in self._candidates if each.installed()]) == 1 and isinstance(
                    error, OptionError
                ):
                    raise
                problems[worker.backend.name] = str(error)
            worker = next(self._workers, None)
        details = "".join(f"\n  {name}: {problem}" for name, problem in problems.items())
        raise CompileError(f"No backend can build engines here.{details}")

    def _start_each(self) -> Iterator[Worker]:
        for backend in self._candidates:
            if backend.installed():
                yield self.enter_context(Worker(backend, self._settings, self._timeout))


def check_builder(worker: Worker) -> None:
    """Raises if the builder fails whatever the model, so that no node gets the blame."""
    with tempfile.TemporaryDirectory() as folder:
        job = Job(
            model=smallest_model().SerializeToString(),
            folder=Path(folder),
            shapes={"x": ((1, 4), (1, 4), (1, 4))},
            values={},
            plan=Path(folder, "plan"),
        )
        failure = worker.attempt(job).failure
    if failure:
        target = ", ".join(worker.identity().target)
        raise CompileError(
            f"{worker.backend.name} cannot build even one Relu for {target}: {failure}."
        )
