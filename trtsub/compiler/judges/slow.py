"""The judge that times each engine, transfers included, against its original nodes on the CPU."""

import contextlib
import logging
from dataclasses import replace
from functools import cache, partial

import numpy as np

from trtsub.backends.protocol import Outcome
from trtsub.bundle.draft import Draft
from trtsub.checks.timing import time_engine
from trtsub.compiler.candidate import Candidate
from trtsub.compiler.decisions import Decisions
from trtsub.compiler.partition import weighs_cost
from trtsub.compiler.prepared import Prepared
from trtsub.errors import Error
from trtsub.ir.evaluating import evaluate
from trtsub.partition.refusals import Refusal
from trtsub.requests.feeds import made_up
from trtsub.values import Feed

# An engine also makes the CPU nodes around it two segments instead of one.
_CUT_SECONDS = 20e-6
# Timings differ by this much from run to run, so an engine must lose by more to be dropped.
_NOISE = 1.25
_log = logging.getLogger("trtsub")


def slow(candidate: Candidate) -> Decisions:
    if not (candidate.builder.runs_plans and weighs_cost(candidate.program, candidate.options)):
        return Decisions()
    whole, names = candidate.draft(), candidate.names
    entries = {each.name: each for each in whole.manifest.program.walk()}
    inputs = {name for segment in candidate.built for name in segment.inputs}
    values = cache(partial(_typical_values, candidate.prepared, inputs))

    def time(name: str, number: int) -> Refusal | None:
        _log.info("Timing engine %d of %d", number, len(candidate.built))
        return _loss(candidate, whole.only(entries[name]), values())

    losses = {}
    for number, segment in enumerate(filter(candidate.may_go, candidate.built), 1):
        key = "timing", *(node.name for node in segment.nodes)
        if loss := candidate.builder.once(key, partial(time, names[segment], number)):
            losses[segment] = loss
    return Decisions.demoting(losses)


def _loss(candidate: Candidate, engine: Draft, values: Feed) -> Refusal | None:
    """Why the engine is to go, if it is clearly slower than the CPU."""
    worker, cpu = candidate.builder.worker, replace(candidate.prepared.cpu, spin=False)
    feed = {name: values.get(name) for name in engine.manifest.program.inputs}
    timed = worker.run_plans(time_engine, engine, cpu, worker.settings.for_running, feed)
    if isinstance(timed, Outcome):
        return Refusal("wrong", f"its engine fails when it is run: {timed.failure}")
    if timed is None:
        # The CPU cannot run these nodes on these inputs, so it does not win.
        return None
    ours, theirs = timed
    if ours + _CUT_SECONDS < _NOISE * theirs:
        return None
    text = (
        f"its engine was measured at {(ours + _CUT_SECONDS) * 1e6:.0f} us with its cuts, "
        f"and the CPU at {theirs * 1e6:.0f} us"
    )
    return Refusal("cost", text, "offload=all keeps it")


def _typical_values(prepared: Prepared, names: set[str]) -> Feed:
    """At the opt shapes: from the typical sample or a made-up request, and otherwise zeros."""
    graph, ranges, samples = prepared.graph, prepared.ranges, prepared.samples
    values = {}
    for name in names:
        typical = ranges.typical(name)
        if typical.dims is not None:
            zeros = np.zeros(typical.dims, typical.dtype)
            values[name] = zeros if typical.value is None else typical.value
    # A made-up request may be one that the model refuses. The zeros then have to do.
    with contextlib.suppress(Error):
        opt = {(n, "shape"): each.points[1] for n, each in ranges.first.given_shapes.items()}
        opt |= {(n, "values"): each.points[1] for n, each in ranges.first.given_values.items()}
        real = samples[samples.typical] if samples else made_up(prepared.inputs, opt)
        if computed := [name for name in names if graph.producer(name)]:
            part = graph.part(graph.nodes, graph.inputs, computed)
            real |= next(evaluate(prepared.cpu, part, [real]))
        # On noise a detector finds no box, and its heads would be timed on empty tensors.
        for name in names & real.keys():
            typical = ranges.typical(name)
            if typical.value is None and (typical.dims is None or typical.dims == real[name].shape):
                values[name] = real[name]
    return values
