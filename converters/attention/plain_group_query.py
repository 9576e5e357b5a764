from collections.abc import Sequence

import onnx_graphsurgeon as gs

from trtsub.converters.base import Converter
from trtsub.converters.contrib.norms import rms_norm
from trtsub.converters.surgery import Results, Rewrite, optional
from trtsub.ir.index import Graph, Node

_QUERY_NORM, _KEY_NORM = 14, 15


class PlainGroupQuery(Converter):
    """GroupQueryAttention without what ONNX Runtime's CPU kernel lacks, or a sequence cannot use.

    The norms of its queries and keys go before it. With `context`, a cache that holds only a window
    grows as the others do, since a sequence starts empty. The window still bounds the attention.
    """

    ops = ("com.microsoft::GroupQueryAttention",)

    def __init__(self, has_context: bool) -> None:
        self._has_context = has_context

    def claim(self, node: Node, graph: Graph) -> Sequence[Node] | None:
        has_norms = node.input(_QUERY_NORM) and node.input(_KEY_NORM)
        is_cut_short = self._has_context and node.attrs.get("sliding_window_cache")
        return () if has_norms or is_cut_short else None

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        inputs, attrs = list(node.inputs), node.attrs
        if optional(inputs, _QUERY_NORM) is not None:
            heads, shared = attrs["num_heads"], attrs["kv_num_heads"]
            depth = graph.fixed(inputs[_QUERY_NORM], 0)
            if optional(inputs, 1) is None:
                widths = [each * depth for each in (heads, shared, shared)]
                inputs[:3] = graph.node("Split", inputs[0], widths, axis=2, outputs=3)
            for n, (letter, count) in enumerate((("q", heads), ("k", shared))):
                epsilon = attrs.get(f"{letter}_norm_epsilon", attrs.get("qk_norm_epsilon", 1e-6))
                by_head = graph.op("Reshape", inputs[n], [0, 0, count, depth])
                normal, _ = rms_norm(graph, by_head, inputs[_QUERY_NORM + n], [-1], epsilon)
                inputs[n] = graph.op("Reshape", normal, [0, 0, count * depth])
                inputs[_QUERY_NORM + n] = gs.Variable.empty()
        dropped = ("norm_epsilon", "sliding_window_cache") if self._has_context else "norm_epsilon"
        kept = {name: each for name, each in attrs.items() if not name.endswith(dropped)}
        return graph.node(f"{node.domain}::{node.op}", *inputs, outputs=len(node.outputs), **kept)
