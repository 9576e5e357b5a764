"""Marks, partitions and tries the engines, until all of them are accepted."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from trtsub.backends.protocol import Rules, RunSettings
from trtsub.backends.worker import Worker
from trtsub.bundle.manifest import Accuracy
from trtsub.compiler.accuracy import Guard
from trtsub.compiler.building import Building
from trtsub.compiler.decisions import Decisions
from trtsub.compiler.engine_source import Engine
from trtsub.compiler.lowering import Lowering
from trtsub.compiler.marking import Marker
from trtsub.compiler.options import Options
from trtsub.compiler.preparing import Prepared
from trtsub.compiler.recovery import Recovery
from trtsub.compiler.timing import Stopwatch
from trtsub.compiler.trials import Trials
from trtsub.converters.driver import Driver
from trtsub.converters.library import built_in
from trtsub.graph.index import Node
from trtsub.partition.partitioner import Partitioner
from trtsub.partition.profit import Estimator
from trtsub.partition.segments import Program, Segment
from trtsub.partition.units import Mark
from trtsub.tellers.exclusions import ExclusionTeller
from trtsub.tellers.rules import default_rules, paddle_rules
from trtsub.tellers.skip_quant import SkipQuantTeller

_FOR_THE_CPU = Mark("it computes sizes that only CPU nodes read; offload=all keeps it in an engine")


@dataclass(frozen=True)
class Plan:
    program: Program
    engines: dict[Segment, Engine]
    placement: str
    accuracy: Accuracy | None
    thresholds: dict[str, float]
    split_causes: dict[str, str]
    inexact: dict[str, str]
    warnings: list[str]
    rules: Rules


class Planner:
    def __init__(
        self, prepared: Prepared, options: Options, worker: Worker, trials: Trials, scratch: Path
    ) -> None:
        backend = worker.backend
        self._prepared, self._options, self._worker = prepared, options, worker
        self._rules = backend.rules(options.build_settings, worker.identity())
        converters = [*options.converters, *self._rules.converters, *built_in(backend.limits)]
        self._driver = Driver(converters, prepared.operators)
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
        self._lowering = Lowering(prepared, options, backend.limits, self._rules)
        self._building = Building(prepared, worker, trials, self._lowering, self._recovery)
        self._guard = None
        if options.tolerance is not None:
            build = self._building.trial_plan
            self._guard = Guard(prepared, self._lowering, options.tolerance, build, scratch)

    def settle(self, build: bool) -> Plan:
        # Timing, and a true check of accuracy, need plans and a machine that can run them.
        runs = build and self._worker.identity().runs_here
        settings = RunSettings(plugin_libraries=self._options.plugin_libraries)
        runtime = partial(self._worker.backend.runtime, settings)
        stopwatch = Stopwatch(self._prepared, runtime)
        slower: dict[str, Mark] = {}
        decisions = Decisions()
        while True:
            program = self._partition(slower, estimates=not runs)
            self._lowering.observe(program)
            engines, found = self._accepted(program, decisions, build)
            accuracy = None
            if engines is not None and self._guard:
                accuracy, raised = self._guard.hold(program, decisions, runtime if runs else None)
                decisions |= raised
                engines, found = self._accepted(program, decisions, build)
            decisions |= found
            if engines is None:
                continue
            weighs = self._weighs(program)
            if weighs and runs and (losses := stopwatch.losses(engines)):
                slower |= _demoted(losses)
                continue
            return Plan(
                program=program,
                engines=engines,
                placement=("measured" if runs else "estimated") if weighs else "all",
                accuracy=accuracy,
                thresholds=self._lowering.observed.thresholds,
                split_causes=self._recovery.split_causes,
                inexact=self._marker.inexact,
                warnings=[
                    *self._driver.warnings.values(),
                    *self._lowering.warnings(program, decisions),
                ],
                rules=self._rules,
            )

    def _accepted(
        self, program: Program, decisions: Decisions, build: bool
    ) -> tuple[dict[Segment, Engine] | None, Decisions]:
        # Parsing is quick, and its refusals change the engines, so it goes first.
        if not build or len(program.engines) > 1:
            parsed, found = self._building.try_all(program, decisions, build=False)
            if parsed is None or not build:
                return parsed, found
        return self._building.try_all(program, decisions, build=True)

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

    def _parses(self, node: Node) -> bool:
        if not node.domain:
            return self._worker.supports(node.op)
        # TensorRT ignores domains, and would read com.microsoft's Attention as ONNX's.
        is_custom = not node.substitute and not node.domain.startswith(("com.microsoft", "ai.onnx"))
        return is_custom and bool(self._options.plugin_libraries)


def _demoted(losses: Mapping[Segment, str]) -> dict[str, Mark]:
    return {unit.node.name: Mark(why) for engine, why in losses.items() for unit in engine.units}
