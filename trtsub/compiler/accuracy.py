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
from trtsub.compiler.decisions import Decisions
from trtsub.compiler.engine_source import EngineSource, plain_graph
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
_Layers = frozenset[str]
_NONE: _Layers = frozenset()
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

    def hold(
        self, program: Program, decisions: Decisions, runtime: Callable[[], Runtime] | None
    ) -> tuple[Accuracy, Decisions]:
        """The error, with the decisions that reach it. With no `runtime`, engines are simulated."""
        lowering, everything = self._lowering, range(len(self._expected))

        @cache
        def errors(raised: _Layers, unquantized: _Layers) -> list[tuple[float, float]]:
            _log.info("Checking the accuracy, with %d nodes raised", len(raised | unquantized))
            more = decisions | Decisions(raised=raised, unquantized=unquantized)
            with self._stages(program, lambda s: lowering.graph(s, more), runtime) as stages:
                return self._errors(stages, everything)

        def passes(raised: _Layers, unquantized: _Layers) -> bool:
            return max(needed for _, needed in errors(raised, unquantized)) <= self._tolerance

        def ranked(
            layers: Sequence[str], form: Callable[[Segment, str], Graph]
        ) -> dict[str, float]:
            found = errors(_NONE, _NONE)
            worst = sorted(everything, key=lambda number: -found[number][1])[:_RANKING_SAMPLES]
            return self._caused(program, layers, form, worst)

        narrow, quantized = (
            [name for engine in program.engines for name in layers(engine, decisions)]
            for layers in (lowering.narrow_layers, lowering.quantized_layers)
        )
        raised, unquantized, all_quantized = _NONE, _NONE, frozenset(quantized)
        # 16 bits must meet the tolerance first. What is left of it goes to the 8-bit layers.
        if not passes(raised, unquantized) and not passes(raised, all_quantized):
            if not passes(frozenset(narrow), all_quantized):
                error = max(errors(frozenset(narrow), all_quantized))[0]
                raise CompileError(
                    f"The tolerance {self._tolerance:g} cannot be met: with no node in a lower "
                    f"precision, the error is still {error:.2g}. That "
                    "comes from float32 rounding, a converter that is not exact, or a fault of the "
                    "backend. Compile without it, and `verify` shows the segment."
                )
            caused = ranked(narrow, lowering.with_one_narrow)
            raised = fewest_to_raise(caused, lambda some: passes(some, all_quantized))
        if not passes(raised, unquantized):
            caused = ranked([n for n in quantized if n not in raised], lowering.with_one_quantized)
            unquantized = fewest_to_raise(caused, lambda some: passes(raised, some))
        nested = len(program.engines) > sum(each.is_engine for each in program.segments)
        found = Decisions(raised=raised, unquantized=unquantized)
        all_raised = {*decisions.raised, *decisions.unquantized, *raised, *unquantized}
        nodes = (node for engine in program.engines for node in walk(plain_graph(engine).nodes))
        return Accuracy(
            tolerance=self._tolerance,
            error=max(needed for _, needed in errors(raised, unquantized)),
            samples=len(everything),
            checked_by="simulation"
            if runtime is None
            else "engines and simulation"
            if nested
            else "engines",
            raised=[node.name for node in nodes if node.name in all_raised],
        ), found

    def _caused(
        self,
        program: Program,
        layers: Sequence[str],
        form: Callable[[Segment, str], Graph],
        samples: Collection[int],
    ) -> dict[str, float]:
        caused = {}
        for number, name in enumerate(layers, 1):
            _log.info("Ranking layer %d of %d by the error it causes", number, len(layers))
            with self._stages(program, lambda s: form(s, name), None) as stages:  # noqa: B023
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
