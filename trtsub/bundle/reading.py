"""Opens a bundle, and checks it before anything in it is used."""

import contextlib
import hashlib
import json
import mmap
import os
import time
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from trtsub.bundle.consistency import find_inconsistency
from trtsub.bundle.manifest import FORMAT, MANIFEST_FILE, Manifest
from trtsub.errors import BundleError
from trtsub.frontend.formats import other_format
from trtsub.options.readers import path_of

PathLike = str | os.PathLike[str]
# The key of the notice that stands in for a manifest while its files are replaced one by one.
UNFINISHED = "unfinished"
_SWAP_SECONDS = 1.0
_ATTEMPTS = 3
# Each mapping holds a file descriptor, so smaller files are read instead.
_LEAST_MAPPED = 1 << 20


class Bundle:
    """Holds its files, so that a compile may replace the folder under a live session."""

    def __init__(self, path: PathLike) -> None:
        self.path = path_of("bundle", path)
        self._mapped: dict[str, os.stat_result] = {}
        for attempts_left in reversed(range(_ATTEMPTS)):
            self.manifest = read_manifest(self.path)
            try:
                self._files = {name: self._open(name) for name in self.manifest.files}
                return
            except BundleError:
                # Unless a compile swapped the folder while it was being read, it is damaged.
                if not attempts_left or read_manifest(self.path) == self.manifest:
                    raise

    @property
    def weights(self) -> dict[str, Any]:
        return {name: data for name, data in self._files.items() if name.endswith(".bin")}

    def read(self, name: str) -> bytes:
        data = (self._files.get(name) or self._open(name))[:]
        self._release_pages_of(name)
        return data

    def forget(self, name: str) -> None:
        """For a plan that has been loaded. If it is read again, it comes from the folder."""
        self._files.pop(name, None)
        self._mapped.pop(name, None)

    def view(self, name: str) -> memoryview:
        return memoryview(self._files[name])

    def check_unchanged(self) -> None:
        """A file that is written over, and not replaced, changes under its open mapping."""
        for name, then in list(self._mapped.items()):
            with contextlib.suppress(OSError):
                now = (self.path / name).stat()
                if os.path.samestat(now, then) and now.st_mtime_ns != then.st_mtime_ns:
                    try:
                        self._open(name)
                    except BundleError:
                        raise BundleError(
                            f"'{name}' of the bundle '{self.path}' was written over after it was "
                            "loaded. Load it again. To replace a live bundle, rename its folder."
                        ) from None

    def release_pages(self) -> None:
        """What has been read is held elsewhere now. The pages come back if they are needed."""
        for name in list(self._mapped):
            self._release_pages_of(name)

    def _release_pages_of(self, name: str) -> None:
        if isinstance(data := self._files.get(name), mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
            data.madvise(mmap.MADV_DONTNEED)

    def _open(self, name: str) -> mmap.mmap | bytes:
        path = self.path / name
        about = f"The bundle '{self.path}' is damaged: '{name}'"
        # A download cache links every file of a bundle into one folder of blobs.
        if Path(os.path.realpath(path)).parent != (self.path / MANIFEST_FILE).resolve().parent:
            raise BundleError(f"{about} is a link that leaves the bundle.")
        try:
            with path.open("rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() != self.manifest.files[name]:
                    raise BundleError(f"{about} does not match its checksum.")
                status = os.fstat(file.fileno())
                if status.st_size < _LEAST_MAPPED and not name.endswith(".bin"):
                    file.seek(0)
                    return file.read()
                self._mapped[name] = status
                return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except (OSError, ValueError) as error:
            raise BundleError(f"{about} cannot be read ({error}).") from error


def is_bundle(path: Path) -> bool:
    try:
        return "trtsub_format" in _read_json(path)
    except BundleError:
        return False


def read_manifest(folder: Path) -> Manifest:
    fields = _read_finished(folder)
    version = fields.get("trtsub_format")
    if not isinstance(version, int) or version < 1:
        raise BundleError(f"'{folder}' is not a bundle: its {MANIFEST_FILE} is not trtsub's.")
    if version > FORMAT:
        raise BundleError(
            f"The bundle '{folder}' has format {version}, and this trtsub reads up to {FORMAT}. "
            "Upgrade trtsub."
        )
    about = f"The bundle '{folder}' is damaged: {MANIFEST_FILE}"
    try:
        manifest = Manifest.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise BundleError(f"{about} is invalid at {where}: {first['msg']}.") from error
    if fault := find_inconsistency(manifest):
        raise BundleError(f"{about} {fault}.")
    return manifest


def _read_finished(folder: Path) -> dict[str, object]:
    deadline = time.monotonic() + _SWAP_SECONDS
    while UNFINISHED in (fields := _read_json(folder)):
        if time.monotonic() > deadline:
            raise BundleError(
                f"The bundle '{folder}' is damaged: a compile stopped while it was replacing the "
                "files, or is still at it. Compile it again."
            )
        time.sleep(0.02)
    return fields


def _read_json(folder: Path) -> dict[str, object]:
    if not os.path.lexists(folder / MANIFEST_FILE) and (message := other_format(folder)):
        raise BundleError(message)
    if not folder.is_dir():
        why = "it is a file, and a bundle is a folder" if folder.exists() else "it does not exist"
        raise BundleError(f"'{folder}' is not a bundle: {why}. `trtsub compile` makes one.")
    try:
        fields = json.loads((folder / MANIFEST_FILE).read_bytes())
    except OSError as error:
        raise BundleError(
            f"'{folder}' is not a bundle: {MANIFEST_FILE} cannot be read ({error.strerror})."
        ) from error
    except (ValueError, RecursionError) as error:
        raise BundleError(
            f"The bundle '{folder}' is damaged: {MANIFEST_FILE} is not JSON ({error})."
        ) from error
    return fields if isinstance(fields, dict) else {}
