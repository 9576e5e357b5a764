"""Chooses the requests of a check or of the accuracy guard, and records their right answers.

It runs in the worker, because a made-up request may bring ONNX Runtime down.
"""

import contextlib
import itertools
import math
import pickle
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from trtsub.backends.cpu import Cpu
from trtsub.bundle.draft import Draft
from trtsub.checks.inputs.budget import Budget, Shapes
from trtsub.checks.inputs.varied_requests import Hints, Requests
from trtsub.checks.reference.answers import Misses, Reference, SegmentFailed
from trtsub.checks.reference.original import Case
from trtsub.decoder.conversations import conversation, hard_steps, own_prompts
from trtsub.errors import BundleError, RequestError
from trtsub.runtime.program.profiles import Miss
from trtsub.values import Feed, is_finite

# An engine in a loop is recorded for this many iterations of each request.
_MOST_ITERATIONS = 3
_MOST_SAMPLES = 8
# An output whose mean magnitude stays below this, as a saturated Sigmoid's does, hides its error.
_SILENT = 1e-3
# The longest request runs only once, so it may be this much larger than those of a check.
_TIMES_THE_BUDGET = 8


@dataclass(frozen=True)
class Unanswered:
    """How the segments failed on a sample, or on the first request where they answered none."""

    message: str
    is_in_an_engines_fallback: bool
    is_made_up: bool
    # Whether the uncut model answers the same request.
    is_valid: bool
    # Whether they answered no other request either.
    is_the_rule: bool


@dataclass(frozen=True)
class Effort:
    """How many requests a recording makes up."""

    # A share of the usual budget.
    budget: float
    # So many of each profile are run even when that is spent.
    fewest: int


# For plans. For an engine's ONNX, which has fewer ways to be wrong. For no check at all.
THOROUGH, LIGHT, ONE_REQUEST = Effort(1, 2), Effort(1 / 16, 1), Effort(0, 1)


@dataclass(frozen=True)
class Recording:
    # For each engine, a file of its cases.
    files: dict[str, Path] = field(default_factory=dict)
    # How many requests did not fit the budget.
    skipped: int = 0
    # Why the model answered no request at all.
    problem: str = ""
    unanswered: Unanswered | None = None
    # The segments that some request has run.
    ran: frozenset[str] = frozenset()
    # The engines that no made-up request was let into, each with what was wrong with the first.
    unreached: dict[str, Miss] = field(default_factory=dict)


def read_cases(file: Path) -> list[Case]:
    return pickle.loads(file.read_bytes())  # type: ignore[no-any-return]


def record(
    draft: Draft,
    cpu: Cpu,
    samples: Sequence[Path],
    hints: Hints,
    effort: Effort,
    make_up: bool,
    to: Path,
) -> Recording:
    """The samples get half of the budget, and made-up requests the rest."""
    tape, skipped = (
        _Tape(draft, cpu, Budget(hints.cost, effort.budget)),
        max(0, len(samples) - _MOST_SAMPLES),
    )
    first: Feed = pickle.loads(samples[0].read_bytes()) if samples else {}
    for file in samples[:_MOST_SAMPLES]:
        feed = pickle.loads(file.read_bytes())
        if tape.has_answered and not tape.budget.fits(_shapes(feed), 0.5):
            skipped += 1
        else:
            tape.add([feed], is_made_up=False)
    profiles = draft.manifest.ranges_by_profile.values() if make_up else ()
    if make_up and draft.manifest.decoder:
        profiles = ()
        steps = _conversation(draft, cpu)
        # A prompt and a token are the least that shows a sequence to work.
        for feed in itertools.islice(steps, None if effort.budget else 2):
            tape.add([feed], is_made_up=True)
        for feed in _hard_steps(draft, cpu, tape.budget) if effort.budget else ():
            tape.add([feed], is_made_up=True)
    made = [Requests(draft.manifest.inputs, e, hints, first, tape.budget) for e in profiles]
    for number, requests in enumerate(
        zip(*(each.varied(tape.accepts) for each in made), strict=True)
    ):
        for shapes, forms in requests:
            is_needed = number < effort.fewest or not (
                tape.cases if effort.budget else tape.has_answered
            )
            if tape.budget.fits_at_need(shapes) if is_needed else tape.budget.fits(shapes):
                tape.add(forms, is_made_up=True)
            else:
                skipped += 1
    return tape.saved(to, skipped)


def record_part(draft: Draft, cpu: Cpu, hints: Hints, whole: Path, to: Path) -> Recording:
    """For a draft that takes the inputs of the engine whose cases are in `whole`."""
    tape = _Tape(draft, cpu, Budget(hints.cost))
    for case in read_cases(whole):
        tape.add([case.inputs], case.is_made_up)
    return tape.saved(to, 0)


def record_traces(
    draft: Draft, cpu: Cpu, samples: Sequence[Path], hints: Hints, on_own_text: bool, to: Path
) -> list[Path]:
    """A file for each sample. With none, for each ordinary made-up request that the model takes."""
    reference, files, strengths = Reference(draft, cpu), list[Path](), dict[str, float]()
    to.mkdir(exist_ok=True)

    def add(feed: Feed) -> None:
        try:
            trace = reference.trace(feed, is_made_up=not samples)
        except RequestError:
            if samples:
                raise
            return
        files.append(to / str(len(files)))
        files[-1].write_bytes(pickle.dumps(trace))
        for name, value in trace.whole.expected.items():
            if isinstance(value, np.ndarray) and value.dtype.kind == "f":
                strength = float(np.abs(value, dtype=float).sum()) / max(1, value.size)
                strengths[name] = max(strength, strengths.get(name, 0))

    for file in samples:
        add(pickle.loads(file.read_bytes()))
    if draft.manifest.decoder and not samples:
        for feed in _conversation(draft, cpu, on_own_text):
            add(feed)
        return files
    for ranges in () if samples else draft.manifest.ranges_by_profile.values():
        requests = Requests(draft.manifest.inputs, ranges, hints, {}, Budget(hints.cost))
        for feed in requests.ordinary(reference.original(None).run):
            add(feed)
        for feed in requests.loud() if min(strengths.values(), default=1) < _SILENT else ():
            add(feed)
    return files


