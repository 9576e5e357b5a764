"""`record`: writes a model, some of its requests and their ranges, for a compile somewhere else."""

import atexit
import contextlib
import itertools
import json
import os
import re
import shutil
import tempfile
import threading
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from trtsub.child import Child, Died
from trtsub.errors import Error, FallbackWarning, OptionError, RequestError
from trtsub.requests.files import read_npz, write_npz
from trtsub.serving.kept_requests import KeptRequests, Request
from trtsub.serving.model_source import ModelSource
from trtsub.store.files import digest_of, is_as_written, write_stamped

MODEL, OPTIONS, _SAMPLES = "model.onnx", "options.toml", "samples"
_MOST_REQUESTS = 32
_COMMAND = "trtsub exec --record"
# These belong to the machine that compiles, or cannot be written in a file. Nor can a function.
_NOT_RECORDED = "cache_dir", "converters", "device", "samples", "tellers"


class Recorder:
    """One for each model and process. A request is written at once, so a kill loses none."""

    def __init__(self, folder: Path, options: Mapping[str, Any], finishes: bool) -> None:
        self.folder, self._finishes = folder, finishes
        self.options = _recorded(options)
        self._kept, self._written = KeptRequests(_MOST_REQUESTS), set[str]()
        self._lock, self._pid = threading.Lock(), os.getpid()
        self._has_failed = False
        # The samples that the ranges were made from. Forks may add to them too.
        self._finished = _samples_in(folder)
        atexit.register(self.finish)

    def note(self, feed: Request) -> None:
        try:
            if not self._has_failed and self._kept.offer(feed):
                with self._lock:
                    self._write_changes()
        except (Error, OSError, TypeError) as error:
            self._has_failed = True
            _warn(f"Requests are no longer recorded in '{self.folder}'", error)

    def finish(self) -> None:
        is_ours = self._finishes and os.getpid() == self._pid
        if is_ours and _samples_in(self.folder) != self._finished:
            try:
                with Child() as child:
                    child.call(finish_recording, self.folder, self.options)
            except (Died, Error, OSError) as error:
                _warn(f"The ranges in '{self.folder}' get no headroom", error)
            self._finished = _samples_in(self.folder)

    def _write_changes(self) -> None:
        kept = self._kept.by_checksum()
        for key in kept.keys() - self._written:
            write_npz(_sample_path(self.folder, key), kept[key])
        for key in self._written - kept.keys():
            _sample_path(self.folder, key).unlink(missing_ok=True)
        self._written = set(kept)


_recorders: dict[tuple[int, Path, str, Path], Recorder | None] = {}


def recorder_for(
    model: ModelSource, parent: Path, options: Mapping[str, Any], finishes: bool
) -> Recorder | None:
    """Without `finishes`, the ranges are left to `trtsub exec`, which sees all the workers."""
    if (key := (os.getpid(), parent, model.digest, model.data_folder)) not in _recorders:
        try:
            folder = _folder_for(model, parent)
            if not (folder / OPTIONS).exists():
                _write_options(folder, _recorded(options))
            _recorders[key] = Recorder(folder, options, finishes)
        except (Error, OSError) as error:
            _recorders[key] = None
            _warn(f"{model.name} is not recorded", error)
    return _recorders[key]


def finish_recording(folder: Path, options: Mapping[str, Any]) -> None:
    """Cuts the requests of all the workers down to one set, and writes ranges around those."""
    from trtsub.compiler.range_proposals import propose_ranges

    kept, paths = KeptRequests(_MOST_REQUESTS), _samples_in(folder)
    for path in paths:
        # A worker that still runs may have dropped it.
        with contextlib.suppress(RequestError):
            kept.add(read_npz(path))
    wanted = {_sample_path(folder, key): feed for key, feed in kept.by_checksum().items()}
    for path in wanted.keys() - set(paths):
        write_npz(path, wanted[path])
    for path in set(paths) - wanted.keys():
        path.unlink(missing_ok=True)
    needs_ranges = wanted and options.keys().isdisjoint(("dims", "profiles", "shapes"))
    if needs_ranges and (proposed := propose_ranges(folder / MODEL, kept.all(), options)):
        options = {**options, "shapes": proposed}
    _write_options(folder, options)


