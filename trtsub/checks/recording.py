"""Records what each engine of a bundle should give, from its original nodes on ONNX Runtime.

It runs in the worker, because a made-up request may bring ONNX Runtime down.
"""

import math
import pickle
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trtsub.bundle.draft import Draft
from trtsub.bundle.manifest import Manifest
from trtsub.checks.varied_requests import Feed, Hints, Requests
from trtsub.checks.watching import Recorder, Values
from trtsub.cpu import Cpu
from trtsub.errors import BundleError, RequestError
from trtsub.runtime.session import Session, watched_run

# An engine in a loop is recorded for this many turns of each request.
_TURNS = 3
_MOST_BYTES = 1 << 30
# A made-up request that takes less than this share of the time is never left out.
_CHEAP = 0.05


@dataclass(frozen=True)
class Case:
    inputs: Values
    expected: Values
    is_made_up: bool


@dataclass(frozen=True)
class Recording:
    # For each engine, a file of its cases.
    files: dict[str, Path]
    # How many requests were left out, because they would have taken too long.
    skipped: int = 0


def read_cases(file: Path) -> list[Case]:
    return pickle.loads(file.read_bytes())  # type: ignore[no-any-return]


def record(
    draft: Draft, cpu: Cpu, samples: Sequence[Path], hints: Hints | None, seconds: float, to: Path
) -> Recording:
    """The samples, and with `hints` made-up requests too, as far as they fit in `seconds`."""
    try:
        with _Tape(draft, cpu, seconds) as tape:
            first: Feed = pickle.loads(samples[0].read_bytes()) if samples else {}
            for file in samples:
                tape.add([pickle.loads(file.read_bytes())], False, 0.5 if hints else 1)
            if hints:
                _add_made_up(tape, draft.manifest, hints, first)
    except BundleError:
        return Recording({})
    return Recording(_saved(tape.cases, to), tape.skipped)


def _add_made_up(tape: "_Tape", manifest: Manifest, hints: Hints, sample: Feed) -> None:
    """The profiles take turns, and each named one gets a request, however long that takes."""
    profiles, waiting = manifest.ranges_by_profile, set(manifest.profiles)
    made = [Requests(manifest.inputs, e, hints, sample, tape.accepts) for e in profiles.values()]
    for turn in zip(*made, strict=True):
        for label, forms in zip(profiles, turn, strict=True):
            if tape.add(forms, True, math.inf if label in waiting else 1):
                waiting.discard(label)


def record_part(draft: Draft, cpu: Cpu, whole: Path, to: Path) -> Recording:
    """For a draft that takes the inputs of the engine whose cases are in `whole`."""
    try:
        with _Tape(draft, cpu, math.inf) as tape:
            for case in read_cases(whole):
                tape.add([case.inputs], case.is_made_up, 1)
    except BundleError:
        return Recording({})
    return Recording(_saved(tape.cases, to))


def _saved(cases: dict[str, list[Case]], folder: Path) -> dict[str, Path]:
    folder.mkdir(exist_ok=True)
    for name, each in cases.items():
        (folder / name).write_bytes(pickle.dumps(each))
    return {name: folder / name for name in cases}


class _Tape(Session):
    def __init__(self, draft: Draft, cpu: Cpu, seconds: float) -> None:
        self._started, self._seconds = _clocks(), seconds
        super().__init__(draft, cpu, lambda: None, "silent", 1)
        self._engines = {each.name for each in draft.manifest.program.walk() if each.engine}
        self.cases: dict[str, list[Case]] = defaultdict(list)
        self.skipped = self._bytes = 0
        # The largest request so far, and the time that it took.
        self._largest: tuple[Feed, float] | None = None

    def accepts(self, feed: Feed) -> bool:
        if not self._fits(feed, 0.7):
            return False
        try:
            return all(map(_is_finite, self._timed(feed, Recorder())))
        except RequestError:
            return False

    def add(self, forms: Iterable[Feed], is_made_up: bool, share: float) -> bool:
        """Whether it has recorded one of them."""
        for feed in forms:
            if self.cases and not (
                self._fits(feed, share) or (is_made_up and self._is_cheap(feed))
            ):
                self.skipped += 1
                return False
            try:
                self._timed(feed, recorder := Recorder())
            except RequestError:
                continue
            turns: Counter[str] = Counter()
            for name, inputs, outputs in recorder.runs:
                turns[name] += 1
                if name in self._engines and turns[name] <= _TURNS:
                    self.cases[name].append(Case(inputs, outputs, is_made_up))
                    self._bytes += sum(map(_size, (*inputs.values(), *outputs.values())))
            return True
        return False

    def _timed(self, feed: Feed, recorder: Recorder) -> list[Any]:
        started = _clocks()
        results = watched_run(self, feed, recorder)
        if self._largest is None:
            # That run has opened the model too.
            self._largest = feed, 0
        elif self._growth(feed) >= 1 or not self._largest[1]:
            self._largest = feed, _since(started)
        return results

    def _fits(self, feed: Feed, share: float) -> bool:
        return _since(self._started) + self._expected(feed) < self._seconds * share

    def _is_cheap(self, feed: Feed) -> bool:
        """Opening a large model may use up the time, though its requests take next to none."""
        return self._expected(feed) < self._seconds * _CHEAP

    def _expected(self, feed: Feed) -> float:
        if self._bytes + sum(map(_size, feed.values())) >= _MOST_BYTES:
            return math.inf
        return self._largest[1] * self._growth(feed) if self._largest else 0

    def _growth(self, feed: Feed) -> float:
        known = self._largest[0] if self._largest else feed
        return max((_size(feed[n]) / _size(known[n]) for n in feed.keys() & known), default=1)


def _clocks() -> tuple[float, float]:
    return time.perf_counter(), time.process_time()


def _since(started: tuple[float, float]) -> float:
    """Neither many cores nor a busy machine make a request count as slow."""
    return min(now - then for now, then in zip(_clocks(), started, strict=True))


def _size(value: Any) -> int:
    return max(1, getattr(value, "nbytes", 0))


def _is_finite(value: Any) -> bool:
    is_real = isinstance(value, np.ndarray) and value.dtype.kind == "f"
    return not is_real or bool(np.isfinite(value).all())
