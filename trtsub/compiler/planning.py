"""Tells, partitions and tries the engines, until all of them are accepted."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from trtsub.backends.protocol import Outcome, RunSettings
from trtsub.backends.worker import Worker
from trtsub.compiler.backend_choice import check_builder
from trtsub.compiler.engine_source import (
    Engine,
    EngineSource,
    Unbuildable,
    engine_source,
    lowered_graph,
)
from trtsub.compiler.marking import Marker
from trtsub.compiler.options import Options
from trtsub.compiler.preparing import Prepared
from trtsub.compiler.recovery import Recovery
from trtsub.compiler.timing import Stopwatch
from trtsub.compiler.trials import Trials
from trtsub.converters.driver import Driver
from trtsub.converters.library import built_in
from trtsub.graph.index import Graph, Node
from trtsub.graph.opsets import OpsetError
from trtsub.partition.partitioner import Partitioner
from trtsub.partition.profit import Estimator
from trtsub.partition.segments import Program, Segment
from trtsub.partition.units import Mark
from trtsub.tellers.exclusions import ExclusionTeller
from trtsub.tellers.rules import default_rules, paddle_rules
from trtsub.tellers.skip_quant import SkipQuantTeller

_log = logging.getLogger("trtsub")
_FOR_THE_CPU = Mark("it computes sizes that only CPU nodes read; offload=all keeps it in an engine")


@dataclass(frozen=True)
class Plan:
    program: Program
    engines: dict[Segment, Engine]
    placement: str
    split_causes: dict[str, str]
    inexact: dict[str, str]
    warnings: list[str]


class Planner:
    def __init__(
        self, prepared: Prepared, options: Options, worker: Worker, trials: Trials
    ) -> None:
        backend = worker.backend
        self._prepared, self._options, self._worker, self._trials = (
            prepared,
            options,
            worker,
            trials,
        )
        self._driver = Driver([*options.converters, *built_in(backend.limits)], prepared.operators)
        wishes = [
            ExclusionTeller(options.cpu_ops, options.cpu_nodes),
            SkipQuantTeller(options.skip_quant),
            *options.tellers,
        ]
        if options.rules == "paddle":
            wishes += paddle_rules(prepared.graph, worker.identity().generation)
        limits = default_rules(backend.name, backend.limits, self._parses)
        self._marker = Marker(wishes, limits, self._driver)
        self._recovery = Recovery(backend.name, self._marker.learned)
        self._estimator = Estimator(prepared.ranges, backend.costs)
        self._partitioner = Partitioner(
            prepared.ranges,
            backend.limits,
            self._recovery.splits,
            options.order == "file",
            self._estimator.worth_overlapping,
        )
        self._builder_works = False

    def settle(self, build: bool) -> Plan:
        # Timing needs plans, and a machine that can run them.
        measures = build and self._worker.identity().runs_here
        settings = RunSettings(plugin_libraries=self._options.plugin_libraries)
        stopwatch = Stopwatch(self._prepared, self._worker.backend, settings)
        slower: dict[str, Mark] = {}
        while True:
            program = self._partition(slower, estimates=not measures)
            # Parsing is quick, and its refusals change the engines, so it goes first.
            lone = build and len(program.engines) == 1
            engines = {} if lone else self._try_all(program, build=False)
            if engines is not None and build:
                engines = self._try_all(program, build=True)
            if engines is None:
                continue
            weighs = self._weighs(program)
            if weighs and measures and (losses := stopwatch.losses(engines)):
                slower |= _demoted(losses)
                continue
            return Plan(
                program=program,
                engines=engines,
                placement=("measured" if measures else "estimated") if weighs else "all",
                split_causes=self._recovery.split_causes,
                inexact=self._marker.inexact,
                warnings=list(self._driver.warnings.values()),
            )

    def _partition(self, slower: Mapping[str, Mark], estimates: bool) -> Program:
        graph = self._prepared.ranked
        marks = self._marker.mark(graph) | dict(slower)
        while True:
            program = self._partitioner.partition(graph, marks)
            if not self._weighs(program):
                return program
            sizes = self._estimator.sizes_for_the_cpu(program)
            demoted = {unit.node.name: _FOR_THE_CPU for unit in sizes}
            if estimates and not demoted:
                demoted = _demoted(self._estimator.losses(program))
            if not demoted:
                return program
            marks |= demoted

    def _weighs(self, program: Program) -> bool:
        is_whole = [each.is_engine for each in program.segments if each.units] == [True]
        options = self._options
        return options.offload == "profitable" and not (is_whole or options.require_full)

    def _try_all(self, program: Program, build: bool) -> dict[Segment, Engine] | None:
        """Every engine, or None if one failed. Its cause has then been learned."""
        engines, segments = {}, program.engines
        for number, segment in enumerate(segments, 1):
            verb = "Building" if build else "Parsing"
            _log.info(
                "%s engine %d of %d (%d nodes)", verb, number, len(segments), len(segment.nodes)
            )
            lowered = lowered_graph(segment)
            try:
                source = self._source(lowered)
                outcome, plan = (
                    self._trials.build(source) if build else (self._trials.parse(source), None)
                )
            except (Unbuildable, OpsetError) as error:
                outcome = Outcome(str(error), parsed=False)
            if outcome.failure:
                self._recover(segment, outcome)
            else:
                engines[segment] = Engine(lowered, source, outcome.shape_inputs, plan)
        return engines if len(engines) == len(segments) else None

    def _recover(self, segment: Segment, failure: Outcome) -> None:
        if failure.parsed and not self._builder_works:
            check_builder(self._worker)
            self._builder_works = True
        ask = self._trials.builds if failure.parsed else self._trials.parse
        self._recovery.recover(segment, failure, lambda part: self._ask(ask, part))

    def _ask(self, ask: Callable[[EngineSource], Outcome], part: Segment) -> Outcome:
        try:
            return ask(self._source(lowered_graph(part)))
        except (Unbuildable, OpsetError) as error:
            return Outcome(str(error), parsed=False)

    def _source(self, lowered: Graph) -> EngineSource:
        return engine_source(lowered, self._prepared.ranges, self._prepared.inputs)

    def _parses(self, node: Node) -> bool:
        if not node.domain:
            return self._worker.supports(node.op)
        # TensorRT ignores domains, and would read com.microsoft's Attention as ONNX's.
        is_custom = not node.substitute and not node.domain.startswith(("com.microsoft", "ai.onnx"))
        return is_custom and bool(self._options.plugin_libraries)


def _demoted(losses: Mapping[Segment, str]) -> dict[str, Mark]:
    return {unit.node.name: Mark(why) for engine, why in losses.items() for unit in engine.units}
