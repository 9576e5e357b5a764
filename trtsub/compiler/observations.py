"""What the samples, or made-up requests, show of the engines' tensors. Each is watched once."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np

from trtsub.bundle.draft import Draft
from trtsub.checks.reference.answers import Reference
from trtsub.checks.reference.recorder import ReferenceRecorder
from trtsub.compiler.emit.drafting import Drafter
from trtsub.compiler.prepared import Prepared
from trtsub.errors import BundleError, OptionError, RequestError
from trtsub.ir.index import Graph
from trtsub.ir.patch import Patch
from trtsub.options.precision import NumberFormat
from trtsub.partition.segments import Program, Segment
from trtsub.precision.options import PrecisionOptions
from trtsub.precision.quantization.calibration import (
    calibrate,
    read_observer,
    unknown_tensors,
    usual_observer,
    with_progress,
)
from trtsub.values import Array, Feed

# Pieces of the decoder's own text, of 64 tokens each.
_CALIBRATION_ROWS = 16


class Observations:
    def __init__(
        self,
        prepared: Prepared,
        options: PrecisionOptions,
        drafter: Drafter,
        recorder: ReferenceRecorder | None,
    ) -> None:
        """Without a `recorder`, no request is made up."""
        self._prepared, self._options, self._drafter = prepared, options, drafter
        self._recorder = recorder
        # The largest magnitude of each tensor, and where each activation is clipped.
        self.magnitudes: dict[str, float] = {}
        self.thresholds = dict(options.scales or {})
        # For the inputs of a decoder's layers in 4 bits: the mean square of each channel.
        self.energies: dict[str, Array] = {}

    def measure_magnitudes(self, program: Program) -> None:
        """Finds each tensor's largest magnitude. The graph takes the maxima, to keep no tensor."""
        engines = [each.converted for each in program.segments if each.is_engine]
        wanted = {name for graph in engines for name in _floats(graph)} - self.magnitudes.keys()
        if not (wanted and (self._prepared.samples or self._recorder)):
            return
        named = self._prepared.graph.names.derived

        def extend(segment: Segment) -> Graph:
            graph = segment.converted.overlay()
            patch = Patch(graph, graph.opsets[""], ("trtsub", "magnitude"))
            largest = [
                patch.op("ReduceMax", patch.op("Abs", name), into=named(name, "largest"))
                for name in _floats(graph)
                if name in wanted
            ]
            return graph.part(
                [*graph.nodes, *patch.nodes], graph.inputs, [*graph.outputs, *largest]
            )

        draft, outputs = self._extended(program, extend), [named(n, "largest") for n in wanted]
        found = self._recorder.magnitudes(draft, outputs) if self._recorder else {}
        for values in self._watch(draft):
            found = {n: max(float(values[n].max(initial=0)), found.get(n, 0)) for n in outputs}
        self.magnitudes |= {name: found.get(named(name, "largest"), 0) for name in wanted}

    def measure_energies(
        self, program: Program, base: Callable[[Segment], Graph], names: Iterable[str]
    ) -> None:
        """On the samples, or else on the decoder's own text. `base` gives the graph of `names`."""
        prepared, wanted = self._prepared, {*names} - self.energies.keys()
        if not (wanted and prepared.decoder and (prepared.samples or self._recorder)):
            return
        named = prepared.graph.names.derived

        def extend(segment: Segment) -> Graph:
            graph = base(segment).overlay()
            patch = Patch(graph, max(graph.opsets[""], 13), ("trtsub", "energy"))
            own = [
                n
                for n in dict.fromkeys(e.inputs[0] for e in graph.nodes if e.inputs)
                if n in wanted
            ]
            for name in own:
                # Each token counts alike, since the first one's huge values would drown the others.
                squares = patch.op("Flatten", patch.op("Mul", name, name), axis=-1)
                totals = patch.op("Add", patch.op("ReduceSum", squares, [1]), np.float32(1e-20))
                shares = patch.op("Div", squares, totals)
                patch.op("ReduceSum", shares, [0], into=named(name, "energy"), keepdims=0)
            outputs = *graph.outputs, *(named(name, "energy") for name in own)
            return graph.part([*graph.nodes, *patch.nodes], graph.inputs, outputs)

        feeds: Iterable[Feed] = with_progress(prepared.samples)
        if self._recorder and not prepared.samples:
            feeds = self._recorder.own_prompts(self._drafter.draft(program, {}), _CALIBRATION_ROWS)
        totals: dict[str, Array] = {}
        for values in self._watch(self._extended(program, extend), feeds):
            totals = {n: totals.get(n, 0) + values[named(n, "energy")] for n in wanted}
        self.energies |= {name: each for name, each in totals.items() if np.isfinite(each).all()}

    def calibrate(
        self,
        program: Program,
        base: Callable[[Segment], Graph],
        names: Iterable[str],
        quantized: NumberFormat | None,
    ) -> None:
        """Finds the thresholds of these tensors. `base` gives the graph that they are in."""
        wanted = unknown_tensors(names, self.thresholds, bool(self._prepared.samples))
        if not wanted:
            return

        def extend(segment: Segment) -> Graph:
            graph = base(segment)
            written = (name for node in graph.nodes for name in node.writes if name in wanted)
            return replace(graph, outputs=tuple(dict.fromkeys((*graph.outputs, *written))))

        observer = self._options.observer or read_observer("observer", usual_observer(quantized))
        self.thresholds |= calibrate(observer, wanted, self._watch(self._extended(program, extend)))

    def _extended(self, program: Program, extend: Callable[[Segment], Graph]) -> Draft:
        """`extend` gives an engine more outputs."""
        graphs = {each: extend(each) for each in program.segments if each.is_engine}
        return self._drafter.draft(program, graphs)

    def _watch(self, draft: Draft, feeds: Iterable[Feed] | None = None) -> Iterator[Feed]:
        """For each sample, or else each of `feeds`, the tensors at the cuts."""
        reference = Reference(draft, replace(self._prepared.cpu, optimize=False))
        for sample in with_progress(self._prepared.samples) if feeds is None else feeds:
            try:
                cases = (case for each in reference.cases(sample).values() for case in each)
            except (BundleError, RequestError) as error:
                raise OptionError(f"The model fails on the samples: {error}") from error
            yield sample | {name: v for case in cases for name, v in case.expected.items()}


def _floats(graph: Graph) -> list[str]:
    names = (*graph.inputs, *(name for node in graph.nodes for name in node.writes))
    return [name for name in dict.fromkeys(names) if graph.tensor(name).dtype == "float32"]
