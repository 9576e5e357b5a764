"""Makes ONNX Runtime's CPU provider round and overflow as an engine in 16 bits would.

It has few 16-bit kernels, and otherwise computes in float32 behind casts that it then removes. So
each such node is run in float32 here, with its result cast down and up again.
"""

from collections.abc import Iterable
from dataclasses import replace

from trtsub.graph.index import Graph, Node, live_nodes
from trtsub.precision.casting import cast_node

_NARROW = "float16", "bfloat16"


def with_explicit_rounding(graph: Graph) -> Graph:
    graph = graph.overlay()

    def is_narrow(name: str) -> bool:
        return graph.tensor(name).dtype in _NARROW

    def rewrite(nodes: Iterable[Node]) -> list[Node]:
        rewritten = []
        for node in nodes:
            if (
                node.bodies
                or node.op in ("Cast", "CastLike")
                or not any(map(is_narrow, node.inputs))
            ):
                rewritten.append(node.with_bodies(lambda body: rewrite(body.nodes)))
                continue
            wide = {
                n: graph.add_like(graph.names.derived(node.name, "wide", n), n, "float32")
                for n in filter(is_narrow, (*node.reads, *node.writes))
            }
            rewritten += [cast_node(graph, n, wide[n]) for n in node.reads if n in wide]
            rewritten.append(
                node.rewired(
                    *([wide.get(n, n) for n in side] for side in (node.inputs, node.outputs))
                )
            )
            rewritten += [cast_node(graph, wide[n], n) for n in node.writes if n in wide]
        return rewritten

    return replace(graph, nodes=live_nodes(rewrite(graph.nodes), graph.outputs))
