"""Tries a program's engines on the backend, and learns from those that fail."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

from trtsub.backends.protocol import Outcome
from trtsub.backends.worker import Worker
from trtsub.compiler.backend_choice import check_builder
from trtsub.compiler.decisions import Decisions
from trtsub.compiler.engine_source import (
    Engine,
    EngineSource,
    Unbuildable,
    engine_source,
    plain_graph,
)
from trtsub.compiler.lowering import Lowering
from trtsub.compiler.preparing import Prepared
from trtsub.compiler.recovery import Recovery
from trtsub.compiler.retreating import retreat
from trtsub.compiler.trials import Trials
from trtsub.graph.index import Graph
from trtsub.graph.opsets import OpsetError
from trtsub.partition.segments import Program, Segment
from trtsub.tuning.editor import RewriteError

_log = logging.getLogger("trtsub")
Ask = Callable[[EngineSource], Outcome]


class Building:
    def __init__(
        self,
        prepared: Prepared,
        worker: Worker,
        trials: Trials,
        lowering: Lowering,
        recovery: Recovery,
    ) -> None:
        self._prepared, self._worker, self._trials = prepared, worker, trials
        self._lowering, self._recovery = lowering, recovery
        self._builder_works = False

    def try_all(
        self, program: Program, decisions: Decisions, build: bool
    ) -> tuple[dict[Segment, Engine] | None, Decisions]:
        """Every engine, or None if one failed. Its cause has then been learned."""
        engines, segments, found = {}, program.engines, Decisions()
        for number, segment in enumerate(segments, 1):
            verb, size = "Building" if build else "Parsing", len(segment.nodes)
            _log.info("%s engine %d of %d (%d nodes)", verb, number, len(segments), size)
            try:
                graph = self._lowering.graph(segment, decisions)
                source = self._source(graph)
                outcome, plan = (
                    self._trials.build(source) if build else (self._trials.parse(source), None)
                )
            except (Unbuildable, OpsetError, RewriteError) as error:
                outcome = Outcome(str(error), parsed=False)
            if outcome.failure:
                found |= self._recover(segment, decisions, outcome)
            else:
                engines[segment] = Engine(graph, source, outcome, plan)
        return engines if len(engines) == len(segments) else None, found

    def trial_plan(self, graph: Graph) -> tuple[EngineSource, Path] | None:
        """A plan that is needed only for a moment, and that the caller deletes."""
        source = self._source(graph)
        plan = self._trials.build_once(source)
        return None if plan is None else (source, plan)

    def _recover(self, segment: Segment, decisions: Decisions, failure: Outcome) -> Decisions:
        if failure.parsed and not self._builder_works:
            check_builder(self._worker)
            self._builder_works = True
        ask = self._trials.builds if failure.parsed else self._trials.parse

        def lowered(part: Segment, more: Decisions) -> Outcome:
            return self._ask(ask, lambda: self._lowering.graph(part, decisions | more))

        def in_either_form(part: Segment) -> Outcome:
            """Some targets take a node only in a lower precision, and others only in fp32."""
            outcome = self._ask(ask, lambda: plain_graph(part))
            return (
                outcome if not outcome.failure or lowered(part, Decisions()).failure else Outcome()
            )

        # A rewrite or a lower precision never costs a node its place in the engine.
        if (plain := in_either_form(segment)).failure:
            self._recovery.recover(segment, plain, in_either_form)
            return Decisions()
        return retreat(segment, decisions, self._lowering, partial(lowered, segment))

    def _ask(self, ask: Ask, graph: Callable[[], Graph]) -> Outcome:
        try:
            return ask(self._source(graph()))
        except (Unbuildable, OpsetError, RewriteError) as error:
            return Outcome(str(error), parsed=False)

    def _source(self, graph: Graph) -> EngineSource:
        return engine_source(graph, self._prepared.ranges, self._prepared.inputs)
