"""Writes the casts around the nodes that run in 16 bits."""

from collections import ChainMap
from collections.abc import Collection, Iterable
from dataclasses import replace

import numpy as np

from trtsub.ir.index import Graph, Node, live_nodes
from trtsub.ir.op_facts import QUANTIZERS, READS_SHAPE_ONLY
from trtsub.ir.patch import Patch
from trtsub.precision.half.mixed import clamped, data_positions

_READS_ANY_WIDTH = READS_SHAPE_ONLY | {"IsNaN"}
# The first in which Q/DQ takes a scale of 16 bits.
_QUANTIZER_OPSET = 19


def cast_node(graph: Graph, source: str, name: str) -> Node:
    patch = Patch(graph, graph.opsets[""], (name,))
    patch.cast(source, graph.tensor(name).dtype, into=name)
    return patch.nodes[0]


def in_low_precision(graph: Graph, low: Collection[str], dtype: str) -> Graph:
    """Each tensor is cast at most once each way, and each weight is converted once.

    Tensors keep their names in float32, so the graph's inputs and outputs keep their types.
    """
    graph = graph.overlay()
    born_low: set[str] = set()

    def converted(name: str, is_scale: bool) -> str:
        held = graph.names.derived(name, f"{dtype}{' scale' * is_scale}")
        if not graph.is_constant(held):
            values = clamped(graph.weights.array(graph.initializers[name]), dtype)
            if is_scale:
                # TensorRT takes no scale of zero.
                values = np.where(values == 0, np.finfo(np.float16).smallest_subnormal, values)
            graph.add_constant(held, np.asarray(values))
        return held

    def rewrite(
        nodes: Iterable[Node], outputs: Iterable[str], twins: ChainMap[str, str], *scope: str
    ) -> tuple[Node, ...]:
        rewritten: list[Node] = []

        def twin(node: Node, position: int) -> str:
            name = node.inputs[position]
            if graph.is_constant(name):
                return converted(name, node.op in QUANTIZERS and position == 1)
            if (cast := graph.producer(name, "Cast")) and graph.tensor(
                cast.inputs[0]
            ).dtype == dtype:
                return cast.inputs[0]
            if name not in twins:
                twins[name] = graph.add_like(graph.names.derived(name, dtype, *scope), name, dtype)
                rewritten.append(cast_node(graph, name, twins[name]))
            return twins[name]

        for node in nodes:
            if node.name not in low:
                if node.op in _READS_ANY_WIDTH and node.inputs[0] in born_low:
                    node = node.rewired([twins[node.inputs[0]]])
                rewritten.append(
                    node.with_bodies(
                        lambda b: rewrite(b.nodes, b.outputs, twins.new_child(), b.outputs[0])
                    )
                )
                continue
            positions = data_positions(node, graph, dtype)
            inputs = [twin(node, n) if n in positions else e for n, e in enumerate(node.inputs)]
            results = [
                name for name in _data_outputs(node) if graph.tensor(name).dtype == "float32"
            ]
            for name in results:
                twins[name] = graph.add_like(graph.names.derived(name, dtype), name, dtype)
            born_low.update(results)
            narrow = node.rewired(inputs, [twins[n] if n in results else n for n in node.outputs])
            if node.op in QUANTIZERS:
                narrow.opset = max(node.opset, _QUANTIZER_OPSET)
            rewritten.append(narrow)
            if node.op == "DequantizeLinear":
                # A layer in fp32 is quantized only if it reads a DequantizeLinear directly.
                name = graph.names.derived(node.name, "float32")
                rewritten.append(node.renamed(name).standing_for([node.name]))
            else:
                rewritten += [cast_node(graph, twins[name], name) for name in results]
        return live_nodes(rewritten, outputs)

    return replace(graph, nodes=rewrite(graph.nodes, graph.outputs, ChainMap()))


def _data_outputs(node: Node) -> tuple[str, ...]:
    """A normalization's statistics are float32 whatever its data is."""
    return node.writes[:1] if node.op == "LayerNormalization" else node.writes
