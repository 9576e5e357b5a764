"""One round of a compile, as the judges see it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from trtsub.bundle.draft import Draft
from trtsub.checks.reference.recorder import ReferenceRecorder
from trtsub.checks.reference.recording import LIGHT, ONE_REQUEST, THOROUGH, Recording
from trtsub.compiler.build.builder import Builder, Built, Failure
from trtsub.compiler.decisions import Decisions
from trtsub.compiler.emit.drafting import Drafter, segment_names
from trtsub.compiler.judges.search_log import SearchLog
from trtsub.compiler.lowering import Lowering
from trtsub.compiler.options import Options
from trtsub.compiler.passes import Passes
from trtsub.compiler.prepared import Prepared
from trtsub.ir.cutting import cut
from trtsub.ir.index import Graph
from trtsub.partition.segments import Program, Segment
from trtsub.store import Store


@dataclass(frozen=True)
class Candidate:
    """A program with its engines, which becomes the bundle if no judge objects."""

    program: Program
    engines: Mapping[Segment, Built | Failure]
    # Those that it was made by.
    decisions: Decisions

    # The rest is the same in every round. With it, a judge tries other forms of the engines.
    prepared: Prepared
    options: Options
    lowering: Lowering
    passes: Passes
    builder: Builder
    drafter: Drafter
    recorder: ReferenceRecorder
    search_log: SearchLog

    @cached_property
    def built(self) -> dict[Segment, Built]:
        return {segment: each for segment, each in self.engines.items() if isinstance(each, Built)}

    @cached_property
    def names(self) -> dict[Segment, str]:
        return segment_names(self.program)

    def may_go(self, segment: Segment) -> bool:
        """Whether it is weighed by one request. A decoder's cache saves its time over many."""
        decoder = self.prepared.decoder
        return not (decoder and any(each.node in segment.nodes for each in decoder.caches))

    def graph(self, segment: Segment) -> Graph:
        """What the segment's engine was built from."""
        return self.passes.graph(segment, self.decisions)

    def draft(self) -> Draft:
        return self.drafter.draft(self.program, self.built)

    @cached_property
    def recording(self) -> Recording:
        """The check's requests, as they went through the CPU segments and the fallbacks."""
        effort = THOROUGH if self.builder.runs_plans else LIGHT
        return self.recorder.cases(self.draft(), effort if self.options.check else ONE_REQUEST)

    @property
    def requests_digest(self) -> str:
        """Of all that decides the check's requests: the model, the samples and the ranges."""
        prepared, samples = self.prepared, self.recorder.samples_digest

        def digest() -> str:
            model = prepared.graph.weights.digest_of_model(cut(prepared.graph))
            given = [(e.given_shapes, e.given_values) for e in prepared.ranges.profiles.values()]
            return Store.key(model, samples, given)

        return self.builder.once("the check's requests", digest)
