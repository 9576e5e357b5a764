from collections.abc import Sequence

from trtsub.converters.base import BaseConverter, Fragment
from trtsub.converters.surgery import Rewrite
from trtsub.ir.index import Graph, Node

# For an op: the first of the outputs that can go, without a change to those before it.
_FIRST_EXTRA = {"Attention": 3, "Dropout": 1, "LayerNormalization": 1, "MaxPool": 1}


class UnreadOutputs(BaseConverter):
    """Backends and converters refuse some optional outputs, even if nothing reads them."""

    ops = tuple(_FIRST_EXTRA)

    def claim(self, node: Node, graph: Graph) -> Sequence[Node] | None:
        return () if not node.domain and _needed(node, graph) < len(node.outputs) else None

    def fragment(self, node: Node, claimed: Sequence[Node], graph: Graph) -> Fragment:
        rewrite = Rewrite([node], graph, node.opset)
        results = rewrite.copy_of_node(outputs=_needed(node, graph))
        return Fragment(rewrite.export(results), node.opset)


def _needed(node: Node, graph: Graph) -> int:
    """How many of the node's outputs must stay."""
    return 1 + max(
        position
        for position, name in enumerate(node.outputs)
        if name and (position < _FIRST_EXTRA[node.op] or graph.is_read(name))
    )
