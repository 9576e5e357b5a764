"""`record`: writes a model, some of its requests and their ranges, for a compile somewhere else."""

import atexit
import json
import os
import threading
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from trtsub.child import Child, Died
from trtsub.dropin.bundles.recording_folder import (
    DRAFT,
    MODEL,
    SAMPLES,
    folder_for,
    locked,
    remove_draft,
)
from trtsub.dropin.kept_requests import Outline, Request, Selection, ToHost, checksum
from trtsub.dropin.model_source import ModelSource
from trtsub.errors import Error, FallbackWarning
from trtsub.requests.files import read_npz, write_npz
from trtsub.store.files import is_as_written, write_stamped

OPTIONS = "options.toml"
_MOST_REQUESTS = 32
_COMMAND = "trtsub exec --record"
# These belong to the machine that compiles, or cannot be written in a file. Nor can a function.
_NOT_RECORDED = "cache_dir", "converters", "device", "samples", "tellers"


class Recorder:
    """One for each model and process. A request is written at once, so a kill loses none.

    The bound holds for the folder, however many workers come and go.
    """

    def __init__(self, folder: Path, options: Mapping[str, Any], finishes: bool) -> None:
        self.folder, self._finishes = folder, finishes
        self.options = _recorded(options)
        # With one seed, every worker would draw the same of its requests.
        self._selection = Selection(_MOST_REQUESTS, seed=os.getpid())
        self._lock, self._pid = threading.Lock(), os.getpid()
        self._has_failed = False
        # The samples that the ranges were made from. Forks may add to them too.
        self._finished = _samples_in(folder)
        atexit.register(self.finish)

    def note(self, feed: Request, to_host: ToHost) -> None:
        try:
            if not self._has_failed and self._selection.wants(outline := Outline.of(feed)):
                key = checksum(on_host := to_host(feed))
                with self._lock, locked(self.folder):
                    self._write(key, on_host, outline)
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

    def _write(self, key: str, feed: Request, outline: Outline) -> None:
        folder, selection = self.folder, self._selection
        remove_draft(folder)
        found, known = _samples_in(folder), selection.kept
        # Other workers have written and dropped requests too.
        selection.kept = {
            k: known.get(k) or Outline.of(read_npz(path)) for k, path in found.items()
        }
        selection.add(key, outline)
        if key not in found:
            (folder / DRAFT).mkdir()
            write_npz(draft := folder / DRAFT / "request.npz", feed)
            draft.chmod(0o600)
        for dropped in found.keys() - selection.kept.keys():
            found[dropped].unlink()
        if key not in found:
            draft.replace(folder / SAMPLES / f"request-{key}.npz")
            remove_draft(folder)


_recorders: dict[tuple[int, Path, str, Path], Recorder | None] = {}


def recorder_for(
    model: ModelSource, parent: Path, options: Mapping[str, Any], finishes: bool
) -> Recorder | None:
    """Without `finishes`, the ranges are left to `trtsub exec`, which sees all the workers."""
    if (key := (os.getpid(), parent, model.digest, model.data_folder)) not in _recorders:
        try:
            folder = folder_for(model, parent, [e.folder for e in _recorders.values() if e])
            if not (folder / OPTIONS).exists():
                _write_options(folder, _recorded(options))
            _recorders[key] = Recorder(folder, options, finishes)
        except (Error, OSError) as error:
            _recorders[key] = None
            _warn(f"{model.name} is not recorded", error)
    return _recorders[key]


def finish_recording(folder: Path, options: Mapping[str, Any]) -> None:
    """Writes the options, with ranges around the requests of all the workers."""
    from trtsub.compiler.range_proposals import has_a_cache, propose_ranges

    with locked(folder):
        remove_draft(folder)
        requests = list(map(read_npz, _samples_in(folder).values()))
    if "context" in options and not has_a_cache(folder / MODEL, options):
        options = {name: each for name, each in options.items() if name != "context"}
    needs_ranges = requests and options.keys().isdisjoint(("dims", "profiles", "shapes"))
    if needs_ranges and (proposed := propose_ranges(folder / MODEL, requests, options)):
        options = {**options, "shapes": proposed}
    _write_options(folder, options)


def _recorded(options: Mapping[str, Any]) -> dict[str, Any]:
    return {n: each for n, each in options.items() if n not in _NOT_RECORDED and not callable(each)}


def _write_options(folder: Path, options: Mapping[str, Any]) -> None:
    path = folder / OPTIONS
    if path.exists() and not is_as_written(path, _COMMAND):
        # The user has edited it.
        path = path.with_suffix(".new.toml")
    plain = dict(options)
    if any((folder / SAMPLES).iterdir()) or not path.exists():
        plain[SAMPLES] = SAMPLES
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


def _samples_in(folder: Path) -> dict[str, Path]:
    """By their checksums."""
    paths = sorted((folder / SAMPLES).glob("request-*.npz"))
    return {path.stem.removeprefix("request-"): path for path in paths}


def _warn(what: str, error: Exception) -> None:
    warnings.warn(f"{what}: {str(error).rstrip('.')}.", FallbackWarning, stacklevel=3)
