"""Keeps quantized weights narrow until they are inside their product."""

from collections import defaultdict

import numpy as np

from trtsub.graph.index import Graph, Node
from trtsub.tuning.editor import Editor


def scales_after_products(editor: Editor) -> None:
    """For one row, TensorRT-RTX 1.7 expands 8-bit weights that have a scale for each channel.

    With one scale for all it does not, and the next kernel applies the channels' own factors. It
    merges the products of one input, so those share their scale.
    """
    graph, groups = editor.graph, defaultdict(list)
    for node in graph.nodes:
        if source := _weights_by_channel(node, graph):
            scale = np.asarray(graph.constant(source.inputs[1]))
            groups[node.inputs[0]].append((node, source, scale))
    for group in groups.values():
        largest = max(scale.max() for _, _, scale in group)
        for node, source, scale in group:
            patch, stored = editor.instead_of(node, opset=source.opset), source.inputs[0]
            zero = np.zeros((), graph.tensor(stored).dtype)
            weights = patch.op("DequantizeLinear", stored, largest, zero)
            product = patch.op("MatMul", node.inputs[0], weights)
            patch.op("Mul", product, scale / largest, into=node.outputs[0])


def _weights_by_channel(node: Node, graph: Graph) -> Node | None:
    """The DequantizeLinear of a product in which only the weights have 8 bits."""
    if node.qualified_op != "MatMul" or graph.producer(node.inputs[0], "DequantizeLinear"):
        return None
    source = graph.producer(node.inputs[1], "DequantizeLinear")
    if source is None or not all(map(graph.is_constant, source.reads)):
        return None
    stored, scale = (graph.tensor(name) for name in source.inputs[:2])
    is_by_column = (stored.rank, scale.rank, source.attrs.get("axis", 1) % 2) == (2, 1, 1)
    is_narrow = stored.dtype in ("int8", "float8_e4m3fn")
    return source if is_narrow and is_by_column and scale.size > 1 else None
