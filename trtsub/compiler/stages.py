"""The stages of one compile. Each takes values and returns values, and remembers only answers."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from trtsub.backends.worker import Worker
from trtsub.bundle.draft import Draft
from trtsub.bundle.manifest import Checked
from trtsub.checks.reference import Reference
from trtsub.compiler.accuracy import AccuracyGuard
from trtsub.compiler.build.building import Building, Engines
from trtsub.compiler.build.checking import Checker, unrun
from trtsub.compiler.build.inspection import Inspection
from trtsub.compiler.build.recovery import Attempt, Recovery
from trtsub.compiler.build.trials import Trials
from trtsub.compiler.build.value_checks import ValueChecks
from trtsub.compiler.decisions import Decisions
from trtsub.compiler.describing import describe
from trtsub.compiler.emitting import Drafter, check_original_nodes, segment_names
from trtsub.compiler.hints import cost_by_ranges, hints_for
from trtsub.compiler.options import Options
from trtsub.compiler.stopwatch import losses
from trtsub.converters.conversions import Conversions
from trtsub.converters.empty_mean import EmptyMean
from trtsub.converters.library import built_in
from trtsub.converters.masks import PaddedSelection
from trtsub.errors import BundleError, OptionError, RequestError, listing
from trtsub.graph.index import Graph
from trtsub.partition.cost import Estimator
from trtsub.partition.marking import Marker
from trtsub.partition.partitioner import Partitioner
from trtsub.partition.refusals import Refusal, amplifier_splits, size_splits
from trtsub.partition.segments import Program, Segment
from trtsub.partition.units import Mark
from trtsub.precision.calibration import shown
from trtsub.precision.lowering import Lowering
from trtsub.report.shortfalls import unchecked_engines
from trtsub.shapes.prepared import Prepared
from trtsub.tellers.exclusions import ExclusionTeller
from trtsub.tellers.rules import default_rules, paddle_rules
from trtsub.tellers.skip_quant import SkipQuantTeller

_FOR_THE_CPU = Mark(
    Refusal("cost", "it computes sizes that the host needs", "offload=all keeps it in an engine")
)


class Stages:
    def __init__(
        self,
        prepared: Prepared,
        options: Options,
        worker: Worker,
        scratch: Path,
        build: bool,
    ) -> None:
        backend, identity = worker.backend, worker.identity()
        self._prepared, self._options, self._backend = prepared, options, backend
        self._worker = worker
        self._build, self._runs = build, build and identity.runs_here
        self._rules = rules = backend.rules(options.build_settings, identity, worker.supports)
        self._estimator = Estimator(prepared.ranges, backend.costs)
        # A size that depends on data makes the host wait only for a device that runs beside it.
        padding = [PaddedSelection(prepared.ranges, self._estimator.worth_padding)]
        converters = [
            *options.converters,
            *(padding if backend.costs.asynchronous else ()),
            EmptyMean(prepared.ranges),
            *rules.converters,
            *built_in(),
        ]
        self._conversions = Conversions(converters, prepared.operators)
        wishes = [
            ExclusionTeller(options.cpu_ops, options.cpu_nodes),
            SkipQuantTeller(options.skip_quant),
            *options.tellers,
            *(
                paddle_rules(prepared.graph, identity.generation)
                if options.rules == "paddle"
                else ()
            ),
        ]
        limits = [*rules.tellers, *default_rules(backend.limits)]
        self.mark = Marker(prepared.ranked, wishes, limits, self._conversions).mark
        self.lowering = Lowering(prepared, options, backend.limits, rules, self._watch)
        self.trials = Trials(worker, prepared.graph.weights, scratch)
        value_checks = ValueChecks(prepared.ranked, rules.integer_bounds)
        self._building = Building(prepared, self.trials, self.lowering, value_checks, options.check)
        self._draft = Drafter(prepared, options, identity).draft
        hints = hints_for(prepared.graph, cost_by_ranges(prepared))
        self._guard = AccuracyGuard(
            prepared, options, self._building, self._draft, worker, hints, build, scratch
        )
        checker = Checker(worker, prepared.cpu, prepared.samples.files, hints, scratch)
        self._inspection = Inspection(self._building, checker, self._draft, self._runs)
        cause = rules.fixed_sizes
        self._size_splits = size_splits(prepared.graph, cause) if cause else frozenset()
        self._splits = self._size_splits | amplifier_splits(prepared.graph)
        self._timed: set[tuple[str, ...]] = set()

    def partition(self, marks: Mapping[str, Mark], decisions: Decisions) -> Program:
        prepared, estimator = self._prepared, self._estimator
        in_file_order = self._options.order == "file"
        partitioner = Partitioner(
            prepared.ranges, self._backend.limits, in_file_order, estimator.worth_overlapping
        )
        while True:
            program = partitioner.partition(prepared.ranked, marks, decisions.splits | self._splits)
            if not self._weighs(program):
                return program
            sizing = {name for split in self._size_splits for name in split.after}
            moved = estimator.sizes_for_the_cpu(program, sizing)
            demoted = {unit.node.name: _FOR_THE_CPU for unit in moved}
            if not demoted:
                return program
            marks = {**marks, **demoted}

    def build(self, program: Program, decisions: Decisions) -> Engines:
        return self._building.engines(program, decisions, self._build)

    def refused(self, engines: Engines, decisions: Decisions) -> Decisions:
        found = Decisions()
        for segment, failure in engines.failed.items():
            found |= self._recover(
                segment, decisions, partial(self._building.outcome, failure.parsed)
            )
        return found

    def unprofitable(self, program: Program) -> Decisions:
        """By an estimate. It follows the builds, so that cost is not blamed for a refusal."""
        is_estimated = self._weighs(program) and not self._runs
        return Decisions(demoted=_by_node(self._estimator.losses(program) if is_estimated else {}))

    def wrong(self, program: Program, engines: Engines, decisions: Decisions) -> Decisions:
        found = Decisions()
        if self._build and self._options.check:
            for segment, verdict in self._inspection.verdicts(program, engines.passed):
                if verdict.attempt:
                    found |= self._recover(segment, decisions, verdict.attempt)
        return found

    def inaccurate(self, program: Program, engines: Engines, decisions: Decisions) -> Decisions:
        return self._guard.objections(program, engines.passed, decisions)

    def slow(self, program: Program, engines: Engines) -> Decisions:
        keys = {s: tuple(node.name for node in s.nodes) for s in engines.passed}
        new = {
            name: s
            for s, name in segment_names(program).items()
            if s in keys and keys[s] not in self._timed
        }
        if not (new and self._runs and self._weighs(program)):
            return Decisions()
        self._timed.update(keys.values())
        whole = self._draft(program, engines.passed)
        drafts = {e.name: whole.only(e) for e in whole.manifest.program.walk() if e.name in new}
        found = losses(self._prepared, drafts, self._worker)
        return Decisions(demoted=_by_node({new[name]: why for name, why in found.items()}))

    def emit(self, program: Program, engines: Engines, decisions: Decisions) -> Draft:
        prepared, draft = self._prepared, self._draft(program, engines.passed)
        names = segment_names(program)
        checked = {names[s]: each for s, each in self._checked(program, engines).items()}
        facts = {
            "program": draft.manifest.program.with_changes(
                lambda e: {"checked": checked.get(e.name)}
            ),
            "placement": ("measured" if self._runs else "estimated")
            if self._weighs(program)
            else "all",
            "accuracy": self._guard.accuracy(program, engines.passed, decisions),
            "is_cacheable": not self._worker.has_unsure_failures,
            "alerts": [
                *_wrong_converters(decisions),
                *(unchecked_engines(checked) if self._runs and self._options.check else ()),
                *self._guard.alerts(program, engines.passed),
            ],
            "warnings": [
                *(
                    f"{name} is not exact, and is not used: {why}."
                    for name, why in decisions.dropped_converters.items()
                ),
                *self._conversions.warnings.values(),
                *self.lowering.warnings(program, decisions),
                *check_original_nodes(prepared, draft),
            ],
        }
        manifest = draft.manifest.model_copy(update=facts)
        described = describe(
            manifest,
            prepared,
            program,
            engines.passed,
            self._options,
            self._rules,
            self.lowering.sensitive,
        )
        return replace(draft, manifest=described)

    def _recover(self, segment: Segment, decisions: Decisions, attempt: Attempt) -> Decisions:
        return Recovery(self._backend.name, self.lowering, decisions, attempt).decisions(segment)

    def _checked(self, program: Program, engines: Engines) -> dict[Segment, Checked]:
        if self._runs and self._options.check:
            return {
                s: each.checked for s, each in self._inspection.verdicts(program, engines.passed)
            }
        return {
            segment: unrun(self._options.check, bool(built.outcome.outputs), self._build)
            for segment, built in engines.passed.items()
        }

    def _weighs(self, program: Program) -> bool:
        is_whole = [each.is_engine for each in program.segments if each.units] == [True]
        options = self._options
        return options.offload == "profitable" and not (is_whole or options.require_full)

    def _watch(self, program: Program, forms: Mapping[Segment, Graph]) -> Iterator[dict[str, Any]]:
        cpu = replace(self._prepared.cpu, optimize=False)
        reference = Reference(self._draft(program, forms), cpu)
        for sample in shown(self._prepared.samples):
            try:
                cases = (case for each in reference.cases(sample).values() for case in each)
            except (BundleError, RequestError) as error:
                raise OptionError(f"The model fails on the samples: {error}") from error
            yield sample | {name: v for case in cases for name, v in case.expected.items()}


def _wrong_converters(decisions: Decisions) -> Iterator[str]:
    for name in dict.fromkeys(name for name, _ in decisions.wrong_conversions):
        nodes = {node: why for (n, node), why in decisions.wrong_conversions.items() if n == name}
        where, why = listing((f"'{node}'" for node in nodes), 3), next(iter(nodes.values()))
        yield f"The converter {name} gives wrong results, and is not used for {where}: {why}."


def _by_node(refusals: Mapping[Segment, Refusal]) -> dict[str, Refusal]:
    return {unit.node.name: why for engine, why in refusals.items() for unit in engine.units}
