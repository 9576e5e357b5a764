"""Keeps whole bundles in the cache, under the model's bytes and the options."""

import contextlib
import hashlib
import inspect
import json
import os
import pickle
import tarfile
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from trtsub.store import Store, own_version


def digest_of(model: Path | bytes) -> str:
    if isinstance(model, bytes):
        return hashlib.sha256(model).hexdigest()
    with model.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass(frozen=True)
class BundleCache:
    store: Store
    # That of the model's own file, the options and the GPU. External data is added to it.
    stem: str
    folder: Path

    @staticmethod
    def of(
        store: Store, digest: str, folder: Path, options: Mapping[str, Any], gpu: str
    ) -> "BundleCache":
        deciding = {name: each for name, each in options.items() if name != "cache_dir"}
        stem = Store.key("bundle", own_version(), digest, gpu, sorted(_plain(deciding)))
        return BundleCache(store, stem, folder)

    def note_external_data(self, locations: Sequence[str]) -> None:
        """Finding them takes onnx, which a restart need not import."""
        self.store.write(self.stem, json.dumps(sorted(locations)).encode())

    def key(self) -> str | None:
        if (locations := self.store.read(self.stem)) is not None:
            with contextlib.suppress(OSError):
                files = (self.folder / each for each in json.loads(locations))
                return Store.key(self.stem, *map(digest_of, files))
        return None

    def lock(self) -> contextlib.AbstractContextManager[Any]:
        """For workers that start together. A cache that cannot be written has nothing to share."""
        with contextlib.suppress(OSError):
            self.store.folder.mkdir(parents=True, exist_ok=True)
            if os.access(self.store.folder, os.W_OK):
                return filelock.FileLock(self.store.folder / f"{self.stem}.lock")
        return contextlib.nullcontext()

    def fetch(self, key: str | None, bundle: Path) -> bool:
        with tempfile.TemporaryFile(dir=bundle.parent) as packed:
            if key is None or not self.store.read_into(key, packed):
                return False
            packed.seek(0)
            with tarfile.open(fileobj=packed) as archive:
                archive.extractall(bundle, filter="data")
        return True

    def keep(self, key: str | None, bundle: Path) -> None:
        with tempfile.TemporaryFile(dir=bundle.parent) as packed:
            with tarfile.open(fileobj=packed, mode="w") as archive:
                archive.add(bundle, ".")
            packed.seek(0)
            if key is not None:
                self.store.write_from(key, packed)
                self.store.trim()


def _plain(value: Any) -> Any:
    """Something whose repr is the same in each process, and changes when the option does."""
    if isinstance(value, Mapping):
        return [(str(key), repr(_plain(each))) for key, each in value.items()]
    if isinstance(value, list | tuple | set | frozenset):
        found = list(map(_plain, value))
        return found if isinstance(value, list | tuple) else sorted(found, key=repr)
    if isinstance(value, np.ndarray):
        return digest_of(pickle.dumps(value))
    if isinstance(value, str | os.PathLike):
        # The path of a library or of saved scales stands for what the file holds.
        return digest_of(Path(value)) if os.path.isfile(value) else str(value)  # noqa: PTH113
    if value is None or isinstance(value, int | float | np.generic):
        return value
    source = inspect.getsourcefile(value if inspect.isfunction(value) else type(value))
    return digest_of(pickle.dumps(value)), source and digest_of(Path(source))
