"""Puts a finished bundle in place in one step, so that a crash leaves the older one whole."""

import contextlib
import ctypes
import errno
import hashlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from trtsub.bundle.manifest import MANIFEST_FILE, Manifest
from trtsub.bundle.reading import is_bundle
from trtsub.errors import BundleError, CompileError

_AT_CWD, _EXCHANGE = -100, 2
_FULL = errno.EDQUOT, errno.EFBIG, errno.EIO, errno.ENOSPC
_PREFIX = ".trtsub-staging-"
_OWN_SUFFIXES = (".bin", ".onnx", ".plan")


@contextlib.contextmanager
def staging(destination: Path) -> Iterator[Path]:
    """A folder beside the destination to assemble the bundle in. It is gone afterwards."""
    holder = None
    try:
        check_replaceable(destination)
        destination.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(destination.parent)
        with (
            tempfile.TemporaryDirectory(prefix=_PREFIX, dir=destination.parent) as holder,
            FileLock(Path(holder, "lock")),
        ):
            folder = Path(holder, "bundle")
            folder.mkdir()
            yield folder
    except OSError as error:
        # A write names no file. The caller's own code, such as a source of samples, may fail too.
        named = str(error.filename or "")
        is_own = (
            named.startswith((holder or "", str(destination))) if named else error.errno in _FULL
        )
        if holder and not is_own:
            raise CompileError(f"The compile stopped: {type(error).__name__}: {error}.") from error
        raise BundleError(
            f"Cannot write the bundle '{destination}': {error.strerror or error}."
        ) from error


def publish(folder: Path, manifest: Manifest, destination: Path) -> Manifest:
    """Adds the manifest, with the checksum of each file in `folder`, and moves it into place."""
    files = {}
    for path in sorted(folder.iterdir()):
        with path.open("r+b") as file:
            files[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
            os.fsync(file.fileno())
    manifest = manifest.model_copy(update={"files": files})
    with (folder / MANIFEST_FILE).open("wb") as out:
        out.write(manifest.model_dump_json(indent=1).encode())
        out.flush()
        os.fsync(out.fileno())
    check_replaceable(destination)
    if not destination.exists():
        folder.rename(destination)
    elif not _exchange(folder, destination):
        older = destination.rename(folder.with_name("older"))
        try:
            folder.rename(destination)
        except OSError:
            older.rename(destination)
            raise
    return manifest


def check_replaceable(destination: Path) -> None:
    if not destination.exists():
        return
    refusal = f"'{destination}' exists and is not a bundle, so it is left alone."
    if not destination.is_dir():
        raise BundleError(f"{refusal} Choose another path.")
    held = sorted(path.name for path in destination.iterdir())
    if held and not is_bundle(destination):
        raise BundleError(f"{refusal} Choose another path, or delete it.")
    listed = (destination / MANIFEST_FILE).read_bytes() if held else b""
    for name in held:
        is_own = name.endswith(_OWN_SUFFIXES) and f'"{name}"'.encode() in listed
        if name != MANIFEST_FILE and not is_own:
            raise BundleError(
                f"The bundle '{destination}' also holds '{name}', which replacing it would lose. "
                "Move that out, or choose another path."
            )


def _exchange(one: Path, other: Path) -> bool:
    """Swaps two folders atomically, where the system can."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    return bool(swap and swap(_AT_CWD, bytes(one), _AT_CWD, bytes(other), _EXCHANGE) == 0)


def _remove_abandoned(parent: Path) -> None:
    """A compile that was killed leaves its staging folder, whose lock nobody holds."""
    for holder in parent.glob(f"{_PREFIX}*"):
        # One that holds an older bundle died in mid-swap, and has the only copy of it.
        if (holder / "bundle").exists() and not (holder / "older").exists():
            with contextlib.suppress(Timeout, OSError), FileLock(holder / "lock", timeout=0):
                shutil.rmtree(holder)