def _folder_for(model: ModelSource, parent: Path) -> Path:
    """The model's folder. It has the model's name, and a number if another model shares that."""
    from trtsub.graph.loading import digests_of_files, external_files
    from trtsub.graph.model_files import read_model

    data = external_files(read_model(model.content))
    if any(Path(name).is_absolute() or ".." in Path(name).parts for name in data):
        raise OptionError("its external data lies outside its folder")
    stem = re.sub(r"[^\w.-]", "_", Path(model.name).stem)[:100].lstrip(".") or "model"
    parent.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        folder = parent / (stem if number == 1 else f"{stem}-{number}")
        if not folder.exists():
            _copy_model(model, data, folder)
        with contextlib.suppress(Error, OSError):
            if (folder / _SAMPLES).is_dir() and model.has_files(digests_of_files(folder / MODEL)):
                return folder
        if not folder.exists() or digest_of(model.content) != model.digest:
            break
    raise OptionError(f"'{folder}' cannot be made, or the model has changed since it was opened")


def _copy_model(model: ModelSource, data: list[str], folder: Path) -> None:
    """Creates the folder atomically. If another worker creates it first, that copy is kept."""
    with tempfile.TemporaryDirectory(prefix=".", dir=folder.parent) as holder:
        draft, content = Path(holder, "draft"), model.content
        (draft / _SAMPLES).mkdir(parents=True)
        if isinstance(content, bytes):
            (draft / MODEL).write_bytes(content)
        else:
            shutil.copyfile(content, draft / MODEL)
        for name in data:
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(model.data_folder / name, draft / name)
        with contextlib.suppress(OSError):
            draft.rename(folder)


def _recorded(options: Mapping[str, Any]) -> dict[str, Any]:
    return {n: each for n, each in options.items() if n not in _NOT_RECORDED and not callable(each)}


def _write_options(folder: Path, options: Mapping[str, Any]) -> None:
    path = folder / OPTIONS
    if path.exists() and not is_as_written(path, _COMMAND):
        # The user has edited it.
        path = path.with_suffix(".new.toml")
    plain = dict(options)
    if any((folder / _SAMPLES).iterdir()) or not path.exists():
        plain[_SAMPLES] = _SAMPLES
    write_stamped(path, "".join(f"{line}\n" for line in _toml_lines(plain)), _COMMAND)


def _toml_lines(options: Mapping[str, Any]) -> Iterator[str]:
    """Each table comes after the plain keys, with a line for each of its entries."""
    for name, value in sorted(options.items(), key=lambda item: isinstance(item[1], Mapping)):
        try:
            if isinstance(value, Mapping):
                yield from [
                    "",
                    f"[{name}]",
                    *(f"{_toml(k)} = {_toml(v)}" for k, v in value.items()),
                ]
            else:
                yield f"{name} = {_toml(value)}"
        except TypeError:
            yield f"# The session's {name} cannot be written here."


def _toml(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"{{ {', '.join(f'{_toml(k)} = {_toml(v)}' for k, v in value.items())} }}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_toml, value))}]"
    if isinstance(value, float):
        return str(value)
    plain = str(value.absolute()) if isinstance(value, Path) else value
    return json.dumps(plain, ensure_ascii=False).replace("\x7f", "\\u007f")


def _samples_in(folder: Path) -> list[Path]:
    return sorted((folder / _SAMPLES).glob("request-*.npz"))


def _sample_path(folder: Path, checksum: str) -> Path:
    return folder / _SAMPLES / f"request-{checksum}.npz"


def _warn(what: str, error: Exception) -> None:
    warnings.warn(f"{what}: {str(error).rstrip('.')}.", FallbackWarning, stacklevel=3)
