"""The judge of bundles that cannot answer a request, and of engines that no request gets into.

The requests are the check's. They go through the CPU segments, the fallbacks and the host's
model, which needs no GPU.
"""

import re
from collections.abc import Collection
from dataclasses import replace
from functools import partial

from trtsub.backends.cpu import complaint
from trtsub.bundle.manifest import Checked
from trtsub.checks.reference.recording import Unanswered
from trtsub.compiler.candidate import Candidate
from trtsub.compiler.decisions import Decisions
from trtsub.compiler.prepared import Prepared
from trtsub.decoder.fuse_attention import cached_attention
from trtsub.errors import CompileError, ModelError
from trtsub.partition.refusals import Refusal
from trtsub.partition.segments import Segment
from trtsub.runtime.program.profiles import Miss
from trtsub.shapes.ranges.data_sizes import size_sources, sized_by_data

# ONNX Runtime's words for a form of an op that its kernel lacks, whatever the request holds.
_LACKING = re.compile(r"(?i)Status Message:.*(not (yet )?(implemented|supported)|unsupported)")


def unanswered(candidate: Candidate) -> Decisions:
    found = _verdict(candidate)
    return found if isinstance(found, Decisions) else Decisions()


def doubts_that_it_answers(candidate: Candidate) -> list[str]:
    """The report's warnings."""
    found = _verdict(candidate)
    return found.note.splitlines() if isinstance(found, Checked) else []


def _verdict(candidate: Candidate) -> Checked | Decisions:
    if not candidate.builder.makes_plans:
        return candidate.builder.once(
            ("opens", *candidate.program.walk()), partial(_opened, candidate)
        )
    cuts = [[node.name for node in each.nodes] for each in candidate.program.walk()]
    keys = [each.key for each in candidate.built.values()]
    about = "answers", cuts, keys, candidate.requests_digest
    return candidate.builder.check_once(about, lambda: _rehearsed(candidate))


def _rehearsed(candidate: Candidate) -> Checked | Decisions:
    recording, found = candidate.recording, Decisions()
    # What a request has run has opened.
    if isinstance(opened := _opened(candidate, recording.ran), Decisions):
        return opened
    if recording.unanswered:
        _raise_if_it_never_answers(recording.unanswered, candidate)
    for segment, name in candidate.names.items():
        if miss := recording.unreached.get(name):
            found |= _for_an_unreached_engine(segment, miss, candidate)
    note = opened.note
    if recording.problem:
        note = note or f"No request has gone through the bundle. {recording.problem} Give samples."
    elif recording.unanswered:
        note = f"{note}\nA sample is left out. {recording.unanswered.message}".strip()
    return found or Checked(by=None, note=note)


def _opened(candidate: Candidate, spared: Collection[str] = ()) -> Checked | Decisions:
    """Raises if a CPU segment does not open. The note lists the fallbacks that do not."""
    draft, prepared, warnings = candidate.draft(), candidate.prepared, []
    segments = {name: segment for segment, name in candidate.names.items()}
    for entry in (each for each in draft.manifest.program.walk() if each.name not in spared):
        if entry.host and (fault := _why_not_open(prepared, draft.read(entry.host))):
            return _copying_the_cache(
                segments[entry.name], f"its model for the host fails: {fault}"
            )
        fault = _why_not_open(prepared, draft.read(str(entry.original or entry.source)))
        if fault and entry.engine:
            warnings.append(f"{entry.name} has no fallback, and verify no reference: {fault}")
        elif fault and not entry.bodies:
            raise ModelError(f"Neither the backend nor ONNX Runtime can run a node: {fault}")
    return Checked(by=None, note="\n".join(warnings))


def _why_not_open(prepared: Prepared, model: bytes) -> str | None:
    # Unoptimized is quick. But the optimizer removes some nodes that have no kernel.
    for optimize in False, True:
        try:
            cpu = replace(prepared.cpu, optimize=optimize, threads=1)
            cpu.open(model, prepared.graph.weights.folder)
            return None
        except Exception as error:
            fault = complaint(error)
    return fault


def _raise_if_it_never_answers(failure: Unanswered, candidate: Candidate) -> None:
    """A made-up request may be one that the model rightly refuses, which proves nothing."""
    if failure.is_valid:
        raise CompileError(
            "ONNX Runtime answers a request on the whole model, but not on its segments, so the "
            f"bundle would not answer. {failure.message}"
        )
    prepared = candidate.prepared
    takes_any_values = not size_sources(prepared.graph) and all(
        "float" in port.dtype for port in prepared.inputs
    )
    is_right = not failure.is_made_up or prepared.decoder or takes_any_values
    is_sure = failure.is_the_rule and (is_right or _LACKING.search(failure.message))
    if is_sure and not failure.is_in_an_engines_fallback:
        tried = "each made-up request" if failure.is_made_up else "the samples"
        raise ModelError(
            f"The bundle would not answer: a node stays on the CPU, where it fails on {tried}. "
            f"{failure.message} `trtsub explain` says why no engine takes it."
            + " If the model takes only certain values, give samples."
            * failure.is_made_up
        )


def _for_an_unreached_engine(segment: Segment, miss: Miss, candidate: Candidate) -> Decisions:
    entry = candidate.built[segment].entry
    if entry.cache:
        return _copying_the_cache(segment, f"no step gets into the engine, since {miss.detail}")
    by_data = sized_by_data(candidate.prepared.graph)
    for name, kind, seen in miss.inputs:
        if kind == "shape" and (name not in by_data or len(seen) != len(entry.shapes[name][0])):
            why = f"no request gets into its engine, whose ranges ONNX misjudges: {miss.detail}"
            return Decisions.demoting({segment: Refusal("limit", why)})
    return Decisions()


def _copying_the_cache(segment: Segment, why: str) -> Decisions:
    return Decisions(undone={(cached_attention.__name__, segment.units[0].node.name): why})
