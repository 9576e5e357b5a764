"""The judge of engines that build, but do not compute what their nodes do."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from trtsub.analysis.work import flops
from trtsub.backends.failures import FailureKind, kind_of
from trtsub.bundle.draft import Draft
from trtsub.bundle.manifest import Checked, SegmentEntry
from trtsub.checks.engine_check import Relation
from trtsub.compiler.build.builder import Built, Failure
from trtsub.compiler.candidate import Candidate
from trtsub.compiler.decisions import Decisions
from trtsub.compiler.judges.bisect_nodes import Recovery
from trtsub.ir.cutting import cut
from trtsub.ir.index import Graph, walk
from trtsub.ir.op_facts import rounds_activations
from trtsub.options.precision import Precision
from trtsub.partition.segments import Program, Segment
from trtsub.precision.shares import is_exact

_MOST_SEARCH_FLOPS, _FLOPS_TO_BUILD_A_NODE = 200e9, 20e6
_log = logging.getLogger("trtsub")


def wrong(candidate: Candidate) -> Decisions:
    found, check = Decisions(), _EngineCheck(candidate)
    if candidate.builder.makes_plans and candidate.options.check:
        for segment, result in check.results().items():
            if isinstance(result, Failure) and (cases := check.cases_of(segment)):
                attempt = partial(check.try_part, segment, cases)
                most = _most_attempts(candidate, segment)
                found |= Recovery(candidate, result, attempt, most).decisions(segment)
    return found


def _most_attempts(candidate: Candidate, segment: Segment) -> float:
    """Each builds the engine and runs it, so they are bounded by work, and never by the clock."""
    nodes, typical = segment.nodes, candidate.prepared.ranges.typical
    work = sum(flops(node, typical) for node in nodes) + _FLOPS_TO_BUILD_A_NODE * len(nodes)
    # Finding one node among many takes two attempts for each halving.
    return max(_MOST_SEARCH_FLOPS / work, 2 * math.log2(len(nodes)) + 4)


def check_results(candidate: Candidate) -> dict[Segment, Checked | Failure]:
    return _EngineCheck(candidate).results()


class _EngineCheck:
    """It records the reference's answers only if some engine has not been checked before."""

    def __init__(self, candidate: Candidate) -> None:
        self._candidate, self._builder = candidate, candidate.builder
        self._names = candidate.names

    def results(self) -> dict[Segment, Checked | Failure]:
        return {
            segment: self._builder.check_once(
                (built.key, self._candidate.requests_digest),
                partial(self._check_engine, segment, number),
            )
            for number, (segment, built) in enumerate(self._candidate.built.items(), 1)
        }

    def cases_of(self, segment: Segment) -> Path | None:
        return self._candidate.recording.files.get(self._names[segment])

    def try_part(
        self, whole: Segment, cases: Path, part: Segment, make_graph: Callable[[], Graph]
    ) -> Failure | None:
        """Builds some nodes of a wrong engine, and checks them on that engine's requests."""
        source = self._candidate.passes.source(part, make_graph)
        with self._builder.trial_plans({part: source}) as plans:
            if isinstance(built := plans[part], Failure):
                return built
            check = partial(self._check_part, whole, cases, part, built, make_graph)
            result = self._builder.check_once((built.key, self._candidate.requests_digest), check)
        if isinstance(result, Checked):
            return None
        if result.kind == FailureKind.WRONG_ONNX:
            return result
        return replace(result, kind=kind_of(result.message, FailureKind.WRONG))

    def _check_engine(self, segment: Segment, number: int) -> Checked | Failure:
        _log.info("Checking engine %d of %d", number, len(self._candidate.built))
        entry, candidate = self._entries[self._names[segment]], self._candidate
        relation = self._relation(segment, candidate.graph(segment))
        cpu = candidate.prepared.cpu
        return self._builder.check(self._draft, entry, self._candidate.recording, relation, cpu)

    def _check_part(
        self,
        whole: Segment,
        cases: Path,
        part: Segment,
        built: Built,
        make_graph: Callable[[], Graph],
    ) -> Checked | Failure:
        # The original nodes before the part compute its inputs.
        earlier = whole.units[: whole.units.index(part.units[0])]
        before = Segment.of(whole.graph, earlier, set(part.inputs).__contains__)
        program = Program(whole.inputs, part.outputs, (before, part) if before.outputs else (part,))
        draft = self._candidate.drafter.draft(program, {part: built}).as_a_part()
        recording = self._candidate.recorder.cases_of_part(draft, cases)
        entry, relation = draft.manifest.program.segments[-1], self._relation(part, make_graph())
        return self._builder.check(draft, entry, recording, relation, self._candidate.prepared.cpu)

    def _relation(self, segment: Segment, graph: Graph) -> Relation:
        used = segment.converters
        is_inexact, converted = any(each.inexact for each in used), None
        if used and not is_inexact:
            converted = cut(segment.converted, overridable=False).SerializeToString()
        types = {segment.graph.tensor(n).dtype for node in walk(segment.nodes) for n in node.writes}
        is_quantized = any(map(rounds_activations, walk(segment.nodes)))
        own = Precision.FP16 if "float16" in types else Precision.FP32
        return Relation(
            is_exact(segment, graph), converted, Precision.INT8 if is_quantized else own
        )

    @cached_property
    def _draft(self) -> Draft:
        return self._candidate.draft()

    @cached_property
    def _entries(self) -> dict[str, SegmentEntry]:
        return {each.name: each for each in self._draft.manifest.program.walk()}
