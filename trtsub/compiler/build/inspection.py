"""Checks the engines of a compile, and parts of one that is wrong."""

import hashlib
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path

from trtsub.backends.failures import FailureKind, kind_of
from trtsub.backends.protocol import Outcome
from trtsub.bundle.draft import Draft
from trtsub.bundle.manifest import Checked, SegmentEntry
from trtsub.checks.engine_check import Form
from trtsub.checks.recording import Recording
from trtsub.compiler.build.building import Building
from trtsub.compiler.build.checking import Checker
from trtsub.compiler.build.engine_source import Built
from trtsub.compiler.build.recovery import Attempt
from trtsub.compiler.emitting import Forms, segment_names
from trtsub.graph.cutting import cut
from trtsub.graph.index import Graph, walk
from trtsub.graph.op_facts import QUANTIZERS, rounds_activations
from trtsub.partition.segments import Program, Segment
from trtsub.store import Store

_log = logging.getLogger("trtsub")


@dataclass(frozen=True)
class Verdict:
    checked: Checked
    # For an engine that is wrong: how to try its parts on the same requests.
    attempt: Attempt | None = None


@dataclass(frozen=True)
class Inspection:
    building: Building
    checker: Checker
    draft: Callable[[Program, Forms], Draft]
    runs_plans: bool

    def verdicts(
        self, program: Program, engines: Mapping[Segment, Built]
    ) -> Iterator[tuple[Segment, Verdict]]:
        draft, names = cache(lambda: self.draft(program, engines)), segment_names(program)
        entries = cache(lambda: {each.name: each for each in draft().manifest.program.walk()})
        recording = cache(lambda: self.checker.record(draft()))
        for number, (segment, built) in enumerate(engines.items(), 1):
            # With no GPU, a user's converter can still be checked, on ONNX Runtime.
            if not self.runs_plans and all(each.is_built_in for each in segment.converters):
                continue

            def check(segment: Segment, built: Built) -> tuple[str, Checked]:
                _log.info("Checking engine %d of %d", number, len(engines))  # noqa: B023
                return self._check(draft(), entries()[names[segment]], recording(), segment, built)

            assert built.plan is not None
            verdict = partial(check, segment, built)
            failure, checked = self.building.trials.checked(built.plan, self._requests, verdict)
            cases = recording().files.get(names[segment]) if failure else None
            yield (
                segment,
                Verdict(checked, partial(self._try_part, segment, cases) if cases else None),
            )

    def _try_part(
        self, whole: Segment, cases: Path, part: Segment, lower: Callable[[], Graph]
    ) -> Outcome:
        with self.building.trials.passing_plans():
            built = self.building.attempt(lower, build=True, keep=False)
            if isinstance(built, Outcome):
                return built

            def check() -> tuple[str, Checked]:
                # The original nodes before the part compute its inputs.
                earlier = whole.units[: whole.units.index(part.units[0])]
                before = [Segment.of(whole.graph, earlier, set(part.inputs).__contains__)]
                program = Program(
                    whole.inputs, part.outputs, (*filter(lambda s: s.outputs, before), part)
                )
                draft = self.draft(program, {part: built}).as_a_part()
                recording = self.checker.record_part(draft, cases)
                return self._check(
                    draft, draft.manifest.program.segments[-1], recording, part, built
                )

            assert built.plan is not None
            failure, _ = self.building.trials.checked(built.plan, self._requests, check)
        return Outcome(failure, kind_of(failure, FailureKind.WRONG))

    def _check(
        self,
        draft: Draft,
        entry: SegmentEntry,
        recording: Recording,
        segment: Segment,
        built: Built,
    ) -> tuple[str, Checked]:
        graph = built.graph
        is_lowered = any(
            node.op in QUANTIZERS or "16" in graph.tensor(node.writes[0]).dtype
            for node in walk(graph.nodes)
        )
        used = segment.converters
        is_inexact, converted = any(each.inexact for each in used), None
        # Where the plan runs in float32, its own check covers the converters.
        if used and not is_inexact and (is_lowered or not self.runs_plans):
            converted = cut(segment.converted, overridable=False).SerializeToString()
        types = {segment.graph.tensor(n).dtype for node in walk(segment.nodes) for n in node.writes}
        is_quantized = any(map(rounds_activations, walk(segment.nodes)))
        own = "int8" if is_quantized else "fp16" if "float16" in types else "fp32"
        form = Form(not (is_lowered or is_inexact), converted, own)
        return self.checker.check(draft, entry, recording, form)

    @cached_property
    def _requests(self) -> str:
        prepared = self.building.prepared
        model = prepared.graph.weights.digest_of_model(cut(prepared.graph))
        samples = [hashlib.sha256(file.read_bytes()).hexdigest() for file in prepared.samples.files]
        given = [(e.given_shapes, e.given_values) for e in prepared.ranges.profiles.values()]
        return Store.key(model, samples, given)
