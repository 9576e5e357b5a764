"""What happens when an engine cannot serve: the policy, the log, and the shapes that missed."""

import logging
import threading
from collections import Counter, defaultdict
from typing import Any

from trtsub.errors import EngineError, printable

POLICIES = ("warn", "error", "silent")

NO_DEVICE = "no_device"
OUT_OF_RANGE = "out_of_range"
OVERRIDDEN = "overridden_default"
LOAD_FAILED = "load_failed"
RUN_FAILED = "run_failed"
UNSAFE_VALUES = "unsafe_values"
OVERFLOW = "overflow"
FAILED_CHECK = "failed_check"
# The request is one that the engine was not built for, so nothing has failed.
BY_DESIGN = OUT_OF_RANGE, OVERRIDDEN, UNSAFE_VALUES, OVERFLOW
CAUSES = NO_DEVICE, LOAD_FAILED, FAILED_CHECK, RUN_FAILED, *BY_DESIGN

_MOST_MISSES = 64
_log = logging.getLogger("trtsub")


class Refused(EngineError):
    """A fallback that the caller has forbidden, as opposed to a fault to recover from."""

    def __init__(self, segment: str, cause: str, detail: str) -> None:
        super().__init__(segment, cause, detail)
        self.cause, self.detail = cause, detail

    def __str__(self) -> str:
        return f"{self.args[0]} cannot serve, and fallback is 'error': {self.detail}."


class NoMemory(Refused):
    """A sequence's cache does not fit. On the CPU, its every step would hold the others up."""

    def __str__(self) -> str:
        return f"{self.detail}."


class Fallbacks:
    def __init__(self, policy: str, bundle: str, destination: str = "the CPU") -> None:
        self.policy, self._bundle, self._destination = policy, printable(bundle), destination
        self.latest_failure = ""
        self._lock = threading.Lock()
        self._logged: set[tuple[str, str]] = set()
        self._misses: dict[str, Counter[tuple[Any, ...]]] = defaultdict(Counter)

    def allow(self, segment: str, cause: str, detail: str) -> None:
        """Raises if the policy forbids the CPU. Otherwise logs each segment and cause once."""
        detail = detail.rstrip(".")
        if cause in (LOAD_FAILED, RUN_FAILED):
            self.latest_failure = detail
        if self.policy == "error":
            raise Refused(segment, cause, detail)
        with self._lock:
            is_new = (segment, cause) not in self._logged
            self._logged.add((segment, cause))
        if is_new and self.policy == "warn":
            text = "%s: %s falls back to %s: %s. stats() counts repeats."
            _log.warning(text, self._bundle, segment, self._destination, printable(detail))

    def record_miss(
        self, segment: str, name: str, kind: str, seen: tuple[int, ...], length: int | None
    ) -> None:
        with self._lock:
            misses, key = self._misses[segment], (name, kind, seen, length)
            if len(misses) < _MOST_MISSES or key in misses:
                misses[key] += 1

    def misses(self, segment: str) -> list[dict[str, Any]]:
        with self._lock:
            return [
                {"input": name, kind: list(seen), "count": count}
                | ({"length": length} if length else {})
                for (name, kind, seen, length), count in self._misses[segment].most_common()
            ]
