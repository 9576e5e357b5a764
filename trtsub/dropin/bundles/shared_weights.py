"""Packs a bundle's weights without those that the model's own files hold, and restores them."""

import contextlib
import io
import mmap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from trtsub.dropin.model_source import ModelSource

# A run of bytes: the file that has it, its offset there, and its length. The file is one of the
# model's external data, or "" for the model itself, or None for the packed rest.
Piece = tuple[str | None, int, int]
_CHUNK = 16 << 20


def pack(reference: Path, weights: Path, model: ModelSource, rest: BinaryIO) -> list[Piece]:
    """`reference` is the bundle's copy of the model, which tells where each tensor lies."""
    from trtsub.frontend.loading import stored_tensors
    from trtsub.frontend.model_files import read_model

    theirs = dict(stored_tensors(read_model(model.content)))
    ours = stored_tensors(read_model(reference))
    extents = {int(where["offset"]): (int(where["length"]), name) for name, where in ours}
    pieces: list[Piece] = []
    done = after_last_find = 0
    with weights.open("rb") as file:

        def keep_up_to(end: int) -> None:
            pieces.append((None, rest.tell(), end - done))
            _copy(file, done, end - done, rest)

        for offset, (length, name) in sorted(extents.items()):
            file.seek(offset)
            tensor, where = file.read(length), theirs.get(name, {})
            location = where.get("location", "")
            with _contents(model, location) as data:
                found = data.find(tensor, int(where.get("offset", 0 if where else after_last_find)))
                found = data.find(tensor) if found < 0 else found
            if found >= 0:
                keep_up_to(offset)
                pieces.append((location, found, length))
                done, after_last_find = offset + length, found
        keep_up_to(weights.stat().st_size)
    return pieces


def restore(pieces: Sequence[Piece], model: ModelSource, rest: BinaryIO, weights: Path) -> None:
    """The bundle's checksum tells whether the model's files still held the same bytes."""
    with weights.open("wb") as out:
        for location, offset, length in pieces:
            with (
                contextlib.nullcontext(rest) if location is None else _open(model, location) as file
            ):
                _copy(file, offset, length, out)


def _open(model: ModelSource, location: str) -> BinaryIO:
    source = model.data_folder / location if location else model.content
    return io.BytesIO(source) if isinstance(source, bytes) else source.open("rb")


@contextlib.contextmanager
def _contents(model: ModelSource, location: str) -> Iterator[bytes | mmap.mmap]:
    if isinstance(model.content, bytes) and not location:
        yield model.content
        return
    with (
        _open(model, location) as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
    ):
        yield data


def _copy(source: BinaryIO, offset: int, length: int, out: BinaryIO) -> None:
    source.seek(offset)
    for start in range(0, length, _CHUNK):
        out.write(source.read(min(_CHUNK, length - start)))
