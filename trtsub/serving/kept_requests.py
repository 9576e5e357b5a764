"""The few requests that a compile takes its ranges from. They never leave memory for the cache."""

import copy
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

_MOST = 8
# A tensor this small may hold sizes, so that its values tell requests apart too.
_FEW = 8


class KeptRequests:
    def __init__(self) -> None:
        self._feeds: dict[Any, dict[str, Any]] = {}
        # The garbage collector may call `clear` on a thread that holds it.
        self._lock = threading.RLock()

    def __bool__(self) -> bool:
        return bool(self._feeds)

    def add(self, feed: Mapping[str, Any], is_miss: bool = False) -> None:
        """One that missed may differ from the others only in a size inside the model."""
        feed = {n: v.numpy() if hasattr(v, "device_name") else v for n, v in feed.items()}
        key = object() if is_miss else tuple(sorted((n, _kind(v)) for n, v in feed.items()))
        if key not in self._feeds:
            copied = copy.deepcopy(feed)
            with self._lock:
                self._feeds[key] = copied
                if len(self._feeds) > _MOST:
                    # The smallest and the largest say the most, and the latest may have missed.
                    earlier = sorted(list(self._feeds)[:-1], key=self._size)
                    del self._feeds[earlier[_MOST // 2]]

    def all(self) -> list[dict[str, Any]]:
        with self._lock:
            return list(self._feeds.values())

    def clear(self) -> None:
        with self._lock:
            self._feeds = {}

    def _size(self, key: Any) -> int:
        return sum(getattr(value, "size", 0) for value in self._feeds[key].values())


def _kind(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return ()
    return value.shape, value.tobytes() if value.size <= _FEW and value.dtype.kind in "iu" else b""
