"""A bounded, varied set of a session's requests: the samples of a compile, or of a recording."""

import copy
import pickle
import random
import threading
import zlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from trtsub.values import Value

Request = Mapping[str, Value]
_MOST_BYTES = 256 << 20
# A tensor this small may hold sizes or choose a branch, so its values tell kinds apart too.
_FEW = 8


@dataclass(frozen=True)
class _Kept:
    feed: Request
    # Equal for requests of the same shapes.
    kind: tuple[object, ...]
    # By input and axis.
    sizes: Mapping[tuple[str, int], int]
    nbytes: int
    is_pinned: bool


class KeptRequests:
    """It keeps the least and the greatest size of each axis, and an even draw of the rest."""

    def __init__(self, most: int) -> None:
        self._most, self._offered, self._random = most, 0, random.Random(0)
        self._kept: dict[str, _Kept] = {}
        # The garbage collector may call `clear` on a thread that holds it.
        self._lock = threading.RLock()

    def offer(self, feed: Request) -> bool:
        """Keeps the request if there is room. Returns whether it was newly kept."""
        self._offered += 1
        kept, kind = list(self._kept.values()), _kind(feed)
        is_new_kind = all(each.kind != kind for each in kept)
        is_wanted = is_new_kind and (len(kept) < self._most or _is_extreme(_sizes(feed), kept))
        return (is_wanted or self._random.random() < self._most / self._offered) and self.add(feed)

    def add(self, feed: Request, is_pinned: bool = False) -> bool:
        """Keeps the request. Pinned requests are the last to be dropped when room runs out."""
        key = _checksum(feed)
        if key in self._kept and not is_pinned:
            return False
        nbytes = sum(getattr(value, "nbytes", 0) for value in feed.values())
        new = _Kept(copy.deepcopy(dict(feed)), _kind(feed), _sizes(feed), nbytes, is_pinned)
        with self._lock:
            kept = self._kept | {key: new}
            while len(kept) > self._most or (
                len(kept) > 2 and sum(each.nbytes for each in kept.values()) > _MOST_BYTES
            ):
                del kept[self._least_needed(kept, key)]
            self._kept = kept
        return True

    def by_checksum(self) -> dict[str, Request]:
        return {key: each.feed for key, each in self._kept.items()}

    def all(self) -> list[Request]:
        return list(self.by_checksum().values())

    def clear(self) -> None:
        self._kept = {}

    def _least_needed(self, kept: Mapping[str, _Kept], newest: str) -> str:
        kinds = Counter(each.kind for each in kept.values())

        def need(key: str) -> tuple[float, ...]:
            each, others = kept[key], [e for k, e in kept.items() if k != key]
            is_extreme = _is_extreme(each.sizes, others)
            return each.is_pinned, is_extreme, -kinds[each.kind], self._random.random()

        return min((key for key in kept if key != newest), key=need)


def _is_extreme(sizes: Mapping[tuple[str, int], int], others: list[_Kept]) -> bool:
    columns = ((n, [e.sizes[at] for e in others if at in e.sizes]) for at, n in sizes.items())
    return any(not seen or not min(seen) <= size <= max(seen) for size, seen in columns)


def _sizes(feed: Request) -> dict[tuple[str, int], int]:
    shapes = ((name, getattr(value, "shape", ())) for name, value in feed.items())
    return {(name, axis): size for name, shape in shapes for axis, size in enumerate(shape)}


def _kind(feed: Request) -> tuple[object, ...]:
    arrays = ((n, feed[n]) for n in sorted(feed) if isinstance(feed[n], np.ndarray))
    return tuple(
        (name, a.shape, a.tobytes() if a.size <= _FEW and a.dtype.kind in "biu" else b"")
        for name, a in arrays
    )


def _checksum(feed: Request) -> str:
    total = zlib.crc32(repr(_kind(feed)).encode())
    for value in (feed[name] for name in sorted(feed)):
        is_plain = isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
        data = np.ascontiguousarray(value).data if is_plain else pickle.dumps(value)
        total = zlib.crc32(data, total)
    return f"{total:08x}"
