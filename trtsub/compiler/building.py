"""Tries a program's engines on the backend, and learns from those that fail."""

import bisect
import logging
from collections.abc import Callable
from pathlib import Path

from trtsub.backends.protocol import Outcome
from trtsub.backends.worker import Worker
from trtsub.compiler.backend_choice import check_builder
from trtsub.compiler.engine_source import (
    Engine,
    EngineSource,
    Unbuildable,
    engine_source,
    lowered_graph,
)
from trtsub.compiler.lowering import Lowering
from trtsub.compiler.preparing import Prepared
from trtsub.compiler.recovery import Recovery
from trtsub.compiler.trials import Trials
from trtsub.graph.index import Graph
from trtsub.graph.opsets import OpsetError
from trtsub.partition.segments import Program, Segment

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

    def try_all(self, program: Program, build: bool) -> dict[Segment, Engine] | None:
        """Every engine, or None if one failed. Its cause has then been learned."""
        engines, segments = {}, program.engines
        for number, segment in enumerate(segments, 1):
            verb, size = "Building" if build else "Parsing", len(segment.nodes)
            _log.info("%s engine %d of %d (%d nodes)", verb, number, len(segments), size)
            try:
                graph = self._lowering.graph(segment)
                source = self._source(graph)
                outcome, plan = (
                    self._trials.build(source) if build else (self._trials.parse(source), None)
                )
            except (Unbuildable, OpsetError) as error:
                outcome = Outcome(str(error), parsed=False)
            if outcome.failure:
                self._recover(segment, outcome)
            else:
                engines[segment] = Engine(graph, source, outcome.shape_inputs, plan)
        return engines if len(engines) == len(segments) else None

    def trial_plan(self, graph: Graph) -> tuple[EngineSource, Path] | None:
        """A plan that is needed only for a moment, and that the caller deletes."""
        source = self._source(graph)
        plan = self._trials.build_once(source)
        return None if plan is None else (source, plan)

    def _recover(self, segment: Segment, failure: Outcome) -> None:
        if failure.parsed and not self._builder_works:
            check_builder(self._worker)
            self._builder_works = True
        ask = self._trials.builds if failure.parsed else self._trials.parse

        def in_fp32(part: Segment) -> Outcome:
            return self._ask(ask, lambda: lowered_graph(part))

        # A lower precision costs its node that precision, and never its place in the engine.
        plain = in_fp32(segment) if self._lowering.is_active else failure
        if plain.failure:
            self._recovery.recover(segment, plain, in_fp32)
        else:
            self._keep_in_fp32(segment, failure, ask)

    def _keep_in_fp32(self, segment: Segment, failure: Outcome, ask: Ask) -> None:
        """Finds the first node whose lowering makes the engine fail."""
        lowering = self._lowering
        _log.info("Looking for the node that fails in %s", lowering.precision)
        try:
            nodes = lowering.low_nodes(segment)
        except OpsetError:
            nodes = []
        before = set(lowering.refused)

        def fails_with(count: int) -> bool:
            lowering.refused = before | {node.name for node in nodes[count:]}
            return bool(self._ask(ask, lambda: lowering.graph(segment)).failure)

        named = [n for n, node in enumerate(nodes) if node.name in failure.refused]
        position = named[0] if named else bisect.bisect(range(1, len(nodes)), False, key=fails_with)
        lowering.refused = before
        lowering.refuse(segment, nodes[position] if nodes else None, failure.failure)

    def _ask(self, ask: Ask, graph: Callable[[], Graph]) -> Outcome:
        try:
            return ask(self._source(graph()))
        except (Unbuildable, OpsetError) as error:
            return Outcome(str(error), parsed=False)

    def _source(self, graph: Graph) -> EngineSource:
        return engine_source(graph, self._prepared.ranges, self._prepared.inputs)
