"""The accuracy guard: raises nodes until the error on the samples is within the tolerance."""

import contextlib
import logging
import pickle
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache
from pathlib import Path

from trtsub.backends.protocol import Runtime, within
from trtsub.bundle.manifest import Accuracy
from trtsub.checks.error import error_between
from trtsub.compiler.engine_source import EngineSource
from trtsub.compiler.lowering import Lowering
from trtsub.compiler.preparing import Prepared
from trtsub.compiler.rehearsal import Stage, Values, as_it_runs, on_cpu, through
from trtsub.compiler.timing import on_engine
from trtsub.errors import CompileError
from trtsub.graph.index import Graph, walk
from trtsub.graph.op_facts import is_random
from trtsub.partition.segments import Program, Segment
from trtsub.precision.calibration import refuse_nan
from trtsub.precision.rounding import with_explicit_rounding
from trtsub.precision.search import fewest_to_raise

# Builds a graph. None if that fails.
Build = Callable[[Graph], tuple[EngineSource, Path] | None]
# Layers are ranked on the samples with the largest errors, because each takes a run of its own.
_RANKING_SAMPLES = 2
_log = logging.getLogger("trtsub")


class Guard:
    def __init__(
        self, prepared: Prepared, lowering: Lowering, tolerance: float, build: Build, scratch: Path
    ) -> None:
        self._prepared, self._lowering, self._build = prepared, lowering, build
        self._tolerance = tolerance
        self._expected = [scratch / f"expected{number}" for number in range(len(prepared.samples))]
        reference = on_cpu(prepared.cpu, prepared.graph, optimize=True)
        has_random = any(map(is_random, walk(prepared.graph.nodes)))
        for number, (feed, file) in enumerate(zip(prepared.samples, self._expected, strict=True)):
            refuse_nan(number, feed)
            outputs = dict(reference(feed))
            if has_random:
                again = reference(feed)
                outputs = {n: v for n, v in outputs.items() if not error_between(again[n], v)[0]}
            if not outputs:
                raise CompileError("The tolerance cannot be checked: every output is random.")
            file.write_bytes(pickle.dumps(outputs))

    def hold(self, program: Program, runtime: Callable[[], Runtime] | None) -> Accuracy:
        """Sets `lowering.raised`. With no `runtime`, the engines are simulated."""
        lowering, everything = self._lowering, range(len(self._expected))

        @cache
        def errors(raised: frozenset[str]) -> list[tuple[float, float]]:
            _log.info("Checking the accuracy, with %d nodes raised", len(raised))
            with self._stages(program, lambda s: lowering.graph(s, raised), runtime) as stages:
                return self._errors(stages, everything)

        def passes(raised: frozenset[str]) -> bool:
            return max(needed for _, needed in errors(raised)) <= self._tolerance

        layers = [name for engine in program.engines for name in lowering.layers(engine)]
        if not passes(lowering.raised):
            if not passes(frozenset(layers)):
                raise CompileError(
                    f"The tolerance {self._tolerance:g} cannot be met: with no node in a lower "
                    f"precision, the error is still {max(errors(frozenset(layers)))[0]:.2g}. That "
                    "comes from float32 rounding, a converter that is not exact, or a fault of the "
                    "backend. Compile without it, and `verify` shows the segment."
                )
            found = errors(lowering.raised)
            worst = sorted(everything, key=lambda number: -found[number][1])[:_RANKING_SAMPLES]
            lowering.raised = fewest_to_raise(self._caused(program, layers, worst), passes)
        nested = len(program.engines) > sum(each.is_engine for each in program.segments)
        return Accuracy(
            tolerance=self._tolerance,
            error=max(needed for _, needed in errors(lowering.raised)),
            samples=len(everything),
            checked_by="simulation"
            if runtime is None
            else "engines and simulation"
            if nested
            else "engines",
            raised=[name for name in layers if name in lowering.raised],
        )

    def _caused(
        self, program: Program, layers: Sequence[str], samples: Collection[int]
    ) -> dict[str, float]:
        caused = {}
        for number, name in enumerate(layers, 1):
            _log.info("Ranking layer %d of %d by the error it causes", number, len(layers))
            with self._stages(program, lambda s: self._lowering.graph(s, (), name), None) as stages:  # noqa: B023
                caused[name] = sum(needed**2 for _, needed in self._errors(stages, samples))
        return caused

    def _errors(
        self, stages: Sequence[Stage], samples: Collection[int]
    ) -> list[tuple[float, float]]:
        """For each sample, its worst output's error, and the tolerance that would pass it."""
        found = []
        feeds = (self._prepared.samples[number] for number in samples)
        for number, values in zip(samples, through(stages, feeds), strict=True):
            expected = pickle.loads(self._expected[number].read_bytes())
            pairs = [error_between(values[name], wanted) for name, wanted in expected.items()]
            found.append(max(pairs, key=lambda pair: pair[::-1]))
        return found

    @contextlib.contextmanager
    def _stages(
        self,
        program: Program,
        form: Callable[[Segment], Graph],
        runtime: Callable[[], Runtime] | None,
    ) -> Iterator[list[Stage]]:
        def simulated(segment: Segment) -> Stage:
            graph = as_it_runs(self._prepared, segment, lambda s: with_explicit_rounding(form(s)))
            return on_cpu(self._prepared.cpu, graph)

        def real(segment: Segment, source: EngineSource, plan: Path) -> Stage:
            run = held.enter_context(on_engine(device, segment, source, plan, keeps=True))

            def stage(values: Values) -> Values:
                if all(within(values[name].shape, each) for name, each in source.shapes.items()):
                    return run(values)
                raise CompileError(
                    f"A sample lies outside the range of {', '.join(source.shapes)}."
                )

            return stage

        with contextlib.ExitStack() as held:
            if runtime is not None:
                device = held.enter_context(contextlib.closing(runtime()))
            stages = []
            for segment in program.segments:
                built = self._build(form(segment)) if runtime and segment.is_engine else None
                stages.append(real(segment, *built) if built else simulated(segment))
                if built:
                    built[1].unlink()
            yield stages
