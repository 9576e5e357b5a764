"""The pass that puts an engine's layers into int8 or fp8."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from trtsub.graph.index import Graph
from trtsub.partition.segments import Segment
from trtsub.precision.fp32_form import Fp32Form
from trtsub.precision.overrides import Overrides
from trtsub.precision.quantizing import Scheme, layers, quantized, watched


@dataclass(frozen=True)
class QuantizingPass:
    # "int8" or "fp8".
    precision: str
    # None if nothing is to be quantized.
    scheme: Scheme | None
    fp32: Fp32Form
    # The model's outermost graph. The samples cannot be watched inside the bodies of its loops.
    top_graph: Graph
    # Where each activation is clipped. Calibration fills it in.
    thresholds: Mapping[str, float]

    def layers(self, segment: Segment, overrides: Overrides) -> list[str]:
        """The names of the layers to quantize."""
        if not self.scheme or not (self.scheme.weight_only or segment.graph is self.top_graph):
            return []
        is_kept = self.fp32.keeps(segment, overrides)
        return [
            node.name
            for node in layers(self.fp32.graph(segment))
            if not is_kept(node)
            and node.name not in overrides.unquantized
            and (self.precision, node.name) not in overrides.too_narrow
        ]

    def activations(self, segment: Segment) -> list[str]:
        """The tensors that need a threshold."""
        if not self.scheme or self.scheme.weight_only:
            return []
        return list(watched(self.fp32.graph(segment), self.layers(segment, Overrides())))

    def apply(self, segment: Segment, chosen: Collection[str]) -> Graph:
        graph = self.fp32.graph(segment)
        return quantized(graph, set(chosen), self.thresholds, self.scheme) if self.scheme else graph

    def apply_only_to(self, names: Collection[str], segment: Segment) -> Graph:
        """Shows the error that these layers cause by themselves."""
        return self.apply(segment, set(names).intersection(self.layers(segment, Overrides())))
