"""Parses, builds, checks and times engines in the worker process, and does each only once."""

import contextlib
import logging
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from pathlib import Path
from typing import TypeVar, cast

from trtsub.backends.cpu import Cpu
from trtsub.backends.failures import FailureKind
from trtsub.backends.protocol import Kernels, Outcome
from trtsub.backends.worker import Worker
from trtsub.bundle.draft import Draft
from trtsub.bundle.manifest import Checked, EngineEntry, SegmentEntry
from trtsub.checks.engine_check import Relation, check_engine
from trtsub.checks.reference.recording import Recording
from trtsub.compiler.build.build_cache import BuildCache
from trtsub.compiler.build.engine_source import EngineSource
from trtsub.ir.weights import Weights

_Key = TypeVar("_Key")
_Result = TypeVar("_Result")
_log = logging.getLogger("trtsub")


@dataclass(frozen=True)
class Built:
    """An engine that the backend took."""

    # Equal sources have equal keys.
    key: str
    source: EngineSource
    # None if it was only parsed.
    plan: Path | None
    # The inputs whose values decide shapes.
    shape_inputs: tuple[str, ...]
    kernels: Kernels | None
    # Whether the parser told the types of its outputs, so that they could be compared with ONNX's.
    has_parsed_types: bool

    @property
    def entry(self) -> EngineEntry:
        """What the bundle stores. The runtime need check only the values that decide shapes."""
        entry, names = self.source.entry, self.shape_inputs
        profiles = {
            label: each.model_copy(update={"values": {name: each.values[name] for name in names}})
            for label, each in entry.profiles.items()
        }
        values = {name: entry.values[name] for name in names}
        return entry.model_copy(update={"values": values, "profiles": profiles})


@dataclass(frozen=True)
class Failure:
    """Why there is no engine, or why it must not be used."""

    message: str
    kind: FailureKind = FailureKind.REFUSED
    # Whether it got past the parser.
    was_parsed: bool = False
    # The parser's reason for each node that it names.
    refused_nodes: Mapping[str, str] = field(default_factory=dict)

    @staticmethod
    def of(outcome: Outcome) -> "Failure":
        return Failure(outcome.failure, outcome.kind, outcome.parsed, outcome.refused)


class _Goal(Enum):
    PARSE = "to know whether the parser takes it"
    BUILD = "to know whether the builder takes it"
    TRIAL_PLAN = "a plan that a search runs once"
    PLAN = "a plan that may ship, and is cached"