def record_magnitudes(
    draft: Draft, cpu: Cpu, hints: Hints, names: Sequence[str], only_extreme: bool
) -> dict[str, float]:
    """The largest value of each of these outputs of the draft's segments, on made-up requests."""
    reference, found = Reference(draft, cpu), dict.fromkeys(names, 0.0)

    def feeds() -> Iterator[Feed]:
        manifest = draft.manifest
        if manifest.decoder:
            yield from () if only_extreme else _conversation(draft, cpu)
            return
        for ranges in manifest.ranges_by_profile.values():
            within = partial(Requests, manifest.inputs, ranges, hints, {})
            yield from (
                ()
                if only_extreme
                else within(Budget(hints.cost)).ordinary(reference.original(None).run)
            )
            yield from within(Budget(hints.cost, _TIMES_THE_BUDGET)).extreme()

    for feed in feeds():
        with contextlib.suppress(RequestError):
            for case in (case for cases in reference.cases(feed).values() for case in cases):
                for name in found.keys() & case.expected.keys():
                    # NaN or an infinity only shows that the request is outside the model's domain.
                    if math.isfinite(largest := float(case.expected[name].max(initial=0))):
                        found[name] = max(found[name], largest)
    return found


def record_own_prompts(draft: Draft, cpu: Cpu, rows: int) -> list[Feed]:
    return own_prompts(draft.manifest, Reference(draft, cpu).original(None).run, rows)


def _conversation(draft: Draft, cpu: Cpu, on_own_text: bool = False) -> Iterator[Feed]:
    """It ends at a step that the model refuses, which the caller has seen by then."""
    with contextlib.suppress(RequestError):
        run = Reference(draft, cpu).original(None).run
        yield from conversation(draft.manifest, run, on_own_text)


def _hard_steps(draft: Draft, cpu: Cpu, budget: Budget) -> Iterator[Feed]:
    with contextlib.suppress(RequestError):
        yield from hard_steps(
            draft.manifest, Reference(draft, cpu).original(None).run, budget.tokens
        )


class _Tape:
    def __init__(self, draft: Draft, cpu: Cpu, budget: Budget) -> None:
        self._reference, self.budget = Reference(draft, cpu), budget
        self._engines = {each.name for each in draft.manifest.program.walk() if each.engine}
        self._outputs = set(draft.manifest.program.outputs)
        self.cases: dict[str, list[Case]] = defaultdict(list)
        self._problem, self.has_answered = "", False
        self._misses: Misses = {}
        self._ran = set[str]()
        self._first_failure: tuple[SegmentFailed, Feed, bool] | None = None

    def accepts(self, feed: Feed) -> bool:
        """Whether the model answers it, with finite numbers."""
        found = self._run(feed, True)
        answers = (case.expected for cases in (found or {}).values() for case in cases)
        outputs = (
            value for each in answers for name, value in each.items() if name in self._outputs
        )
        return found is not None and all(map(is_finite, outputs))

    def add(self, forms: Iterable[Feed], is_made_up: bool) -> None:
        """Records the first of the requests that the model takes."""
        for feed in forms:
            if (
                found := self._run(feed, is_made_up, self._misses if is_made_up else None)
            ) is not None:
                self.budget.spend(_shapes(feed))
                for name in self._engines.intersection(found):
                    self.cases[name] += found[name][:_MOST_ITERATIONS]
                return

    def saved(self, folder: Path, skipped: int) -> Recording:
        folder.mkdir(exist_ok=True)
        for name, each in self.cases.items():
            (folder / name).write_bytes(pickle.dumps(each))
        files = {name: folder / name for name in self.cases}
        problem = self._problem or "Its inputs are too large, or of a kind that cannot be made up."
        if not self.has_answered:
            return Recording(files, skipped, problem, self._unanswered())
        unreached = {n: each[0] for n, each in self._misses.items() if each[0] and all(each)}
        return Recording(
            files,
            skipped,
            ran=frozenset(self._ran),
            unreached=unreached,
            unanswered=self._unanswered(),
        )

    def _unanswered(self) -> Unanswered | None:
        if self._first_failure is None:
            return None
        error, feed, is_made_up = self._first_failure
        if is_made_up and self.has_answered:
            return None
        try:
            is_valid = bool(self._reference.original(None).run(feed))
        except RequestError:
            is_valid = False
        return Unanswered(
            f"{str(error).rstrip('. ')}.",
            error.segment.engine is not None,
            is_made_up,
            is_valid,
            not self.has_answered,
        )

    def _run(
        self, feed: Feed, is_made_up: bool, misses: Misses | None = None
    ) -> dict[str, list[Case]] | None:
        try:
            found = self._reference.cases(feed, is_made_up, misses)
        except (BundleError, RequestError) as error:
            if isinstance(error, SegmentFailed) and not self._first_failure:
                self._first_failure = error, feed, is_made_up
            self._problem = f"ONNX Runtime answered no request. {str(error).rstrip('. ')}."
            return None
        self.has_answered = True
        self._ran.update(found)
        return found


def _shapes(feed: Feed) -> Shapes:
    return {name: value.shape for name, value in feed.items() if isinstance(value, np.ndarray)}
