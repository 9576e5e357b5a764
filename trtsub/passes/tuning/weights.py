"""Keeps quantized weights narrow until they are inside their product."""

from collections import defaultdict

import numpy as np

from trtsub.ir.index import Graph, Node
from trtsub.passes.tuning.editor import Editor


def scales_after_products(editor: Editor) -> None:
    """For one row, TensorRT-RTX 1.7 expands 8-bit weights that have a scale for each channel.

    With one scale for all it does not, and the next kernel applies the channels' own factors. It
    also expands those of products that it merges for sharing an input, so they are packed here.
    """
    graph, groups = editor.graph, defaultdict(list)
    for node in graph.nodes:
        if (source := _weights_by_channel(node, graph)) and not editor.is_pinned(node):
            groups[node.inputs[0], graph.tensor(source.inputs[0]).dtype].append((node, source))
    for (x, dtype), group in groups.items():
        products, sources = zip(*group, strict=True)
        matrices, scales = (
            [np.asarray(graph.constant(e.inputs[n])) for e in sources] for n in (0, 1)
        )
        patch, scale = editor.instead_of(*products, opset=sources[0].opset), np.concatenate(scales)
        stored = np.concatenate(matrices, 1) if len(group) > 1 else sources[0].inputs[0]
        weights = patch.op("DequantizeLinear", stored, scale.max(), np.zeros((), dtype))
        packed = patch.op("Mul", patch.op("MatMul", x, weights), scale / scale.max())
        parts = patch.split(packed, list(map(len, scales)), -1) if len(group) > 1 else [packed]
        for product, part in zip(products, parts, strict=True):
            patch.op("Identity", part, into=product.outputs[0])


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
