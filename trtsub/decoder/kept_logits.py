"""Lets the engine compute the logits of only the last few tokens."""

from dataclasses import replace

import numpy as np

from trtsub.decoder.detect import Decoder
from trtsub.ir.index import Graph, Node, free_tensors, live_nodes
from trtsub.ir.op_facts import ELEMENTWISE, QUANTIZERS
from trtsub.ir.ordering import ordered
from trtsub.ir.patch import Patch
from trtsub.shapes.symbolic.shapes import SymbolicShapes


def with_kept_logits(graph: Graph, sizes: SymbolicShapes, decoder: Decoder, marker: str) -> Graph:
    """Slices the hidden states before the head. Any other form of head is left as it is.

    `marker` is an input whose values nobody reads: its second dimension is the count. A shape can
    change without a new engine, and with no wait for the device.
    """
    if (first := _start_of_the_head(graph, decoder.entry.logits)) is None:
        return graph
    hidden, lengths = first.inputs[0], decoder.sizes()
    dims = sizes.dims(hidden, graph)
    if not dims or len(dims) != 3 or dims[:2] != (lengths["batch"], lengths["new"]):
        return graph
    patch = Patch(graph, max(graph.opsets[""], 15), ("trtsub", "kept"))
    start = patch.op("Neg", patch.op("Shape", marker, start=1, end=2))
    last = patch.op("Slice", hidden, start, [np.iinfo(np.int32).max], [1])
    graph.tensors[last] = graph.tensor(hidden)
    nodes = (n.rewired([last, *n.inputs[1:]]) if n is first else n for n in graph.nodes)
    return replace(graph, nodes=tuple(ordered([*nodes, *patch.nodes])))


def _start_of_the_head(graph: Graph, logits: str | None) -> Node | None:
    """The last product with a weight, or its quantizer, if all after it treats each token apart."""
    if logits is None or logits not in graph.outputs or graph.readers(logits):
        return None

    def is_fixed(name: str, rank: int) -> bool:
        sources = free_tensors(live_nodes(graph.nodes, [name])) or [name]
        shape = graph.tensor(name).shape
        is_for_all_tokens = shape is not None and all(each == 1 for each in shape[:-rank])
        return is_for_all_tokens and all(map(graph.is_constant, sources))

    def only_for_it(name: str) -> Node | None:
        is_alone = len(graph.readers(name)) == 1 and name not in graph.outputs
        return graph.producer(name) if is_alone else None

    node = graph.producer(logits)
    while node and node.qualified_op in ELEMENTWISE:
        varying = [name for name in node.reads if not is_fixed(name, 1)]
        node = only_for_it(varying[0]) if len(varying) == 1 else None
    if not (node and node.qualified_op == "MatMul" and is_fixed(node.inputs[1], 2)):
        return None
    while (earlier := only_for_it(node.inputs[0])) and earlier.op in QUANTIZERS:
        node = earlier
    return node
