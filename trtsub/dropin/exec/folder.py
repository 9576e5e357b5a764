"""The folder through which `trtsub exec` and the processes of its program hear from each other."""

import contextlib
import mmap
import os
import pickle
import uuid
from collections.abc import Iterator, Mapping, MutableSequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trtsub.child import EXEC_VARIABLE
from trtsub.dropin.engines.timings import Times
from trtsub.dropin.model_source import ModelSource
from trtsub.store.files import replacing

_OPTIONS = "options"
_COUNTS_BYTES = 24
# The positions in a tally of the requests that engines answered, of those that they would have been
# too slow for, and of the others.
SERVED, TOO_SLOW, UNSERVED = range(3)


@dataclass(frozen=True)
class ModelUse:
    """What one process knows of one model."""

    name: str
    digest: str
    # None for a model that was given as bytes.
    path: Path | None
    # The folder that has its report.
    report: Path | None = None
    # The folder that it is recorded in, and the options that go there.
    recording: tuple[Path, Mapping[str, Any]] | None = None
    # The mean of the requests that were timed on both sides.
    times: Times | None = None


class Tally:
    """Under `exec`, `counts` is a mapped file, so it is true however the process ends."""

    def __init__(self, use: ModelUse, folder: Path | None) -> None:
        self.counts: MutableSequence[int] | memoryview = [0, 0, 0]
        self._use, self._file = use, folder and folder / f"{uuid.uuid4().hex}.use"
        if self._file:
            with contextlib.suppress(OSError), self._file.with_suffix(".counts").open("w+b") as out:
                out.truncate(_COUNTS_BYTES)
                self.counts = memoryview(mmap.mmap(out.fileno(), _COUNTS_BYTES)).cast("q")
            self.note()

    def note(self, **facts: Any) -> None:
        self._use = replace(self._use, **facts)
        if self._file:
            with contextlib.suppress(OSError), replacing(self._file) as draft:
                draft.write_bytes(pickle.dumps(self._use))


_tallies: dict[tuple[int, ModelUse], Tally] = {}


def current() -> Path | None:
    """The folder of the `exec` that this process runs under."""
    return Path(os.environ[EXEC_VARIABLE]) if os.environ.get(EXEC_VARIABLE) else None


def tally_for(model: ModelSource) -> Tally:
    use = ModelUse(
        model.name, model.digest, model.content if isinstance(model.content, Path) else None
    )
    if not (folder := current()):
        return Tally(use, None)
    if (key := (os.getpid(), use)) not in _tallies:
        _tallies[key] = Tally(use, folder)
    return _tallies[key]


def uses_in(folder: Path) -> Iterator[tuple[ModelUse, list[int]]]:
    for path in sorted(folder.glob("[!.]*.use"), key=lambda each: each.stat().st_mtime):
        counts = memoryview(path.with_suffix(".counts").read_bytes()).cast("q")
        yield pickle.loads(path.read_bytes()), list(counts)


def write_options(folder: Path, options: Mapping[str, Any]) -> None:
    (folder / _OPTIONS).write_bytes(pickle.dumps(options))


def read_options(folder: Path) -> dict[str, Any]:
    return dict(pickle.loads((folder / _OPTIONS).read_bytes()))
