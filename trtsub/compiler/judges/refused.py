"""The judge of engines that the parser or the builder has refused."""

from collections.abc import Callable
from functools import partial

from trtsub.compiler.build.builder import Failure
from trtsub.compiler.candidate import Candidate
from trtsub.compiler.decisions import Decisions
from trtsub.compiler.judges.bisect_nodes import Recovery
from trtsub.ir.index import Graph
from trtsub.partition.segments import Segment


def refused(candidate: Candidate) -> Decisions:
    found = Decisions()
    for segment, result in candidate.engines.items():
        if isinstance(result, Failure):
            # The search goes only as far as the stage that failed, since parsing is much quicker.
            attempt = partial(_try_part, candidate, result.was_parsed)
            found |= Recovery(candidate, result, attempt).decisions(segment)
    return found


def _try_part(
    candidate: Candidate, in_builder: bool, part: Segment, make_graph: Callable[[], Graph]
) -> Failure | None:
    return candidate.builder.failure_of(candidate.passes.source(part, make_graph), in_builder)
