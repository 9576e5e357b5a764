"""Runs a request on engines and on the caller's own session, and tells whether they agree."""

import copy
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from trtsub.backends.cpu import Cpu
from trtsub.backends.cuda.device_arrays import ForeignTensor
from trtsub.bundle.manifest import REFERENCE_FILE
from trtsub.checks.compare.comparison import Mismatch, compare_outputs
from trtsub.checks.compare.metrics import Metric
from trtsub.checks.compare.tolerances import Tolerances, stored_tolerances
from trtsub.checks.reference.original import Case, Original
from trtsub.child import Died
from trtsub.dropin.bundles.bundle_finder import FoundBundle
from trtsub.dropin.caller import Caller
from trtsub.dropin.counts import DropInCounts
from trtsub.dropin.engines.background import BackgroundTask
from trtsub.dropin.engines.timings import Times, Timings
from trtsub.dropin.kept_requests import Request
from trtsub.errors import EngineError, Error, OptionError, RequestError
from trtsub.options.precision import Precision
from trtsub.output_error import is_off_scale
from trtsub.runtime.fallbacks import Refused
from trtsub.runtime.session import Session
from trtsub.values import Feed

# A warm-up of zeros would hide wrong weights, so such requests end a trial only in numbers.
_CONSTANT_REQUESTS_TO_PROVE = 8
# After each comparison comes a pause 99 times as long, so that they take 1% of the time.
_PAUSE_FACTOR, _LEAST_PAUSE_SECONDS = 99, 1.0
# Engines that do not serve can give no wrong answer, so their pauses are this many times longer.
_SET_ASIDE_FACTOR = 10
# One run of a request this short shows mostly which side is in the processor's caches.
_SHORT_SECONDS, _SHORT_RUNS = 2e-3, 8


@dataclass(frozen=True)
class UnequalAnswers:
    feed: Request
    of_engines: Feed
    of_caller: Feed


@dataclass(frozen=True)
class Difference:
    description: str
    # Whether it is a fault, which a compile with that request as a sample would not mend.
    is_gross: bool
    # False if the caller's session differs from the model's files, or if the cause is not known.
    blames_the_bundle: bool = True


