"""Times each engine, transfers included, against its original nodes on the CPU."""

import contextlib
import logging
import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from trtsub.bundle.draft import Draft
from trtsub.errors import EngineError, Error
from trtsub.feeds import made_up
from trtsub.graph.evaluating import evaluate
from trtsub.partition.refusals import Refusal
from trtsub.runtime.session import Session
from trtsub.shapes.prepared import Prepared

# An engine also makes the CPU nodes around it two segments instead of one.
_CUT_SECONDS = 20e-6
# Timings differ by this much from run to run, so an engine must lose by more to be dropped.
_NOISE = 1.25
_ROUNDS, _TURN_SECONDS, _MOST_RUNS_A_TURN = 3, 0.03, 50
_log = logging.getLogger("trtsub")


def losses(
    prepared: Prepared, engines: Mapping[str, Draft], opened: Callable[[Draft, bool], Session]
) -> dict[str, Refusal]:
    """The engines that are clearly slower. `opened` gives a session, with or without the engine."""
    names = {name for each in engines.values() for name in each.manifest.program.inputs}
    values, found = _typical_values(prepared, names), {}
    for number, (name, draft) in enumerate(engines.items(), 1):
        _log.info("Timing engine %d of %d", number, len(engines))
        feed = {each: values.get(each) for each in draft.manifest.program.inputs}
        try:
            with opened(draft, False) as cpu:
                cpu.run(None, feed)
                with opened(draft, True) as engine:
                    contenders = [partial(each.run, None, feed) for each in (engine, cpu)]
                    turns = [list(map(_turn, contenders)) for _ in range(_ROUNDS)]
        except EngineError as error:
            found[name] = Refusal("wrong", f"its engine fails when it is run: {error}")
            continue
        except Error:
            # The CPU cannot run these nodes on these inputs, so it does not win.
            continue
        ours, theirs = map(min, zip(*turns, strict=True))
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


def _turn(action: Callable[[], object]) -> float:
    """The median of a few runs, after one that warms the caches up."""
    action()
    times: list[float] = []
    while sum(times) < _TURN_SECONDS and len(times) < _MOST_RUNS_A_TURN:
        started = time.perf_counter()
        action()
        times.append(time.perf_counter() - started)
    return statistics.median(times)
