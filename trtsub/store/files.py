"""Writes a user's files so that nothing is lost, and tells files apart by their content."""

import contextlib
import hashlib
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives the path to write to. A pipe or a device is written in place."""
    if path.exists() and not path.is_file():
        yield path
        return
    path = path.resolve()
    draft = path.with_name(f".{uuid.uuid4().hex}{path.suffix}")
    try:
        yield draft
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        draft.unlink(missing_ok=True)


def digest_of(content: Path | bytes) -> str:
    if isinstance(content, bytes):
        return hashlib.sha256(content).hexdigest()
    with content.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_stamped(path: Path, text: str, command: str) -> None:
    """Its first line is a comment, by which `is_as_written` notices a user's edits."""
    with replacing(path) as draft:
        draft.write_bytes(_stamped(text.encode(), command))


def is_as_written(path: Path, command: str) -> bool:
    held = path.read_bytes() if path.is_file() else b""
    return held == _stamped(held.partition(b"\n")[2], command)


def _stamped(body: bytes, command: str) -> bytes:
    stamp = f"# Written by `{command}`, which notices edits by this: {digest_of(body)[:16]}\n"
    return stamp.encode() + body
