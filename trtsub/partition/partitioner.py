"""Cuts a marked graph into segments, and the bodies of its CPU control flow into programs."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from trtsub.analysis.amplifiers import amplified_angles
from trtsub.backends.protocol import Limits
from trtsub.ir.index import Graph, Node
from trtsub.ir.op_facts import CONTROL_FLOW
from trtsub.partition.phases import Splits, earliest_phases, use_slack
from trtsub.partition.refusals import Refusal, Split
from trtsub.partition.segments import Program, Segment
from trtsub.partition.units import Mark, Unit, form_units
from trtsub.shapes.ranges.derive import Ranges

ORDERS = ("dependency", "file")


@dataclass(frozen=True)
class Partitioner:
    ranges: Ranges
    limits: Limits
    in_file_order: bool
    # Whether these CPU units are worth a segment of their own, to run while an engine does.
    worth_overlapping: Callable[[Sequence[Unit]], bool]

    def partition(
        self, graph: Graph, marks: Mapping[str, Mark], splits: Iterable[Split]
    ) -> Program:
        holding = sorted(
            (each for each in splits if not any(marks[name].refusal for name in each.among)),
            key=lambda each: (each.node, each.cause),
        )
        apart: dict[str, set[str]] = defaultdict(set)
        for each in holding:
            apart[each.node] |= each.after
        return replace(
            self._program(graph, dict(marks), graph.inputs, apart), splits=tuple(holding)
        )

    def _program(
        self, graph: Graph, marks: dict[str, Mark], inputs: tuple[str, ...], splits: Splits
    ) -> Program:
        driven: dict[Node, dict[str, Program]] = {}
        while True:
            driven.update(self._sub_programs(graph, marks, driven, splits))
            units = form_units(graph, marks, lambda node: bool(driven.get(node)))
            phases, blocked = earliest_phases(
                units, splits, self.in_file_order, lambda n: self._cannot_enter(graph, n)
            )
            blocked |= self._unable_to_leave(graph, units)
            if not blocked:
                break
            marks.update({name: Mark(Refusal("limit", reason)) for name, reason in blocked.items()})
        if not self.in_file_order:
            use_slack(phases, set(graph.outputs), splits, lambda n: self._bytes(graph, n))
        groups = [
            list(group)
            for run in self._runs(phases)
            for _, group in groupby(run, lambda unit: unit if driven.get(unit.node) else None)
        ]
        return Program(inputs, graph.outputs, tuple(_segments(graph, groups, driven)))

    def _sub_programs(
        self, graph: Graph, marks: dict[str, Mark], done: Mapping[Node, object], splits: Splits
    ) -> dict[Node, dict[str, Program]]:
        """For each If, Loop or Scan on the CPU: its bodies' programs, if they hold an engine."""
        found = {}
        for node in graph.nodes:
            if (
                node.bodies
                and marks[node.name].refusal
                and node not in done
                and _is_drivable(node, graph)
            ):
                bodies = {
                    key: self._program(graph.body(body), marks, body.inputs, splits)
                    for key, body in node.bodies.items()
                }
                found[node] = bodies if any(body.engines for body in bodies.values()) else {}
        return found

    def _runs(self, phases: Mapping[Unit, int]) -> list[list[Unit]]:
        """The units of each phase. CPU work that the next engine can do without follows it."""
        runs: dict[float, list[Unit]] = defaultdict(list)
        for unit, phase in phases.items():
            runs[phase].append(unit)
        for cpu_phase in [phase for phase in runs if not phase % 2 and phase + 1 in runs]:
            needed = {name for unit in runs[cpu_phase + 1] for name in unit.reads}
            first, later = [], []
            for unit in reversed(runs[cpu_phase]):
                if needed.isdisjoint(unit.node.writes):
                    later.append(unit)
                else:
                    first.append(unit)
                    needed.update(unit.reads)
            if not self.in_file_order and self.worth_overlapping(later):
                runs[cpu_phase], runs[cpu_phase + 1.5] = first[::-1], later[::-1]
        return [runs[phase] for phase in sorted(runs)]

    def _cannot_enter(self, graph: Graph, name: str) -> str | None:
        dtype = graph.tensor(name).dtype
        if dtype not in self.limits.boundary_dtypes:
            return f"it reads a {dtype} value, which cannot enter an engine"
        if self.ranges.shape(name) is None:
            cause = self.ranges.causes.get(name, f"the rank of '{name}' varies")
            return f"its input has no range: {cause}"
        return None

    def _unable_to_leave(self, graph: Graph, units: Sequence[Unit]) -> dict[str, str]:
        wanted = {*graph.outputs, *(n for unit in units if not unit.in_engine for n in unit.reads)}
        return {
            unit.node.name: f"it writes {graph.tensor(name).dtype}, which cannot leave an engine"
            for unit in units
            for name in unit.node.writes
            if unit.in_engine
            and name in wanted
            and graph.tensor(name).dtype not in self.limits.boundary_dtypes
        }

    def _bytes(self, graph: Graph, name: str) -> float:
        return math.inf if self._cannot_enter(graph, name) else self.ranges.typical(name).nbytes


def _is_drivable(node: Node, graph: Graph) -> bool:
    inner = (name for body in node.bodies.values() for name in (*body.inputs, *body.outputs))
    return (
        node.qualified_op in CONTROL_FLOW
        and (node.op, node.opset) != ("Scan", 8)
        and not any(graph.tensor(name).exotic for name in (*node.reads, *node.writes, *inner))
    )


def _segments(
    graph: Graph, groups: Sequence[Sequence[Unit]], driven: Mapping[Node, dict[str, Program]]
) -> Iterable[Segment]:
    # Nothing reads an angle after its engine, but the check compares it.
    wanted = {*graph.outputs, *amplified_angles(graph)}
    for group in groups:
        written = {name for unit in group for name in unit.node.writes}
        wanted.update(name for unit in group for name in unit.reads if name not in written)

    def constants(names: Iterable[str]) -> list[Segment]:
        held = tuple(dict.fromkeys(filter(graph.is_constant, names)))
        return [Segment(graph, (), (), held)] if held else []

    for group in groups:
        segment = Segment.of(graph, group, wanted.__contains__)
        if bodies := driven.get(group[0].node):
            yield from (given := constants(group[0].node.inputs))
            inputs = (*segment.inputs, *(name for each in given for name in each.outputs))
            segment = replace(segment, inputs=inputs, bodies=bodies)
        yield segment
    yield from constants(graph.outputs)