class Builder:
    """Turns sources into engines. With `makes_plans` off, as for `explain`, it only parses them."""

    def __init__(
        self,
        worker: Worker,
        weights: Weights,
        scratch: Path,
        cache_dir: Path | None,
        makes_plans: bool = True,
    ) -> None:
        self.worker, self.backend, self.identity = worker, worker.backend, worker.identity()
        self.makes_plans, self.runs_plans = makes_plans, makes_plans and self.identity.runs_here
        self.cache = BuildCache(cache_dir, self.identity, worker.settings)
        self._weights, self._scratch = weights, scratch
        self._kept_plans: set[Path] = set()
        self._remembered: dict[Hashable, object] = {}

    def build(self, sources: Mapping[_Key, EngineSource | Failure]) -> dict[_Key, Built | Failure]:
        """No plan is made until all parse: that is quick, and a refusal changes the engines."""
        if len(sources) > 1 or not self.makes_plans:
            parsed = self._attempt_each(sources, _Goal.PARSE)
            if not self.makes_plans or any(isinstance(e, Failure) for e in parsed.values()):
                return parsed
        return self._attempt_each(sources, _Goal.PLAN)

    def failure_of(self, source: EngineSource | Failure, in_builder: bool) -> Failure | None:
        """For a search, which needs no plan. Unless `in_builder`, only the parser is asked."""
        with self._discarding_plans():
            result = self._attempt(source, _Goal.BUILD if in_builder else _Goal.PARSE)
        return result if isinstance(result, Failure) else None

    @contextlib.contextmanager
    def trial_plans(
        self, sources: Mapping[_Key, EngineSource | Failure]
    ) -> Iterator[dict[_Key, Built | Failure]]:
        """Plans for a search to run. They are not cached, and are deleted afterwards."""
        with self._discarding_plans():
            yield {key: self._attempt(source, _Goal.TRIAL_PLAN) for key, source in sources.items()}

    def check(
        self,
        draft: Draft,
        segment: SegmentEntry,
        recording: Recording,
        relation: Relation,
        cpu: Cpu,
    ) -> Checked | Failure:
        """Runs the segment's plan on the recorded requests, and compares it with ONNX Runtime."""
        if (cases := recording.files.get(segment.name)) is None:
            cause = recording.problem or "No request took the branch that it is in."
            return Checked(by=None, note=f"{cause} Give samples that reach it.")
        settings = self.worker.settings.for_running if self.runs_plans else None
        arguments = draft.only(segment), replace(cpu, spin=False), settings, cases, relation
        result = self.worker.run_plans(check_engine, *arguments)
        if isinstance(result, Outcome):
            return Failure.of(result)
        if result.requests and self.identity.card:
            result = result.model_copy(update={"card": self.identity.card})
        if recording.skipped and result.requests:
            left_out = f"{recording.skipped} more were left out, to stay within its budget."
            return result.model_copy(update={"note": f"{left_out} {result.note}".strip()})
        return result

    def check_once(
        self, about: Sequence[object], check: Callable[[], Checked | _Result]
    ) -> Checked | _Result:
        """`about` is all that decides the result. Only a pass is kept on disk."""
        key = self.cache.key("check", *about)

        def cached_or_new() -> Checked | _Result:
            if passed := self.cache.passed_check(key):
                return passed
            if isinstance(result := check(), Checked):
                self.cache.save_passed_check(key, result)
            return result

        return self.once(key, cached_or_new)

    def once(self, key: Hashable, measure: Callable[[], _Result]) -> _Result:
        """Remembers a judge's measurement, so that later rounds and `emit` get it for free."""
        if key not in self._remembered:
            self._remembered[key] = measure()
        return cast("_Result", self._remembered[key])

    def _attempt_each(
        self, sources: Mapping[_Key, EngineSource | Failure], goal: _Goal
    ) -> dict[_Key, Built | Failure]:
        results, verb = {}, "Parsing" if goal is _Goal.PARSE else "Building"
        for number, (key, source) in enumerate(sources.items(), 1):
            size = len(source.model.graph.node) if isinstance(source, EngineSource) else 0
            _log.info("%s engine %d of %d (%d nodes)", verb, number, len(sources), size)
            results[key] = self._attempt(source, goal)
        return results

    def _attempt(self, source: EngineSource | Failure, goal: _Goal) -> Built | Failure:
        if isinstance(source, Failure):
            return source
        builds, keeps_plan = goal is not _Goal.PARSE, goal is _Goal.PLAN
        needs_plan = keeps_plan or goal is _Goal.TRIAL_PLAN
        digests = [self._weights.digest_of_model(e) for e in (source.model, source.host) if e]
        key = self.cache.key(builds, *digests, source.entry)
        plan, outcome = self._scratch / f"{key}.plan", self.cache.outcome(key)
        lacks_plan = needs_plan and outcome and not (outcome.failure or plan.exists())
        if outcome is None or (lacks_plan and not self.cache.fetch_plan(key, plan)):
            outcome = self.worker.attempt(
                source.job(self._weights.folder, plan if builds else None)
            )
            self.cache.save(key, outcome, plan if keeps_plan else None)
        if keeps_plan:
            self._kept_plans.add(plan)
        if failure := Failure.of(outcome) if outcome.failure else _misread(source, outcome):
            return failure
        return Built(
            key,
            source,
            plan=plan if needs_plan else None,
            shape_inputs=outcome.shape_inputs,
            kernels=outcome.kernels,
            has_parsed_types=bool(outcome.outputs),
        )

    @contextlib.contextmanager
    def _discarding_plans(self) -> Iterator[None]:
        """At its end it deletes every plan that is not to ship, so two cannot be nested."""
        try:
            yield
        finally:
            for plan in set(self._scratch.glob("*.plan")) - self._kept_plans:
                plan.unlink()


def _misread(source: EngineSource, outcome: Outcome) -> Failure | None:
    for name, (dtype, rank) in outcome.outputs.items():
        for wanted_dtype, wanted_rank in source.output_types.get(name, ()):
            if (dtype, rank) != (wanted_dtype, wanted_rank):
                message = (
                    f"its parser makes '{name}' {dtype} of rank {rank}, where ONNX has "
                    f"{wanted_dtype} of rank {wanted_rank}"
                )
                return Failure(message, FailureKind.WRONG)
    return None


def not_run(
    is_check_on: bool, has_parsed_types: bool, has_plan: bool, has_requests: bool
) -> Checked:
    """What the report says of an engine whose plan was not run."""
    if not is_check_on:
        return Checked(by=None, note="The check is turned off.")
    when = (
        "It is checked when it first loads on a GPU."
        if has_requests
        else "No made-up request suits it, so run `trtsub verify` on the GPU with real ones."
    )
    note = f"This machine cannot run its plan. {when}" if has_plan else "It is not built."
    return Checked(by="parser" if has_parsed_types else None, note=note)
