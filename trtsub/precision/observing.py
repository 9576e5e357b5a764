"""What the samples show of the engines' tensors. Each tensor is watched once."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from trtsub.graph.index import Graph
from trtsub.partition.segments import Program, Segment
from trtsub.precision.calibration import (
    calibrate,
    read_observer,
    unknown_tensors,
    usual_observer,
)
from trtsub.precision.options import PrecisionOptions
from trtsub.shapes.prepared import Prepared

# For each sample, the tensors that cross the cuts, with these graphs in place of the engines.
Watch = Callable[[Program, Mapping[Segment, Graph]], Iterator[dict[str, Any]]]


class Observations:
    def __init__(self, prepared: Prepared, options: PrecisionOptions, watch: Watch) -> None:
        self._prepared, self._options, self._run = prepared, options, watch
        # The largest magnitude of each tensor, and where each activation is clipped.
        self.magnitudes: dict[str, float] = {}
        self.thresholds = dict(options.scales or {})

    def measure(self, program: Program) -> None:
        """The graph takes each maximum itself, so no tensor is kept."""
        engines = [each.converted for each in program.segments if each.is_engine]
        wanted = {name for graph in engines for name in _floats(graph)} - self.magnitudes.keys()
        if not (wanted and self._prepared.samples):
            return
        named = self._prepared.graph.names.derived

        def extend(segment: Segment) -> Graph:
            graph = segment.converted
            names = [name for name in _floats(graph) if name in wanted]
            probes, opset = [], graph.opsets[""]
            for name in names:
                size = named(name, "abs")
                probes.append(graph.new_node("Abs", [name], size, opset))
                probes.append(graph.new_node("ReduceMax", [size], named(name, "largest"), opset))
            outputs = (*graph.outputs, *(named(name, "largest") for name in names))
            return graph.part([*graph.nodes, *probes], graph.inputs, outputs)

        for values in self._watch(program, extend):
            for name in wanted:
                largest = float(values[named(name, "largest")].max(initial=0))
                self.magnitudes[name] = max(largest, self.magnitudes.get(name, 0))

    def calibrate(
        self,
        program: Program,
        base: Callable[[Segment], Graph],
        names: Iterable[str],
        precision: str,
    ) -> None:
        """`base` gives the graph that the names are in."""
        wanted = unknown_tensors(names, self.thresholds, bool(self._prepared.samples))
        if not wanted:
            return

        def extend(segment: Segment) -> Graph:
            graph = base(segment)
            written = (name for node in graph.nodes for name in node.writes if name in wanted)
            return replace(graph, outputs=tuple(dict.fromkeys((*graph.outputs, *written))))

        observer = self._options.observer or read_observer("observer", usual_observer(precision))
        self.thresholds |= calibrate(observer, wanted, self._watch(program, extend))

    def _watch(
        self, program: Program, extend: Callable[[Segment], Graph]
    ) -> Iterator[dict[str, Any]]:
        engines = (each for each in program.segments if each.is_engine)
        return self._run(program, {each: extend(each) for each in engines})


def _floats(graph: Graph) -> list[str]:
    names = (*graph.inputs, *(name for node in graph.nodes for name in node.writes))
    return [name for name in dict.fromkeys(names) if graph.tensor(name).dtype == "float32"]