class ComparedSession:
    """A loaded bundle, and how far its answers are trusted."""

    def __init__(
        self,
        session: Session,
        found: FoundBundle,
        metric: Metric | None,
        caller: Caller,
        task: BackgroundTask,
        counts: DropInCounts,
    ) -> None:
        self.session, self.found, self.timings = session, found, Timings()
        # How many more requests are compared before it answers them. A varied one ends that.
        self.trials_left = _CONSTANT_REQUESTS_TO_PROVE
        # By `time.monotonic`: when the pause after the latest replay ends.
        self.paused_until = 0.0
        # Those of the latest replay.
        self.replay_times: Times | None = None
        self._tolerances = stored_tolerances(found.bundle.manifest, metric)
        self._caller, self._task, self._counts = caller, task, counts
        self._cpu = session.core.cpu
        self._compared = self._beyond_tolerance = 0

    @property
    def has_agreed(self) -> bool:
        return self.trials_left < _CONSTANT_REQUESTS_TO_PROVE

    @property
    def is_often_off(self) -> bool:
        """A lower precision may miss its tolerance on a rare request, but not as a rule."""
        return self._beyond_tolerance >= max(3, self._compared / 10)

    def is_due(self, now: float) -> bool:
        """Whether a request that comes now is to be replayed or timed."""
        return now >= self.paused_until or self.timings.left_in_the_round > 0

    def pause_replays(self, since: float, is_set_aside: bool = False) -> None:
        now = time.monotonic()
        pause = max(_PAUSE_FACTOR * (now - since), _LEAST_PAUSE_SECONDS)
        pause *= _SET_ASIDE_FACTOR if is_set_aside else 1
        self.paused_until = max(self.paused_until, now + pause)

    def time(self, feed: Request, seconds: float, by_engines: bool) -> bool:
        """Times the side that did not answer the request, with the tensors where they lie.

        Returns whether that side answered too.
        """
        on_device, started = ForeignTensor in map(type, feed.values()), time.monotonic()
        sides = self.session.core.run_uncounted, self._caller.all_outputs
        engines, caller = (partial(_seconds, each, feed, on_device) for each in sides)
        try:
            times = Times(seconds, caller()) if by_engines else Times(engines(), seconds)
            if max(times) < _SHORT_SECONDS:
                times = Times(*(min(e() for _ in range(_SHORT_RUNS)) for e in (engines, caller)))
        except (EngineError, RequestError):
            return False
        finally:
            self.paused_until += _PAUSE_FACTOR * (time.monotonic() - started)
        self.timings.add(times)
        return True

    def difference(self, feed: Request) -> Difference | None:
        """How the engines' answer differs from the caller's. None if either side refuses the
        request.
        """
        try:
            answers = self.unequal_answers(feed)
        except (RequestError, Refused):
            return None
        return self.judged(answers) if answers else None

    def unequal_answers(self, feed: Request) -> UnequalAnswers | None:
        """Both sides' answers, or None if all outputs that are not random are within
        the tolerance.
        """
        started, got = time.monotonic(), self.session.core.run_uncounted(feed)
        between, case = time.monotonic(), Case(dict(feed), self._caller.all_outputs(feed))
        self.replay_times = Times(between - started, time.monotonic() - between)
        try:
            if beyond := set(_mismatches(got, case, self._tolerances)):
                beyond -= set(_mismatches(self._caller.all_outputs(feed), case, self._tolerances))
        except OptionError:
            # The user's metric fails on it, which must not fail the request. `judged` says so.
            beyond = set(got)
        self._counts.compared += 1
        self._compared += 1
        self.pause_replays(since=started)
        if beyond:
            # The caller may write to its inputs while these are judged.
            return UnequalAnswers(copy.deepcopy(feed), got, case.expected)
        self.trials_left = (
            max(0, self.trials_left - 1) if all(map(_is_constant, feed.values())) else 0
        )
        return None

    def judged(self, answers: UnequalAnswers) -> Difference | None:
        """None if rounding explains both answers. A child opens the model again to find out."""
        bundle = self.found.bundle
        try:
            with self._task.child() as (child, folder):
                for name in REFERENCE_FILE, *bundle.weights:
                    (folder / name).write_bytes(bundle.view(name))
                bundle.release_pages()
                found = child.call(_judge, answers, folder, self._cpu, self._tolerances)
        except (Died, Error, OSError) as error:
            why = f"the answers differ, and the cause was not found ({error})"
            found = Difference(why, is_gross=True, blames_the_bundle=False)
        if found:
            self._counts.beyond_tolerance += 1
            self._beyond_tolerance += 1
        else:
            self.trials_left = 0
        return found


def _seconds(run: Callable[[Request, bool], Feed], feed: Request, on_device: bool) -> float:
    started = time.perf_counter()
    run(feed, on_device)
    return time.perf_counter() - started


def _judge(
    answers: UnequalAnswers, folder: Path, cpu: Cpu, tolerances: Tolerances
) -> Difference | None:
    original = Original((folder / REFERENCE_FILE).read_bytes(), folder, cpu)
    case = Case(dict(answers.feed), original.run(answers.feed), original=original)
    # ONNX Runtime's CUDA provider computes in TF32 by default.
    usual = max(tolerances.usual, Precision.TF32.tolerance)
    for name, found in _mismatches(answers.of_caller, case, Tolerances(usual, usual=usual)).items():
        return Difference(
            f"the session's own '{name}' {found.note} on the model's files, as when its options "
            "replace weights, or a file has been replaced since it opened",
            is_gross=True,
            blames_the_bundle=False,
        )
    differences = [
        Difference(
            f"'{name}' {found.note}",
            found.error > _gross_error(tolerances.of(name))
            or is_off_scale(answers.of_engines[name], case.expected[name]),
        )
        for name, found in _mismatches(answers.of_engines, case, tolerances).items()
    ]
    return max(differences, key=lambda each: each.is_gross, default=None)


def _mismatches(got: Feed, case: Case, tolerances: Tolerances) -> dict[str, Mismatch]:
    found = compare_outputs(got, case, tolerances)
    return {name: each for name, each in found.items() if isinstance(each, Mismatch)}


def _gross_error(tolerance: float) -> float:
    """Ten times the tolerance, or half a value's size if that is less, but at least twice it."""
    return max(min(10 * tolerance, 0.5), 2 * tolerance)


def _is_constant(value: object) -> bool:
    return isinstance(value, np.ndarray) and bool(np.all(value.ravel() == value.flat[:1]))
