"""Example requests, kept on disk so that they can be read again and again."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trtsub.errors import OptionError, RequestError
from trtsub.feeds import Signature, read_npz, write_npz

# Feeds, paths of .npz files or of folders that hold them, or just one of those.
SamplesLike = Any


@dataclass(frozen=True)
class Samples:
    files: tuple[Path, ...] = ()

    @staticmethod
    def gather(samples: SamplesLike, signature: Signature, spool: Path) -> "Samples":
        """Checks each sample against the model. Those given in memory are written to `spool`."""
        if samples is None:
            return Samples()
        files = []
        for number, (label, source) in enumerate(_expand(samples)):
            try:
                feed = signature.check(read_npz(source) if isinstance(source, Path) else source)
            except RequestError as error:
                raise OptionError(f"Sample {label}: {error}") from error
            if not isinstance(source, Path):
                spool.mkdir(exist_ok=True)
                source = spool / f"{number}.npz"
                write_npz(source, feed)
            files.append(source)
        if not files:
            raise OptionError("The samples are empty. Give at least one, or leave the option out.")
        return Samples(tuple(files))

    def __len__(self) -> int:
        return len(self.files)

    def __iter__(self) -> Iterator[dict[str, np.ndarray[Any, Any]]]:
        return map(read_npz, self.files)


def each_feed(samples: SamplesLike) -> Iterator[Mapping[str, Any]]:
    for _, source in _expand(samples):
        yield read_npz(source) if isinstance(source, Path) else source


def _expand(samples: SamplesLike) -> Iterator[tuple[str, Any]]:
    if isinstance(samples, str | os.PathLike | Mapping) or not isinstance(samples, Iterable):
        samples = [samples]
    for number, sample in enumerate(samples):
        if not isinstance(sample, str | os.PathLike):
            yield str(number), sample
            continue
        path = Path(sample).expanduser()
        files = [path]
        if path.is_dir():
            files = sorted(file for file in path.iterdir() if file.suffix.lower() == ".npz")
            if not files:
                raise OptionError(f"The samples folder '{path}' holds no .npz file.")
        yield from ((f"'{file}'", file) for file in files)
