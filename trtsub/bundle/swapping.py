"""Puts one folder's files in the place of another's: in one step, or else one by one."""

import contextlib
import ctypes
import errno
import json
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from trtsub.bundle.manifest import FORMAT, MANIFEST_FILE
from trtsub.bundle.reading import UNFINISHED

_AT_CWD, _EXCHANGE = -100, 2
# A mount point, a folder from a container's image, or a parent that is not ours to write.
_IMMOVABLE = errno.EACCES, errno.EBUSY, errno.EPERM, errno.EROFS, errno.EXDEV


def swap_folders(new: Path, destination: Path) -> bool:
    """Returns False, with nothing changed, if the destination cannot be renamed."""
    if not destination.exists():
        new.rename(destination)
    elif not _exchange(new, destination):
        try:
            older = destination.rename(new.with_name("older"))
        except OSError as error:
            if error.errno in _IMMOVABLE:
                return False
            raise
        try:
            new.rename(destination)
        except OSError:
            older.rename(destination)
            raise
    return True


def swap_files(new: Path, destination: Path, older: Iterable[str]) -> None:
    """Renames only, so that a live session keeps the files that it has mapped.

    Meanwhile a notice stands in for the manifest. After a kill, it tells readers that the bundle
    is damaged, and the next compile which files are its own to replace.
    """
    names = {path.name for path in new.iterdir()} - {MANIFEST_FILE}
    obsolete = set(older) - names - {MANIFEST_FILE}
    notice = {"trtsub_format": FORMAT, UNFINISHED: sorted(names | obsolete)}
    write_durably(new.with_name("notice"), json.dumps(notice)).replace(destination / MANIFEST_FILE)
    for name in obsolete:
        (destination / name).unlink()
    for name in (*names, MANIFEST_FILE):
        (new / name).replace(destination / name)


def write_durably(path: Path, text: str) -> Path:
    with path.open("wb") as out:
        out.write(text.encode())
        out.flush()
        os.fsync(out.fileno())
    return path


@contextlib.contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """Locks the folder itself, where the system can, since a lock file would stay behind in it."""
    with contextlib.ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            handle = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, handle)
            with contextlib.suppress(OSError):
                fcntl.flock(handle, fcntl.LOCK_EX)
        yield


def _exchange(one: Path, other: Path) -> bool:
    """Swaps two folders atomically, where the system can."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    return bool(swap and swap(_AT_CWD, bytes(one), _AT_CWD, bytes(other), _EXCHANGE) == 0)
