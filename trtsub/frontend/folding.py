"""Replaces nodes whose small results are known with constants, and settled Ifs with a branch."""

from collections.abc import Callable, Sequence

from trtsub.ir.index import Graph, Node, live_nodes
from trtsub.ir.op_facts import QUANTIZERS
from trtsub.ir.patch import Patch


def fold(graph: Graph, nodes: Sequence[Node], keep: Callable[[str], bool]) -> list[Node]:
    """The nodes that remain. A tensor that is to `keep` is still written by one of them."""
    remaining = []
    for node in nodes:
        values = {name: graph.tensor(name).value for name in node.writes}
        known = {name: value for name, value in values.items() if value is not None}
        if len(known) == len(values) and not _carries_precision(graph, node):
            for name, value in known.items():
                if keep(name):
                    held = graph.add_constant(graph.names.fresh(f"{name}/value"), value)
                    remaining.append(_copy(graph, node, held, name))
                else:
                    graph.initializers[name] = graph.weights.draft(name, value)
        elif node.op == "If" and (condition := graph.tensor(node.inputs[0]).value) is not None:
            taken = node.bodies["then_branch" if condition.all() else "else_branch"]
            pairs = zip(taken.outputs, node.outputs, strict=True)
            copies = [_copy(graph, node, source, name) for source, name in pairs if name]
            remaining += fold(graph, [*taken.nodes, *copies], keep)
        else:
            remaining.append(
                node.with_bodies(
                    lambda body: live_nodes(
                        fold(graph, body.nodes, body.outputs.__contains__), body.outputs
                    )
                )
            )
    return remaining


def _copy(graph: Graph, node: Node, source: str, name: str) -> Node:
    patch = Patch(graph, 13 if node.domain else node.opset, (name,))
    patch.op("Identity", source, into=name)
    return patch.nodes[0]


def _carries_precision(graph: Graph, node: Node) -> bool:
    """Q/DQ nodes tell the backend which precision to use, so they stay, and so do their readers."""
    if node.op in QUANTIZERS:
        return True
    return any(
        graph.tensor(name).value is not None and not graph.is_constant(name) for name in node.inputs
    )
