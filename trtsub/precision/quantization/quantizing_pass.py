"""The pass that puts an engine's layers into int8 or fp8, or their weights into int4."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import onnx

from trtsub.ir.index import Graph
from trtsub.options.precision import NumberFormat
from trtsub.partition.segments import Segment
from trtsub.precision.fp32_form import Fp32Form
from trtsub.precision.overrides import Overrides
from trtsub.precision.quantization.quantizing import Scheme, layers, quantized, takes_int4, watched
from trtsub.values import Array


@dataclass(frozen=True)
class QuantizingPass:
    # With int4, `scheme` is for the layers that have 8 bits.
    format: NumberFormat | None
    # None if nothing is to be quantized.
    scheme: Scheme | None
    fp32: Fp32Form
    # The model's outermost graph. The samples cannot be watched inside the bodies of its loops.
    top_graph: Graph
    # Where each activation is clipped. Calibration fills it in.
    thresholds: Mapping[str, float]
    # The mean square of each channel, for the inputs of a decoder's layers in 4 bits.
    energies: Mapping[str, Array]
    # The guard makes many graphs of the same weights.
    _stored: dict[str, list[onnx.TensorProto]] = field(default_factory=dict)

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
            and (self.format, node.name) not in overrides.too_narrow
        ]

    def activations(self, segment: Segment) -> list[str]:
        """The tensors that need a threshold."""
        if not self.scheme or self.scheme.weight_only:
            return []
        return list(watched(self.fp32.graph(segment), self.layers(segment, Overrides())))

    def in_4_bits(self, segment: Segment, overrides: Overrides) -> list[str]:
        graph = self.fp32.graph(segment)
        chosen = {*(self.layers(segment, overrides) if self.format is NumberFormat.INT4 else ())}
        chosen -= overrides.in_8_bits
        return [
            node.name for node in graph.nodes if node.name in chosen and takes_int4(node, graph)
        ]

    def inputs_in_4_bits(self, segment: Segment) -> list[str]:
        names, nodes = {*self.in_4_bits(segment, Overrides())}, self.fp32.graph(segment).nodes
        return [e.inputs[0] for e in nodes if e.name in names and not e.attrs.get("transA")]

    def apply(self, segment: Segment, overrides: Overrides) -> Graph:
        graph = self.fp32.graph(segment)
        if self.scheme is None:
            return graph
        chosen, narrowest = (
            {*self.layers(segment, overrides)},
            {*self.in_4_bits(segment, overrides)},
        )
        return quantized(
            graph, chosen, self.thresholds, self.scheme, narrowest, self._stored, self.energies
        )

    def apply_only_to(
        self, names: Collection[str], segment: Segment, in_8_bits: frozenset[str] = frozenset()
    ) -> Graph:
        """Shows the error that these layers cause by themselves."""
        others = frozenset(self.layers(segment, Overrides())).difference(names)
        return self.apply(segment, Overrides(unquantized=others, in_8_bits=in_8_bits))
