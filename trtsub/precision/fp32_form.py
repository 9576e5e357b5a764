"""Each engine's graph in float32, where any lower precision starts, and the nodes that stay so."""

from collections.abc import Callable

from trtsub.ir.index import Graph, Node, walk
from trtsub.ir.opsets import in_opset
from trtsub.ir.patterns import matching_glob, names_op
from trtsub.options.precision import NumberFormat
from trtsub.partition.segments import Segment
from trtsub.precision.half.sensitive import sensitive_nodes
from trtsub.precision.half.widening import widened
from trtsub.precision.options import PrecisionOptions
from trtsub.precision.overrides import Overrides

# The first opset in which Conv and the pools take bfloat16.
_BF16_OPSET = 22


class Fp32Form:
    """`floats` is the format of what is not quantized, if the target has it, and else fp32."""

    def __init__(
        self,
        model: Graph,
        model_is_fp16: bool,
        options: PrecisionOptions,
        quantizes: bool,
        floats: NumberFormat,
    ) -> None:
        self._options, self._floats = options, floats
        self.model_is_fp16 = model_is_fp16
        is_lowered = quantizes or floats.bits == 16
        # The nodes that need float32, whatever the samples show.
        self.sensitive = sensitive_nodes(model) if is_lowered else set()
        self._graphs: dict[Segment, Graph] = {}

    def graph(self, segment: Segment) -> Graph:
        if segment not in self._graphs:
            graph = widened(segment.converted) if self.model_is_fp16 else segment.converted
            self._graphs[segment] = (
                in_opset(graph, _BF16_OPSET) if self._floats is NumberFormat.BF16 else graph
            )
        return self._graphs[segment]

    def keeps(self, segment: Segment, overrides: Overrides) -> Callable[[Node], bool]:
        """Tells whether a node stays in float32. So do the nodes that a converter made of it."""
        kept = {*self.sensitive, *overrides.raised, *kept_by_options(segment, self._options)}
        black_ops = self._options.black_ops
        return lambda node: not kept.isdisjoint(node.origins) or names_op(black_ops, node)


def kept_by_options(segment: Segment, options: PrecisionOptions) -> list[str]:
    """The names of the nodes that `fp32_nodes` and `fp32_tensors` keep in float32."""

    def is_named(node: Node) -> bool:
        tensors = (matching_glob(n, options.fp32_tensors) for n in (*node.reads, *node.writes))
        return bool(matching_glob(node.name, options.fp32_nodes)) or any(tensors)

    if not (options.fp32_nodes or options.fp32_tensors):
        return []
    nodes = walk((*segment.nodes, *segment.converted.nodes))
    return [node.name for node in nodes if is_named(node)]
