"""Asks the backend to parse or build a source, unless the answer is known already."""

import hashlib
from dataclasses import replace
from pathlib import Path

import onnx
from pydantic import TypeAdapter

from trtsub.backends.protocol import Job, Outcome
from trtsub.backends.worker import Worker
from trtsub.compiler.engine_source import EngineSource
from trtsub.graph.weights import Weights
from trtsub.store import Store

# Raise it when the same job would be built differently.
_CACHE_LAYOUT = 2
_OUTCOME = TypeAdapter(Outcome)


class Trials:
    def __init__(self, worker: Worker, weights: Weights, scratch: Path) -> None:
        self._worker, self._weights, self._scratch = worker, weights, scratch
        settings = worker.settings
        self._store = None if settings.cache_dir is None else Store(settings.cache_dir)
        self._outcomes: dict[str, Outcome] = {}
        self._context = (
            _CACHE_LAYOUT,
            worker.identity(),
            replace(settings, cache_dir=None, plugin_libraries=()),
            [
                hashlib.sha256(Path(path).read_bytes()).hexdigest()
                for path in settings.plugin_libraries
            ],
        )

    def parse(self, source: EngineSource) -> Outcome:
        return self._outcome(Store.key("parse", self._describe(source)), source, None)

    def build(self, source: EngineSource) -> tuple[Outcome, Path]:
        """Also returns where the plan is, if the build succeeded."""
        key = Store.key("build", self._describe(source))
        plan = self._scratch / f"{key}.plan"
        outcome = self._outcome(key, source, plan)
        if not outcome.failure and not plan.exists() and not self._fetch(key, plan):
            outcome = self._outcomes[key] = self._attempt(key, source, plan)
        return outcome, plan

    def builds(self, source: EngineSource) -> Outcome:
        """A build that is made only to see whether it succeeds."""
        key = Store.key("build", self._describe(source))
        plan = self._scratch / "trial.plan"
        try:
            return self._outcome(key, source, plan, keep_plan=False)
        finally:
            plan.unlink(missing_ok=True)

    def build_once(self, source: EngineSource) -> Path | None:
        """A plan that is not cached, and that the next such call overwrites."""
        plan = self._scratch / "trial.plan"
        key = Store.key("build", self._describe(source))
        return None if self._attempt(key, source, plan, keep_plan=False).failure else plan

    def finish(self) -> None:
        if self._store:
            self._store.trim()

    def _outcome(
        self, key: str, source: EngineSource, plan: Path | None, keep_plan: bool = True
    ) -> Outcome:
        if key not in self._outcomes:
            saved = self._store.read(key) if self._store else None
            self._outcomes[key] = (
                _OUTCOME.validate_json(saved)
                if saved
                else self._attempt(key, source, plan, keep_plan)
            )
        return self._outcomes[key]

    def _attempt(
        self, key: str, source: EngineSource, plan: Path | None, keep_plan: bool = True
    ) -> Outcome:
        model = source.model.SerializeToString()
        job = Job(model, self._weights.folder, source.shapes, source.values, plan)
        outcome = self._worker.attempt(job)
        if self._store and not outcome.may_pass:
            if plan and keep_plan and not outcome.failure:
                with plan.open("rb") as built:
                    self._store.write_from(Store.key("plan", key), built)
            self._store.write(key, _OUTCOME.dump_json(outcome))
        return outcome

    def _fetch(self, key: str, plan: Path) -> bool:
        with plan.open("wb") as out:
            found = self._store is not None and self._store.read_into(Store.key("plan", key), out)
        if not found:
            plan.unlink()
        return found

    def _describe(self, source: EngineSource) -> tuple[object, ...]:
        """All that affects the result. A weight counts by its bytes, and not by where they lie."""
        model = onnx.ModelProto()
        model.CopyFrom(source.model)
        for tensor in model.graph.initializer:
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                tensor.doc_string = self._weights.digest(tensor)
                del tensor.external_data[:]
        digest = hashlib.sha256(model.SerializeToString()).hexdigest()
        return self._context, digest, source.shapes, source.values
