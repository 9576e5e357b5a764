from collections.abc import Sequence

import onnx_graphsurgeon as gs

from trtsub.converters.base import Converter
from trtsub.converters.surgery import Results, Rewrite
from trtsub.ir.index import Graph, Node


class UnpackedHeads(Converter):
    """MultiHeadAttention with its queries, keys and values apart. Only CUDA takes them packed.

    A packed tensor is [batch, length, heads, 2 or 3, depth].
    """

    ops = ("com.microsoft::MultiHeadAttention",)

    def claim(self, node: Node, graph: Graph) -> Sequence[Node] | None:
        packed = graph.tensor(node.input(1) or node.inputs[0])
        return () if not node.input(2) and packed.rank == 5 else None

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        *query, packed = (each for each in node.inputs[:2] if each.name)
        depth = graph.shape(packed)[4]
        width = -1 if depth is None else node.attrs["num_heads"] * depth
        parts = (graph.op("Gather", packed, n, axis=3) for n in range(3 - len(query)))
        inputs = *query, *(graph.op("Reshape", e, [0, 0, width]) for e in parts), *node.inputs[3:]
        return graph.node(self.ops[0], *inputs, outputs=len(node.outputs), **node.attrs)
