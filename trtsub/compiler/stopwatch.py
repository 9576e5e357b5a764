"""Times each engine, transfers included, against its original nodes on the CPU."""

import contextlib
import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from trtsub.backends.protocol import Outcome
from trtsub.backends.worker import Worker
from trtsub.bundle.draft import Draft
from trtsub.checks.timing import time_engine
from trtsub.errors import Error
from trtsub.feeds import made_up
from trtsub.graph.evaluating import evaluate
from trtsub.partition.refusals import Refusal
from trtsub.shapes.prepared import Prepared

# An engine also makes the CPU nodes around it two segments instead of one.
_CUT_SECONDS = 20e-6
# Timings differ by this much from run to run, so an engine must lose by more to be dropped.
_NOISE = 1.25
_log = logging.getLogger("trtsub")


def losses(prepared: Prepared, engines: Mapping[str, Draft], worker: Worker) -> dict[str, Refusal]:
    """The engines that are clearly slower."""
    names = {name for each in engines.values() for name in each.manifest.program.inputs}
    values, found = _typical_values(prepared, names), {}
    cpu, settings = replace(prepared.cpu, spin=False), worker.settings.for_running
    for number, (name, draft) in enumerate(engines.items(), 1):
        _log.info("Timing engine %d of %d", number, len(engines))
        feed = {each: values.get(each) for each in draft.manifest.program.inputs}
        timed = worker.run_plans(time_engine, draft, cpu, settings, feed)
        if isinstance(timed, Outcome):
            found[name] = Refusal("wrong", f"its engine fails when it is run: {timed.failure}")
            continue
        if timed is None:
            # The CPU cannot run these nodes on these inputs, so it does not win.
            continue
        ours, theirs = timed
        if ours + _CUT_SECONDS >= _NOISE * theirs:
            text = (
                f"its engine was measured at {(ours + _CUT_SECONDS) * 1e6:.0f} us with its cuts, "
                f"and the CPU at {theirs * 1e6:.0f} us"
            )
            found[name] = Refusal("cost", text, "offload=all keeps it")
    return found


def _typical_values(prepared: Prepared, names: set[str]) -> dict[str, Any]:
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
