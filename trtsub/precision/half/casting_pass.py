"""The pass that casts an engine's nodes to fp16 or bf16."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from trtsub.ir.index import Graph, Node, walk
from trtsub.ir.op_facts import rounds_activations
from trtsub.options.precision import NumberFormat
from trtsub.partition.segments import Segment
from trtsub.precision.fp32_form import Fp32Form
from trtsub.precision.half.casting import in_low_precision
from trtsub.precision.half.lists import MixedPrecisionLists
from trtsub.precision.half.mixed import WidthChoice, overflows, starts_low
from trtsub.precision.overrides import Overrides


@dataclass(frozen=True)
class CastingPass:
    # Unless it has 16 bits, the pass changes nothing.
    format: NumberFormat
    lists: MixedPrecisionLists
    # The ops that the backend cannot run in that type.
    unsupported_ops: Collection[str]
    fp32: Fp32Form
    model: Graph
    # The largest magnitude of each tensor in the samples. Watching them fills it in.
    magnitudes: Mapping[str, float]
    _weight_magnitudes: dict[str, float] = field(default_factory=dict)

    @property
    def dtype(self) -> str | None:
        return self.format.dtype if self.format.bits == 16 else None

    def layers(self, segment: Segment, overrides: Overrides) -> list[str]:
        """The nodes that are in 16 bits in their own right. The others follow these."""
        return (
            self._choose(self.fp32.graph(segment), segment, overrides).roots if self.dtype else []
        )

    def apply(self, graph: Graph, segment: Segment, overrides: Overrides) -> Graph:
        if self.dtype is None:
            return graph
        return in_low_precision(graph, self._choose(graph, segment, overrides).low, self.dtype)

    def apply_only_to(self, names: Collection[str], segment: Segment) -> Graph:
        """Shows the error that these layers and their gray followers cause by themselves."""
        graph = self.fp32.graph(segment)
        others = (n.name for n in walk(graph.nodes) if starts_low(n, graph, self.lists))
        spared = {(self.format, name): "" for name in others if name not in names}
        return self.apply(graph, segment, Overrides(too_narrow=spared))

    def cannot_hold(self, node: Node, overrides: Overrides) -> bool:
        """Whether the node overflows on a sample, or has failed in this precision."""
        has_failed = (self.format, node.name) in overrides.too_narrow
        return has_failed or overflows(node, self.magnitudes)

    def refused_white_ops(self, segment: Segment, overrides: Overrides) -> set[str]:
        if self.dtype is None:
            return set()
        return self._choose(self.fp32.graph(segment), segment, overrides).refused_white_ops

    def _choose(self, graph: Graph, segment: Segment, overrides: Overrides) -> WidthChoice:
        choice = replace(
            self._blank_choice(),
            is_kept=self.fp32.keeps(segment, overrides),
            is_passed_over=lambda node: any(
                (self.format, name) in overrides.too_narrow for name in node.origins
            ),
            huge_tensors=set(self._huge_tensors),
            # A scale in 16 bits moves the model's own grid a little, and so changes many roundings.
            quantizers_follow=bool(overrides.raised) and self._has_own_quantizers,
        )
        choice.walk(graph)
        return choice

    def _blank_choice(self) -> WidthChoice:
        return WidthChoice(
            dtype=self.format.dtype,
            lists=self.lists,
            unsupported_ops=self.unsupported_ops,
            magnitudes=self.magnitudes,
            weight_magnitudes=self._weight_magnitudes,
        )

    @cached_property
    def _has_own_quantizers(self) -> bool:
        return any(map(rounds_activations, walk(self.model.nodes)))

    @cached_property
    def _huge_tensors(self) -> set[str]:
        """From the whole model, because a mask may be made in one segment and read in another."""
        choice = self._blank_choice()
        choice.walk(self.model)
        return choice.huge_tensors
