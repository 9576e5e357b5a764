"""Makes ONNX Runtime's CPU provider round and overflow as an engine in 16 bits would.

It has few 16-bit kernels, and otherwise computes in float32 behind casts that it then removes. So
each such node is run in float32 here, with its result cast down and up again.
"""

from collections.abc import Collection, Iterable
from dataclasses import replace

import numpy as np

from trtsub.ir.cached_attention import in_standard_onnx
from trtsub.ir.index import Graph, Node, live_nodes
from trtsub.ir.patch import Patch
from trtsub.ir.tensors import HALF_TYPES
from trtsub.passes.tuning.attention import attentions
from trtsub.precision.half.casting import cast_node


def with_explicit_rounding(graph: Graph, fused: Collection[str] = ()) -> Graph:
    """`fused` names nodes of the model that are in fused attention, whose scores stay in fp32."""
    graph = _with_wide_scores(in_standard_onnx(graph).overlay(), set(fused))

    def is_narrow(name: str) -> bool:
        return graph.tensor(name).dtype in HALF_TYPES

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
            sides = ([wide.get(n, n) for n in side] for side in (node.inputs, node.outputs))
            if node.qualified_op == "Attention" and node.input(3) and len(node.writes) == 1:
                dtype = graph.tensor(node.inputs[0]).dtype
                rewritten += _with_rounded_scores(graph, node.rewired(*sides), dtype)
            else:
                rewritten.append(node.rewired(*sides))
            rewritten += [cast_node(graph, wide[n], n) for n in node.writes if n in wide]
        return rewritten

    return replace(graph, nodes=live_nodes(rewrite(graph.nodes), graph.outputs))


def _with_wide_scores(graph: Graph, fused: set[str]) -> Graph:
    """A fused kernel keeps the scores in its accumulators, from their product to the Softmax."""
    inside = set[Node]()
    for each in attentions(graph):
        if not fused.isdisjoint(each.softmax.origins):
            inside.update((each.products[0], *(node for node, _ in each.steps), each.softmax))
    wide, nodes = dict[str, str](), list[Node]()
    for node in graph.nodes:
        if node not in inside:
            nodes.append(node.with_bodies(lambda b: _with_wide_scores(graph.body(b), fused).nodes))
            continue
        patch, (result,) = Patch(graph, node.opset, (node.name, "fused"), nodes), node.outputs
        inputs = [
            wide.get(name)
            or (patch.cast(name, "float32") if graph.tensor(name).dtype in HALF_TYPES else name)
            for name in node.inputs
        ]
        wide[result] = graph.add_like(graph.names.derived(result, "fused"), result, "float32")
        if node.op == "Cast":
            patch.op("Identity", inputs[0], into=wide[result])
        else:
            nodes.append(node.rewired(inputs, [wide[result]]))
        patch.cast(wide[result], graph.tensor(result).dtype, into=result)
    return replace(graph, nodes=tuple(nodes))


def _with_rounded_scores(graph: Graph, attention: Node, dtype: str) -> list[Node]:
    """For the op of a decoder's attention. Its scores may be in 16 bits, whether it fuses or not.

    The op runs once for its scores, and once more with their rounding error added to its mask.
    """
    patch, inputs = Patch(graph, attention.opset, (attention.name, "scores")), [*attention.inputs]
    scores, mask = patch.tensor("float32"), inputs[3]
    first = attention.rewired(outputs=[patch.tensor("float32"), "", "", scores])
    patch.nodes.append(first.renamed(graph.names.derived(attention.name, "for scores")))
    error = patch.op("Sub", patch.cast(patch.cast(scores, dtype), "float32"), scores)
    if graph.tensor(mask).dtype == "bool":
        inputs[3] = patch.op("Where", mask, error, np.float32(-np.inf), dtype="float32")
    else:
        inputs[3] = patch.op("Add", mask, error)
    return [*patch.nodes, attention.rewired(inputs)]
