"""Writes the casts around the nodes that run in 16 bits."""

from collections import ChainMap
from collections.abc import Collection, Iterable
from dataclasses import replace

from trtsub.graph.index import Graph, Node, live_nodes
from trtsub.graph.op_facts import READS_SHAPE_ONLY
from trtsub.graph.tensors import onnx_dtype
from trtsub.precision.mixed import clamped, data_positions


def cast_node(graph: Graph, source: str, name: str) -> Node:
    to = onnx_dtype(graph.tensor(name).dtype)
    return graph.new_node("Cast", [source], name, graph.opsets[""], to=to)


def in_low_precision(graph: Graph, low: Collection[str], dtype: str) -> Graph:
    """Each tensor is cast at most once each way, and each weight is converted once.

    Tensors keep their names in float32, so the graph's inputs and outputs keep their types.
    """
    graph = graph.overlay()

    def rewrite(
        nodes: Iterable[Node], outputs: Iterable[str], twins: ChainMap[str, str], *scope: str
    ) -> tuple[Node, ...]:
        rewritten: list[Node] = []

        def twin(name: str) -> str:
            if graph.is_constant(name):
                if not graph.is_constant(held := graph.names.derived(name, dtype)):
                    graph.add_constant(
                        held, clamped(graph.weights.array(graph.initializers[name]), dtype)
                    )
                return held
            if name not in twins:
                twins[name] = graph.add_like(graph.names.derived(name, dtype, *scope), name, dtype)
                rewritten.append(cast_node(graph, name, twins[name]))
            return twins[name]

        for node in nodes:
            if node.name not in low:
                if node.op in READS_SHAPE_ONLY and node.inputs[0] in born_low:
                    node = node.rewired([twins[node.inputs[0]]])
                rewritten.append(
                    node.with_bodies(
                        lambda b: rewrite(b.nodes, b.outputs, twins.new_child(), b.outputs[0])
                    )
                )
                continue
            positions = data_positions(node, graph, dtype)
            inputs = [twin(name) if n in positions else name for n, name in enumerate(node.inputs)]
            results = [
                name for name in _data_outputs(node) if graph.tensor(name).dtype == "float32"
            ]
            for name in results:
                twins[name] = graph.add_like(graph.names.derived(name, dtype), name, dtype)
            born_low.update(results)
            rewritten.append(
                node.rewired(inputs, [twins[n] if n in results else n for n in node.outputs])
            )
            rewritten += [cast_node(graph, twins[name], name) for name in results]
        return live_nodes(rewritten, outputs)

    born_low: set[str] = set()
    return replace(graph, nodes=rewrite(graph.nodes, graph.outputs, ChainMap()))


def _data_outputs(node: Node) -> tuple[str, ...]:
    """A normalization's statistics are float32 whatever its data is."""
    return node.writes[:1] if node.op == "LayerNormalization" else node.writes
