"""A bounded, varied set of a session's requests: the samples of a compile, or of a recording."""

import copy
import pickle
import random
import threading
import zlib
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from trtsub.values import Value

Request = Mapping[str, Value]
# Gives a request with all its tensors in host memory.
ToHost = Callable[[Request], Request]
_MOST_BYTES = 256 << 20
# A tensor this small may hold sizes or choose a branch, so its values tell kinds apart too.
_FEW = 8


@dataclass(frozen=True)
class Outline:
    """What decides whether a request is worth keeping. It reads no tensor on the GPU."""

    # Equal for requests of the same shapes.
    kind: tuple[object, ...]
    # By input and axis.
    sizes: Mapping[tuple[str, int], int]
    nbytes: int
    # A pinned request is the last to be dropped.
    is_pinned: bool

    @staticmethod
    def of(feed: Request, is_pinned: bool = False) -> "Outline":
        shapes = ((name, getattr(value, "shape", ())) for name, value in feed.items())
        sizes = {(name, axis): size for name, shape in shapes for axis, size in enumerate(shape)}
        nbytes = sum(getattr(value, "nbytes", 0) for value in feed.values())
        return Outline(_kind(feed), sizes, nbytes, is_pinned)


class Selection:
    """It keeps the least and the greatest size of each axis, and an even draw of the rest."""

    def __init__(self, most: int, seed: int = 0) -> None:
        self._most, self._offered, self._random = most, 0, random.Random(seed)
        # By checksum. It is replaced, and never changed, so any thread may read it.
        self.kept: dict[str, Outline] = {}

    def wants(self, new: Outline) -> bool:
        self._offered += 1
        kept = list(self.kept.values())
        is_new_kind = all(each.kind != new.kind for each in kept)
        is_wanted = is_new_kind and (len(kept) < self._most or _is_extreme(new.sizes, kept))
        return is_wanted or self._random.random() < self._most / self._offered

    def add(self, key: str, new: Outline) -> None:
        """Others make room for it."""
        kept = self.kept | {key: new}
        while len(kept) > self._most or (
            len(kept) > 2 and sum(each.nbytes for each in kept.values()) > _MOST_BYTES
        ):
            del kept[self._least_needed(kept, key)]
        self.kept = kept

    def _least_needed(self, kept: Mapping[str, Outline], newest: str) -> str:
        kinds = Counter(each.kind for each in kept.values())

        def need(key: str) -> tuple[float, ...]:
            each, others = kept[key], [e for k, e in kept.items() if k != key]
            is_extreme = _is_extreme(each.sizes, others)
            return each.is_pinned, is_extreme, -kinds[each.kind], self._random.random()

        return min((key for key in kept if key != newest), key=need)


class KeptRequests:
    """Copies of the requests that a Selection keeps."""

    def __init__(self, most: int) -> None:
        self._selection, self._feeds = Selection(most), dict[str, Request]()
        # The garbage collector may call `clear` on a thread that holds it.
        self._lock = threading.RLock()

    def offer(self, feed: Request, to_host: ToHost = dict) -> None:
        if self._selection.wants(outline := Outline.of(feed)):
            self._add(to_host(feed), outline)

    def add(self, feed: Request, is_pinned: bool = False) -> None:
        self._add(feed, Outline.of(feed, is_pinned))

    def all(self) -> list[Request]:
        return list(self._feeds.values())

    def clear(self) -> None:
        self._selection.kept, self._feeds = {}, {}

    def _add(self, feed: Request, outline: Outline) -> None:
        if (key := checksum(feed)) not in self._feeds or outline.is_pinned:
            copied = copy.deepcopy(dict(feed))
            with self._lock:
                self._selection.add(key, outline)
                feeds = self._feeds | {key: copied}
                self._feeds = {k: each for k, each in feeds.items() if k in self._selection.kept}


def checksum(feed: Request) -> str:
    total = zlib.crc32(repr(_kind(feed)).encode())
    for value in (feed[name] for name in sorted(feed)):
        is_plain = isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
        data = np.ascontiguousarray(value).data if is_plain else pickle.dumps(value)
        total = zlib.crc32(data, total)
    return f"{total:08x}"


def _is_extreme(sizes: Mapping[tuple[str, int], int], others: list[Outline]) -> bool:
    columns = ((n, [e.sizes[at] for e in others if at in e.sizes]) for at, n in sizes.items())
    return any(not seen or not min(seen) <= size <= max(seen) for size, seen in columns)


def _kind(feed: Request) -> tuple[object, ...]:
    def few_values(value: Value) -> bytes:
        is_few = isinstance(value, np.ndarray) and value.size <= _FEW and value.dtype.kind in "biu"
        return value.tobytes() if is_few else b""

    tensors = ((name, feed[name]) for name in sorted(feed) if hasattr(feed[name], "shape"))
    return tuple((name, each.shape, few_values(each)) for name, each in tensors)
