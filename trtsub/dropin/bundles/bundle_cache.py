"""Keeps whole bundles in the cache, under all that decides what a compile gives."""

import contextlib
import inspect
import json
import os
import pickle
import platform
import shutil
import tarfile
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np
from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

from trtsub.bundle.manifest import MANIFEST_FILE, REFERENCE_FILE
from trtsub.bundle.reading import Bundle, read_manifest
from trtsub.dropin.bundles import shared_weights
from trtsub.dropin.model_source import ModelSource
from trtsub.errors import Error
from trtsub.ir.weights import WEIGHTS_FILE
from trtsub.options.readers import installed_plugins, many
from trtsub.store import Store, own_version
from trtsub.store.files import digest_of

# These stand for the weights in an entry.
_PIECES, _REST = "weights.json", "weights.rest"


@dataclass(frozen=True)
class BundleCache:
    """An entry leaves out the plans, which the cache has already, and the model's own weights."""

    store: Store
    model: ModelSource
    # The key of all but the external data.
    stem: str

    @staticmethod
    def of(store: Store, model: ModelSource, options: Mapping[str, Any], gpu: str) -> "BundleCache":
        deciding = sorted(_plain({n: each for n, each in options.items() if n != "cache_dir"}))
        cpu = platform.machine(), sorted(name for name, has in __cpu_features__.items() if has)
        points = installed_plugins()
        plugins = [(each.value, each.dist and each.dist.version) for each in points]
        modules = [*(each.module for each in points), *many(options.get("plugin"))]
        if isinstance(metric := options.get("metric"), str) and ":" in metric:
            modules.append(metric.rpartition(":")[0])
        parts = model.digest, gpu, cpu, deciding, plugins, list(map(_source_digest, modules))
        return BundleCache(store, model, Store.key("bundle", own_version(), *parts))

    def new_key(self) -> str | None:
        """It lists the external data first. That takes parsing the model, which a restart skips."""
        from trtsub.frontend.loading import external_files
        from trtsub.frontend.model_files import read_model

        locations = external_files(read_model(self.model.content))
        self.store.write(self.stem, json.dumps(locations).encode())
        return self.key()

    def key(self) -> str | None:
        if (locations := self.store.read(self.stem)) is not None:
            with contextlib.suppress(OSError):
                files = (self.model.data_folder / each for each in json.loads(locations))
                return Store.key(self.stem, *map(digest_of, files))
        return None

    def lock(self) -> contextlib.AbstractContextManager[None]:
        return self.store.lock(self.stem)

    @property
    def report(self) -> Path:
        """A folder with the latest bundle's manifest, which is all that `trtsub explain` reads."""
        return self.store.notes_of(self.stem)

    def fetch(self, key: str | None, bundle: Path) -> Bundle | None:
        with contextlib.suppress(Error, OSError), TemporaryFile(dir=bundle.parent) as packed:
            if key and self.store.read_into(key, packed):
                packed.seek(0)
                with tarfile.open(fileobj=packed) as archive:
                    archive.extractall(bundle, filter="data")
                self._complete(bundle)
                return Bundle(bundle)
        shutil.rmtree(bundle, ignore_errors=True)
        return None

    def keep(self, key: str | None, bundle: Path) -> None:
        if key is None:
            return
        with TemporaryFile(dir=bundle.parent) as packed:
            with tarfile.open(fileobj=packed, mode="w") as archive:
                for path in bundle.iterdir():
                    for each in self._stored_for(path):
                        archive.add(each, each.name)
            packed.seek(0)
            self.store.write_from(key, packed)
        with contextlib.suppress(OSError):
            self.report.mkdir(exist_ok=True)
            shutil.copy(bundle / MANIFEST_FILE, self.report)
        self.store.trim()

    def _stored_for(self, path: Path) -> list[Path]:
        """The files that a cache entry holds in place of one of the bundle's files."""
        if path.suffix == ".plan":
            self.store.keep_file(path)
            return []
        if path.name != WEIGHTS_FILE:
            return [path]
        pieces, rest = (path.parent.with_name(name) for name in (_PIECES, _REST))
        with rest.open("wb") as out:
            found = shared_weights.pack(path.with_name(REFERENCE_FILE), path, self.model, out)
        pieces.write_text(json.dumps(found))
        return [pieces, rest]

    def _complete(self, bundle: Path) -> None:
        for name, digest in read_manifest(bundle).files.items():
            if name.endswith(".plan"):
                self.store.fetch_file(digest, bundle / name)
            elif name == WEIGHTS_FILE:
                with (bundle / _REST).open("rb") as rest:
                    pieces = json.loads((bundle / _PIECES).read_bytes())
                    shared_weights.restore(pieces, self.model, rest, bundle / name)
                for each in _PIECES, _REST:
                    (bundle / each).unlink()


def _source_digest(module: str) -> str | None:
    """Of a file or a module, since an editable install keeps its version number."""
    if Path(module).is_file():
        return digest_of(Path(module))
    with contextlib.suppress(ImportError, ValueError, OSError):
        if (spec := find_spec(module)) and spec.origin:
            return digest_of(Path(spec.origin))
    return None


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
