"""Replaces nodes whose small results are known with constants."""

from collections.abc import Collection, Sequence

from trtsub.graph.index import Graph, Node, live_nodes
from trtsub.graph.op_facts import QUANTIZERS


def fold(graph: Graph, nodes: Sequence[Node], keep: Collection[str] = ()) -> list[Node]:
    """The nodes that remain. Those that write a tensor in `keep` always do."""
    remaining = []
    for node in nodes:
        values = {name: graph.tensor(name).value for name in node.writes if name not in keep}
        known = {name: value for name, value in values.items() if value is not None}
        if len(known) == len(node.writes) and not _carries_precision(graph, node):
            for name, value in known.items():
                graph.add_constant(name, value)
        elif node.bodies:
            bodies = {
                key: live_nodes(fold(graph, body.nodes, body.outputs), body.outputs)
                for key, body in node.bodies.items()
            }
            remaining.append(node.with_bodies(bodies))
        else:
            remaining.append(node)
    return remaining


def _carries_precision(graph: Graph, node: Node) -> bool:
    """Q/DQ nodes tell the backend which precision to use, so they stay, and so do their readers."""
    if node.op in QUANTIZERS:
        return True
    return any(
        graph.tensor(name).value is not None and not graph.is_constant(name) for name in node.inputs
    )
