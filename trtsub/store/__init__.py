"""A bounded folder of cached files, which processes share and any of them may die in."""

import contextlib
import hashlib
import io
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import BinaryIO

import filelock

from trtsub.store.files import digest_of

_DEFAULT_LIMIT = 8 * 10**9
_LIMIT_FILE = "trtsub-limit"
_DIGEST_BYTES = 32
_ENTRY, _PARTIAL, _LOCK, _NOTES = ".entry", ".partial", ".lock", ".notes"
_ABANDONED_SECONDS = 3600


@dataclass(frozen=True)
class Store:
    """An entry is its checksum, then its data. Whatever goes wrong with one counts as a miss."""

    folder: Path
    # By default, the limit that is saved in the folder.
    most_bytes: int | None = None

    @property
    def limit(self) -> int:
        with contextlib.suppress(OSError, ValueError):
            return self.most_bytes or int((self.folder / _LIMIT_FILE).read_bytes())
        return _DEFAULT_LIMIT

    def save_limit(self, size: int) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / _LIMIT_FILE).write_text(str(size))
        self.trim()

    @staticmethod
    def key(*parts: object) -> str:
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def read(self, key: str) -> bytes | None:
        data = io.BytesIO()
        return data.getvalue() if self.read_into(key, data) else None

    def write(self, key: str, data: bytes) -> None:
        self.write_from(key, io.BytesIO(data))

    def read_into(self, key: str, out: BinaryIO) -> bool:
        """Unless it returns True, what `out` received is worthless."""
        path = self.folder / f"{key}{_ENTRY}"
        try:
            entry = path.open("rb")
        except OSError:
            return False
        with contextlib.suppress(OSError):
            os.utime(path)
        with entry:
            return entry.read(_DIGEST_BYTES) == _copy(key, entry, out)

    def write_from(self, key: str, source: BinaryIO) -> None:
        with contextlib.suppress(OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
            handle, name = tempfile.mkstemp(_PARTIAL, dir=self.folder)
            try:
                with os.fdopen(handle, "wb") as out:
                    out.seek(_DIGEST_BYTES)
                    digest = _copy(key, source, out)
                    out.seek(0)
                    out.write(digest)
                Path(name).replace(self.folder / f"{key}{_ENTRY}")
            finally:
                Path(name).unlink(missing_ok=True)

    def keep_file(self, path: Path) -> str:
        """Stores it under its own digest, which it returns. So equal files are stored once."""
        if not (self.folder / f"{(digest := digest_of(path))}{_ENTRY}").exists():
            with path.open("rb") as file:
                self.write_from(digest, file)
        return digest

    def fetch_file(self, digest: str, path: Path) -> bool:
        with path.open("wb") as out:
            is_found = self.read_into(digest, out)
        if not is_found:
            path.unlink()
            # If it is damaged, `keep_file` must write it again.
            self.remove(digest)
        return is_found

    def remove(self, key: str) -> None:
        _remove(self.folder / f"{key}{_ENTRY}")

    def notes_of(self, key: str) -> Path:
        """A folder for small plain files, which is dropped with the entry."""
        return self.folder / f"{key}{_NOTES}"

    @contextlib.contextmanager
    def lock(self, key: str) -> Iterator[None]:
        """Keeps processes from computing one entry together, unless the folder is read-only."""
        path = self.folder / f"{key}{_LOCK}"
        with contextlib.ExitStack() as held:
            with contextlib.suppress(OSError):
                self.folder.mkdir(parents=True, exist_ok=True)
                held.enter_context(filelock.FileLock(path))
                held.callback(_remove, path)
            yield

    def entries(self) -> dict[Path, os.stat_result]:
        return self._files(_ENTRY)

    def trim(self) -> None:
        """Drops the entries that could never fit, and then those that were used longest ago."""
        self._trim_to(self.limit)

    def clear(self) -> None:
        self._trim_to(0)

    def _trim_to(self, limit: int) -> None:
        total = 0
        for path, status in sorted(self.entries().items(), key=lambda item: -item[1].st_mtime):
            total += status.st_size if status.st_size <= limit else 0
            if max(total, status.st_size) > limit:
                _remove(path)
                shutil.rmtree(self.notes_of(path.stem), ignore_errors=True)
        for path, status in self._files(_PARTIAL).items():
            if time.time() - status.st_mtime > _ABANDONED_SECONDS:
                _remove(path)
        # A process that is killed leaves its lock's file behind.
        for path in self._files(_LOCK):
            with contextlib.suppress(OSError), filelock.FileLock(path, timeout=0):
                _remove(path)

    def _files(self, suffix: str) -> dict[Path, os.stat_result]:
        found = {}
        # Only names that this class gives: the folder may hold the user's own files too.
        pattern = "tmp*" if suffix == _PARTIAL else "[0-9a-f]" * 2 * _DIGEST_BYTES
        for path in self.folder.glob(pattern + suffix):
            with contextlib.suppress(OSError):
                found[path] = path.stat()
        return found


@cache
def own_version() -> str:
    """A digest of trtsub's source, since an install from a clone keeps its version number."""
    package = Path(__file__).parent.parent
    files = sorted({*package.rglob("*.py"), *package.glob("*/*.py")})
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _copy(key: str, source: BinaryIO, out: BinaryIO) -> bytes:
    digest = hashlib.sha256(key.encode())
    while chunk := source.read(1 << 20):
        digest.update(chunk)
        out.write(chunk)
    return digest.digest()


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
