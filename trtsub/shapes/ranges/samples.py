"""Example requests, kept on disk so that they can be read again and again."""

import os
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trtsub.errors import OptionError, RequestError
from trtsub.requests.feeds import Signature
from trtsub.requests.files import SavedRequest, read_request, requests_at, with_names

# Feeds, paths of saved requests or of folders that hold them, or just one of those.
SamplesLike = Any


@dataclass(frozen=True)
class Samples:
    files: tuple[Path, ...] = ()
    # The one of median size. It is the opt of every range, so that those agree with each other.
    typical: int = 0

    @staticmethod
    def gather(
        samples: SamplesLike,
        signature: Signature,
        spool: Path,
        completed: Callable[[Mapping[str, Any]], Mapping[str, Any]] = lambda feed: feed,
    ) -> "Samples":
        """Checks each sample against the model, and keeps a copy in `spool`."""
        if samples is None:
            return Samples()
        spool.mkdir(exist_ok=True)
        files = []
        for number, (label, source) in enumerate(_expand(samples)):
            try:
                feed = signature.check(completed(with_names(_read(source), signature.input_names)))
            except RequestError as error:
                raise OptionError(f"Sample {label}: {error}") from error
            # Pickle keeps sequences and rare types. Only this process reads the file.
            files.append(spool / str(number))
            files[-1].write_bytes(pickle.dumps(feed))
        if not files:
            raise OptionError("The samples are empty. Give at least one, or leave the option out.")
        by_size = sorted(range(len(files)), key=lambda number: files[number].stat().st_size)
        return Samples(tuple(files), by_size[len(files) // 2])

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, number: int) -> dict[str, Any]:
        return pickle.loads(self.files[number].read_bytes())  # type: ignore[no-any-return]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self.__getitem__, range(len(self)))


def each_feed(samples: SamplesLike) -> Iterator[SavedRequest]:
    """Each request as it was saved. Unnamed arrays get their names later, from `with_names`."""
    return (request for _, request in each_labelled_feed(samples))


def each_labelled_feed(samples: SamplesLike) -> Iterator[tuple[str, SavedRequest]]:
    """The label is a file's path in quotes, or else the request's position, from 0."""
    return ((label, _read(source)) for label, source in _expand(samples))


def _read(source: Path | SavedRequest) -> SavedRequest:
    return read_request(source) if isinstance(source, Path) else source


def _expand(samples: SamplesLike) -> Iterator[tuple[str, Any]]:
    if isinstance(samples, str | os.PathLike | Mapping) or not isinstance(samples, Iterable):
        samples = [samples]
    for number, sample in enumerate(samples):
        if not isinstance(sample, str | os.PathLike):
            yield str(number), sample
            continue
        yield from ((f"'{path}'", path) for path in requests_at(Path(sample).expanduser()))
