"""Times each engine, transfers included, against its original nodes on the CPU."""

import contextlib
import logging
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from trtsub.backends.protocol import Runtime, Wiring, within
from trtsub.compiler.engine_source import Engine, EngineSource
from trtsub.compiler.preparing import Prepared, original_model
from trtsub.errors import EngineError
from trtsub.feeds import made_up
from trtsub.graph.cutting import cut
from trtsub.partition.segments import Segment

# An engine also makes the CPU nodes around it two segments instead of one.
_CUT_SECONDS = 20e-6
_ROUNDS, _TURN_SECONDS, _MOST_RUNS_A_TURN = 3, 0.03, 50
_log = logging.getLogger("trtsub")


class Stopwatch:
    def __init__(self, prepared: Prepared, runtime: Callable[[], Runtime]) -> None:
        self._prepared, self._runtime = prepared, runtime
        self._cpu = replace(prepared.cpu, spin=False)
        self._timed: set[tuple[str, ...]] = set()

    def losses(self, engines: Mapping[Segment, Engine]) -> dict[Segment, str]:
        """The engines that are no faster, each with the reason. Each is timed only once."""
        new = {
            s: e for s, e in engines.items() if tuple(n.name for n in s.nodes) not in self._timed
        }
        values = self._typical_values({name for segment in new for name in segment.inputs})
        found = {}
        for number, (segment, engine) in enumerate(new.items(), 1):
            _log.info("Timing engine %d of %d", number, len(new))
            self._timed.add(tuple(node.name for node in segment.nodes))
            with contextlib.closing(self._runtime()) as runtime:
                if reason := self._race(runtime, segment, engine, values):
                    found[segment] = reason
        return found

    def _race(
        self, runtime: Runtime, segment: Segment, engine: Engine, values: Mapping[str, Any]
    ) -> str | None:
        prepared = self._prepared
        try:
            model = original_model(prepared, segment).SerializeToString()
            session = self._cpu.open(model, prepared.graph.weights.folder)
            feed = {each.name: values[each.name] for each in session.get_inputs()}
            session.run(None, feed)
        except Exception:
            # The CPU cannot run these nodes on these inputs, so it does not win.
            return None
        try:
            assert engine.plan is not None
            with on_engine(runtime, segment, engine.source, engine.plan, keeps=False) as run:
                contenders = partial(run, values), partial(session.run, None, feed)
                turns = [list(map(_turn, contenders)) for _ in range(_ROUNDS)]
        except EngineError as error:
            _log.warning("An engine builds but fails to run, so it stays on the CPU: %s", error)
            return f"its engine fails when it is run: {error}"
        ours, theirs = map(min, zip(*turns, strict=True))
        if ours + _CUT_SECONDS < theirs:
            return None
        return (
            f"its engine was measured at {(ours + _CUT_SECONDS) * 1e6:.0f} us with its cuts, and "
            f"the CPU at {theirs * 1e6:.0f} us; offload=all keeps it"
        )

    def _typical_values(self, names: set[str]) -> dict[str, Any]:
        """From the typical sample, or a made-up request. Inside bodies, zeros of the opt shapes."""
        prepared = self._prepared
        graph, ranges, samples = prepared.graph, prepared.ranges, prepared.samples
        values = {}
        for name in names:
            typical = ranges.typical(name)
            if typical.dims is not None:
                zeros = np.zeros(typical.dims, typical.dtype)
                values[name] = zeros if typical.value is None else typical.value
        computed = [name for name in names if graph.producer(name)]
        # A made-up request may be one that the model refuses. The zeros then have to do.
        with contextlib.suppress(Exception):
            opt = {(n, "shape"): each.points[1] for n, each in ranges.given_shapes.items()}
            opt |= {(n, "values"): each.points[1] for n, each in ranges.given_values.items()}
            real = samples[samples.typical] if samples else made_up(prepared.inputs, opt)
            if computed:
                model = cut(graph.part(graph.nodes, graph.inputs, computed)).SerializeToString()
                session = self._cpu.open(model, graph.weights.folder)
                results = session.run(
                    computed, {e.name: real[e.name] for e in session.get_inputs()}
                )
                real |= dict(zip(computed, results, strict=True))
            if all(self._fits(name, real[name]) for name in names & real.keys()):
                values |= real
        return values

    def _fits(self, name: str, value: Any) -> bool:
        points = self._prepared.ranges.shape(name)
        return points is None or within(value.shape, points)


@contextlib.contextmanager
def on_engine(
    runtime: Runtime, segment: Segment, source: EngineSource, plan: Path, keeps: bool
) -> Iterator[Callable[[Mapping[str, Any]], dict[str, Any]]]:
    """Runs a plan from host to host. Unless the caller `keeps` them, outputs last for one run."""
    outputs = {name: segment.graph.tensor(name).dtype for name in segment.outputs}
    wiring = Wiring(
        tuple(source.shapes), outputs, frozenset(outputs), frozenset(outputs if keeps else ())
    )
    loaded = runtime.load(plan.read_bytes())
    with contextlib.closing(runtime.lane()) as lane, lane:
        runner = lane.runner(loaded, wiring)

        def run(values: Mapping[str, Any]) -> dict[str, Any]:
            runner.send([values[name] for name in wiring.inputs])
            runner.launch()
            results = dict(zip(outputs, map(lane.to_host, runner.collect()), strict=True))
            lane.wait()
            return results

        yield run


def _turn(action: Callable[[], object]) -> float:
    """The median of a few runs, after one that warms the caches up."""
    action()
    times: list[float] = []
    while sum(times) < _TURN_SECONDS and len(times) < _MOST_RUNS_A_TURN:
        started = time.perf_counter()
        action()
        times.append(time.perf_counter() - started)
    return statistics.median(times)
