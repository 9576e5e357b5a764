"""Gives each engine the requests on which it proves itself, when it first loads on a card."""

import logging
from dataclasses import replace
from functools import cache, partial

from trtsub.bundle.draft import Draft
from trtsub.bundle.manifest import SegmentEntry
from trtsub.checks.kept_checks import kept_requests
from trtsub.checks.reference.recording import LIGHT, Recording
from trtsub.child import Died
from trtsub.compiler.candidate import Candidate

# An engine with more work than this gets fewer runs to show what rounding does to it.
_HEAVY_FLOPS = 2e9
_log = logging.getLogger("trtsub")


def check_files(draft: Draft, candidate: Candidate) -> dict[str, bytes]:
    """By the engine's name. Only those for a GPU get one: the others have run in the compile."""
    builder = candidate.builder
    if not (builder.makes_plans and builder.backend.uses_gpu and candidate.options.check):
        return {}
    _log.info("Making up the requests that check the engines when they load")

    @cache
    def recording() -> Recording:
        # Beside samples, the check makes up requests that borrow from the first of them.
        if candidate.prepared.samples:
            return candidate.recorder.without_samples().cases(draft, LIGHT)
        return candidate.recording

    def made_for(segment: SegmentEntry) -> bytes:
        if (cases := recording().files.get(segment.name)) is None:
            return b""
        cpu = replace(candidate.prepared.cpu, spin=False)
        is_heavy = sum(node.flops for node in segment.nodes) > _HEAVY_FLOPS
        facts = cases, draft.manifest.is_exact(segment), is_heavy
        try:
            return builder.worker.run(kept_requests, draft.only(segment), cpu, *facts)
        except Died:
            # A variant of the model has brought ONNX Runtime down. The report shows the lack.
            return b""

    keys = {candidate.names[segment]: each.key for segment, each in candidate.built.items()}
    shared = "requests", candidate.requests_digest, draft.manifest.tolerance
    files = {
        each.name: builder.cache.remembered((*shared, keys[each.name]), partial(made_for, each))
        for each in draft.manifest.program.walk()
        if each.engine
    }
    return {name: data for name, data in files.items() if data}
