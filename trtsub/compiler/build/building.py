"""Lowers each engine of a program, cuts it out, and has it parsed or built."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from trtsub.backends.failures import FailureKind
from trtsub.backends.protocol import Outcome
from trtsub.compiler.build.engine_source import Built, EngineSource, engine_source
from trtsub.compiler.build.trials import Trials
from trtsub.compiler.build.value_checks import ValueChecks
from trtsub.graph.index import Graph
from trtsub.graph.opsets import OpsetError
from trtsub.partition.segments import Program, Segment
from trtsub.precision.concessions import Concessions
from trtsub.precision.lowering import Lowering
from trtsub.shapes.prepared import Prepared
from trtsub.shapes.profiles import NoRange
from trtsub.tuning.editor import RewriteError

_log = logging.getLogger("trtsub")


@dataclass(frozen=True)
class Engines:
    passed: dict[Segment, Built]
    failed: dict[Segment, Outcome]


@dataclass(frozen=True)
class Building:
    prepared: Prepared
    trials: Trials
    lowering: Lowering
    value_checks: ValueChecks
    check: bool

    def engines(self, program: Program, concessions: Concessions, build: bool) -> Engines:
        """Unless it is to `build`, they have no plans."""
        self.lowering.observe(program)
        segments = program.engines
        # Parsing is quick, and its refusals change the engines, so it goes first.
        for builds in [False] * (not build or len(segments) > 1) + [True] * build:
            found = Engines({}, {})
            for number, segment in enumerate(segments, 1):
                verb, size = "Building" if builds else "Parsing", len(segment.nodes)
                _log.info("%s engine %d of %d (%d nodes)", verb, number, len(segments), size)
                result = self.attempt(partial(self.lowering.graph, segment, concessions), builds)
                if isinstance(result, Built):
                    found.passed[segment] = result
                else:
                    found.failed[segment] = result
            if found.failed:
                break
        return found

    def attempt(
        self, lower: Callable[[], Graph], build: bool, keep: bool = True
    ) -> Built | Outcome:
        """A plan that is not to `keep` is not cached, and lasts until `passing_plans` ends."""
        found = self._cut(lower)
        if isinstance(found, Outcome):
            return found
        graph, source = found
        outcome, plan = (
            self.trials.build(source, keep) if build else (self.trials.parse(source), None)
        )
        outcome = self._unless_misread(outcome)
        return outcome if outcome.failure else Built(graph, source, outcome, plan)

    def outcome(self, build: bool, segment: Segment, lower: Callable[[], Graph]) -> Outcome:
        """For a search, which needs no plan."""
        found = self._cut(lower)
        if isinstance(found, Outcome):
            return found
        return self._unless_misread((self.trials.builds if build else self.trials.parse)(found[1]))

    def _unless_misread(self, outcome: Outcome) -> Outcome:
        """The parser must give each output ONNX's type, and its rank at the min, opt and max."""
        for name, found in outcome.outputs.items() if self.check else ():
            dtype = self.prepared.graph.tensor(name).dtype
            for probe in self.prepared.ranges.probes:
                rank = probe[name].rank if name in probe and probe[name].sized else None
                if rank is not None and (dtype, rank) != tuple(found):
                    return Outcome(
                        f"its parser makes '{name}' {found[0]} of rank {found[1]}, where ONNX has "
                        f"{dtype} of rank {rank}",
                        FailureKind.WRONG,
                        parsed=False,
                    )
        return outcome

    def _cut(self, lower: Callable[[], Graph]) -> tuple[Graph, EngineSource] | Outcome:
        try:
            graph = lower()
            checks = self.value_checks.of(graph)
            return graph, engine_source(checks, self.prepared.ranges, self.prepared.inputs)
        except (NoRange, OpsetError, RewriteError) as error:
            return Outcome(str(error), parsed=False)
