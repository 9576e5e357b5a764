"""What a drop-in session has served. It holds no engine, so it may outlive the session."""

from collections import Counter
from typing import Any

from trtsub.runtime.stats import Counts

# The key of `stats()` for the requests that no engine was asked to answer.
NO_ENGINE = "onnxruntime"
# The cause for those that it answered because the engines were clearly slower.
SLOWER = "slower"


class DropInCounts:
    def __init__(self) -> None:
        # Those of each bundle that has been loaded.
        self.bundles: list[Counts] = []
        # The requests that ONNX Runtime answered, by the engine that refused them and the cause.
        # While there are no engines, the cause is "".
        self.unserved: Counter[tuple[str, str]] = Counter()
        self.compared = self.beyond_tolerance = 0

    def stats(self) -> dict[str, dict[str, Any]]:
        """Counts add up over every bundle that has served. `missed` is the latest one's."""
        whole = {"kind": "cpu", "engine_runs": 0, "cpu_runs": 0, "seconds": 0.0}
        replays = {"compared": self.compared, "beyond_tolerance": self.beyond_tolerance}
        total: dict[str, Any] = {NO_ENGINE: whole | {"fallbacks": {}, "missed": []} | replays}
        for each in self.bundles:
            total = _added(total, each.stats())
        for (segment, cause), count in dict.copy(self.unserved).items():
            more = {"cpu_runs": count, "fallbacks": {cause: count} if cause else {}}
            total = _added(total, {segment if segment in total else NO_ENGINE: more})
        return total


def _added(earlier: Any, later: Any) -> Any:
    if isinstance(later, dict):
        return earlier | {k: _added(earlier[k], v) if k in earlier else v for k, v in later.items()}
    return earlier + later if isinstance(later, int | float) else later
