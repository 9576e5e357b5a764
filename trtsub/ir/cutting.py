"""Writes a part of a graph as a standalone ONNX model."""

from collections.abc import Iterable, Mapping

import onnx
from onnx import helper

from trtsub.ir.index import Graph, Node, free_tensors, live_nodes
from trtsub.ir.opsets import in_one_opset, make_model
from trtsub.ir.tensors import Tensor


def cut(
    part: Graph, declared: Mapping[str, Tensor] | None = None, *, overridable: bool = True
) -> onnx.ModelProto:
    """The model that computes `part.outputs` from those of `part.inputs` that it needs.

    `declared` replaces what the graph knows of some inputs. Unless `overridable`, the
    model's defaults become plain weights.
    """
    part, given = part.overlay(), set(part.inputs)
    live = live_nodes(_substituted(part.nodes), part.outputs, given)
    nodes, opsets = in_one_opset(part, [_leaving_alone(part, given, node) for node in live])
    used = dict.fromkeys((*free_tensors(nodes), *part.outputs))
    inputs = [name for name in part.inputs if name in used]
    if overridable:
        inputs += [name for name in used if name in part.defaults]
    declared = declared or {}

    def infos(names: Iterable[str]) -> list[onnx.ValueInfoProto]:
        return [
            helper.make_value_info(name, (declared.get(name) or part.tensor(name)).to_type())
            for name in names
        ]

    graph = helper.make_graph(
        [node.proto for node in nodes],
        "segment",
        infos(inputs),
        infos(part.outputs),
        [part.initializers[name] for name in used if part.is_constant(name)],
    )
    return make_model(graph, opsets)


def _substituted(nodes: Iterable[Node]) -> list[Node]:
    return [
        each.with_bodies(lambda body: _substituted(body.nodes))
        for node in nodes
        for each in node.substitute or (node,)
    ]


def _leaving_alone(graph: Graph, given: set[str], node: Node) -> Node:
    """A node that is repeated here for one output must not also write one that is fed."""
    if given.isdisjoint(node.writes):
        return node
    outputs = (graph.names.derived(n, "again") if n in given else n for n in node.outputs)
    return node.rewired(outputs=outputs)
