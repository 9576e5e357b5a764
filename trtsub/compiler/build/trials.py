"""Asks the backend to parse or build a source, unless the answer is known already."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from pydantic import TypeAdapter

from trtsub.backends.protocol import Job, Outcome
from trtsub.backends.worker import Worker
from trtsub.bundle.manifest import Checked
from trtsub.compiler.build.engine_source import EngineSource
from trtsub.graph.weights import Weights
from trtsub.store import Store, own_version

# What is wrong with a plan, or else "", and what was done to find out.
_Verdict = tuple[str, Checked]
_OUTCOME = TypeAdapter(Outcome)


class Trials:
    def __init__(self, worker: Worker, weights: Weights, scratch: Path) -> None:
        self._worker, self._weights, self._scratch = worker, weights, scratch
        settings = worker.settings
        self._store = None if settings.cache_dir is None else Store(settings.cache_dir)
        self._outcomes: dict[str, Outcome] = {}
        self._verdicts: dict[str, _Verdict] = {}
        self._kept: set[Path] = set()
        self._context = (
            own_version(),
            worker.identity(),
            replace(settings, cache_dir=None, plugin_libraries=(), device=0),
            [
                hashlib.sha256(Path(path).read_bytes()).hexdigest()
                for path in settings.plugin_libraries
            ],
        )

    def parse(self, source: EngineSource) -> Outcome:
        return self._outcome(self._key("parse", source), source, None, keep=False)

    def build(self, source: EngineSource, keep: bool) -> tuple[Outcome, Path]:
        """Also returns where the plan is, if the build succeeded."""
        key = self._key("build", source)
        plan = self._scratch / f"{key}.plan"
        outcome = self._outcome(key, source, plan, keep)
        if not (outcome.failure or plan.exists() or self._fetch(key, plan)):
            outcome = self._outcomes[key] = self._attempt(key, source, plan, keep)
        if keep:
            self._kept.add(plan)
        return outcome, plan

    def builds(self, source: EngineSource) -> Outcome:
        """For a build that is made only to see whether it succeeds."""
        key = self._key("build", source)
        with self.passing_plans():
            return self._outcome(key, source, self._scratch / f"{key}.plan", keep=False)

    @contextlib.contextmanager
    def passing_plans(self) -> Iterator[None]:
        """Afterwards, only the plans that were to be kept remain."""
        try:
            yield
        finally:
            for plan in set(self._scratch.glob("*.plan")) - self._kept:
                plan.unlink()

    def checked(self, plan: Path, requests: str, check: Callable[[], _Verdict]) -> _Verdict:
        """`requests` is a digest of all that decides those. Only a pass is cached."""
        key = Store.key("check", plan.stem, requests)
        if key not in self._verdicts:
            saved = self._store.read(key) if self._store else None
            verdict = ("", Checked.model_validate_json(saved)) if saved else check()
            if self._store and not (saved or verdict[0]):
                self._store.write(key, verdict[1].model_dump_json().encode())
            self._verdicts[key] = verdict
        return self._verdicts[key]

    def finish(self) -> None:
        if self._store:
            self._store.trim()

    def _outcome(self, key: str, source: EngineSource, plan: Path | None, keep: bool) -> Outcome:
        if key not in self._outcomes:
            saved = self._store.read(key) if self._store else None
            self._outcomes[key] = (
                _OUTCOME.validate_json(saved) if saved else self._attempt(key, source, plan, keep)
            )
        return self._outcomes[key]

    def _attempt(self, key: str, source: EngineSource, plan: Path | None, keep: bool) -> Outcome:
        model = source.model.SerializeToString()
        profiles = list(source.profiles.values())
        job = Job(
            model,
            self._weights.folder,
            source.shapes,
            source.values,
            plan,
            profiles,
            source.allows_tf32,
        )
        outcome = self._worker.attempt(job)
        if self._store and not outcome.may_pass:
            if plan and keep and not outcome.failure:
                self._store.write(Store.key("plan", key), self._store.keep_file(plan).encode())
            self._store.write(key, _OUTCOME.dump_json(outcome))
        return outcome

    def _fetch(self, key: str, plan: Path) -> bool:
        digest = self._store and self._store.read(Store.key("plan", key))
        return bool(self._store and digest and self._store.fetch_file(digest.decode(), plan))

    def _key(self, stage: str, source: EngineSource) -> str:
        digest = self._weights.digest_of_model(source.model)
        ranges = source.shapes, source.values, list(source.profiles.values())
        return Store.key(stage, self._context, digest, *ranges)
