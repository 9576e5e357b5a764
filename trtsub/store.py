"""A bounded folder of cached files, which processes share and any of them may die in."""

import contextlib
import hashlib
import io
import os
import tempfile
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import BinaryIO

MOST_BYTES = 8 * 10**9
_DIGEST_BYTES = 32
_ENTRY, _PARTIAL = ".entry", ".partial"
_ABANDONED_SECONDS = 3600


@dataclass(frozen=True)
class Store:
    """An entry is its checksum, then its data. Whatever goes wrong with one counts as a miss."""

    folder: Path
    most_bytes: int = MOST_BYTES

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

    def entries(self) -> dict[Path, os.stat_result]:
        return self._files(_ENTRY)

    def trim(self) -> None:
        """Drops the entries that were used longest ago, until the rest fit."""
        total = 0
        for path, status in sorted(self.entries().items(), key=lambda item: -item[1].st_mtime):
            total += status.st_size
            if total > self.most_bytes:
                _remove(path)
        for path, status in self._files(_PARTIAL).items():
            if time.time() - status.st_mtime > _ABANDONED_SECONDS:
                _remove(path)

    def clear(self) -> None:
        Store(self.folder, 0).trim()

    def _files(self, suffix: str) -> dict[Path, os.stat_result]:
        found = {}
        # Only names that this class gives: the folder may hold the user's own files too.
        pattern = "[0-9a-f]" * 2 * _DIGEST_BYTES if suffix == _ENTRY else "tmp*"
        for path in self.folder.glob(pattern + suffix):
            with contextlib.suppress(OSError):
                found[path] = path.stat()
        return found


@cache
def own_version() -> str:
    """A digest of trtsub's source, since an install from a clone keeps its version number."""
    package = Path(__file__).parent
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
