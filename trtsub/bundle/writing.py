"""Assembles a bundle out of sight, so that a failed compile leaves the older one whole."""

import contextlib
import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock, Timeout

from trtsub.bundle.manifest import MANIFEST_FILE, Manifest
from trtsub.bundle.reading import is_bundle
from trtsub.bundle.swapping import sole_writer, swap_files, swap_folders, write_durably
from trtsub.errors import BundleError, CompileError
from trtsub.store.files import digest_of

_FULL = errno.EDQUOT, errno.EFBIG, errno.EIO, errno.ENOSPC
_PREFIX = ".trtsub-staging-"
_OWN_SUFFIXES = (".bin", ".npz", ".onnx", ".plan")
# What a file system keeps at its root, and NFS in the place of a deleted file that is open.
_OF_A_VOLUME = "lost+found", ".nfs"


@contextlib.contextmanager
def staging(destination: Path) -> Iterator[Path]:
    """A folder to assemble the bundle in, beside the destination or else in it, until the end."""
    holder = None
    try:
        replaceable_files(destination)
        with contextlib.ExitStack() as stack:
            holder = _holder_for(destination, stack)
            yield holder / "bundle"
    except OSError as error:
        # A write names no file. The caller's own code, such as a source of samples, may fail too.
        named = str(error.filename or "")
        is_own = (
            named.startswith((str(holder or ""), str(destination)))
            if named
            else error.errno in _FULL
        )
        if holder and not is_own:
            raise CompileError(f"The compile stopped: {type(error).__name__}: {error}.") from error
        raise BundleError(
            f"Cannot write the bundle '{destination}': {error.strerror or error}."
        ) from error


def publish(folder: Path, manifest: Manifest, destination: Path) -> Manifest:
    """Adds the manifest, with the checksum of each file in `folder`, and moves it into place."""
    paths = sorted(folder.iterdir())
    # Plans and weights take a second for each gigabyte, so all are hashed and flushed at once.
    with ThreadPoolExecutor() as threads:
        flushed, digests = threads.map(_flush, paths), threads.map(digest_of, paths)
        files = {path.name: digest for path, digest, _ in zip(paths, digests, flushed, strict=True)}
    manifest = manifest.model_copy(update={"files": files})
    write_durably(folder / MANIFEST_FILE, manifest.model_dump_json(indent=1))
    replaceable_files(destination)
    if folder.is_relative_to(destination) or not swap_folders(folder, destination):
        _fill(destination, folder)
    return manifest


def _flush(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def replaceable_files(destination: Path) -> list[str]:
    """The files of the older bundle. Raises if the folder holds anything else."""
    if not destination.exists():
        return []
    refusal = f"'{destination}' exists and is not a bundle, so it is left alone."
    if not destination.is_dir():
        raise BundleError(f"{refusal} Choose another path.")
    ignored = (_PREFIX, *_OF_A_VOLUME) if os.path.ismount(destination) else _PREFIX
    held = sorted(path.name for path in destination.iterdir() if not path.name.startswith(ignored))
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
    return held


def _holder_for(destination: Path, stack: contextlib.ExitStack) -> Path:
    # A mount point's parent is another file system, which may be small or read-only.
    if not os.path.ismount(destination):
        try:
            destination.parent.mkdir(parents=True, exist_ok=True)
            return stack.enter_context(_holder_in(destination.parent))
        except OSError:
            if not destination.is_dir():
                raise
    return stack.enter_context(_holder_in(destination))


@contextlib.contextmanager
def _holder_in(parent: Path) -> Iterator[Path]:
    """A hidden folder, with an empty `bundle` in it."""
    _remove_abandoned(parent)
    with (
        # Another compile may put a lock into it again, while it is being removed.
        tempfile.TemporaryDirectory(
            prefix=_PREFIX, dir=parent, ignore_cleanup_errors=True
        ) as holder,
        FileLock(Path(holder, "lock")),
    ):
        Path(holder, "bundle").mkdir()
        yield Path(holder)


def _fill(destination: Path, folder: Path) -> None:
    """For a destination that cannot be renamed. What has to be copied is copied first."""
    with _holder_in(destination) as holder:
        for path in list(folder.iterdir()):
            shutil.move(path, holder / "bundle", _copy_durably)
        with sole_writer(destination):
            swap_files(holder / "bundle", destination, replaceable_files(destination))


def _copy_durably(source: str, copy: str) -> None:
    with Path(shutil.copyfile(source, copy)).open("r+b") as file:
        os.fsync(file.fileno())


def _remove_abandoned(parent: Path) -> None:
    """A compile that was killed leaves its staging folder, whose lock nobody holds."""
    for holder in parent.glob(f"{_PREFIX}*"):
        # One that holds an older bundle died in mid-swap, and has the only copy of it.
        if (holder / "bundle").exists() and not (holder / "older").exists():
            with contextlib.suppress(Timeout, OSError), FileLock(holder / "lock", timeout=0):
                shutil.rmtree(holder)
