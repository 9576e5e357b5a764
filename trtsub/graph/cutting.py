"""Writes a part of a graph as a standalone ONNX model."""

from collections.abc import Iterable, Mapping, Sequence

import onnx
from onnx import helper

from trtsub.graph.index import Graph, Node, free_tensors, live_nodes, walk
from trtsub.graph.tensors import Tensor

# From IR 4 on, an initializer need not be an input.
_OLDEST_IR = 4


def cut(
    part: Graph, declared: Mapping[str, Tensor] | None = None, *, overridable: bool = True
) -> onnx.ModelProto:
    """The model that computes `part.outputs` from those of `part.inputs` that it needs.

    `declared` replaces what the graph knows of some inputs. Unless `overridable`, the
    model's defaults become plain weights.
    """
    given = set(part.inputs)
    nodes = [_leaving_alone(given, node) for node in live_nodes(part.nodes, part.outputs, given)]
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
    return make_model(graph, opsets_of(nodes, part.opsets[""]))


def opsets_of(nodes: Sequence[Node], default: int) -> dict[str, int]:
    opsets: dict[str, int] = {}
    for node in walk(nodes):
        opsets[node.domain] = max(node.opset, opsets.get(node.domain, 0))
    return {"": default} | opsets


def make_model(graph: onnx.GraphProto, opsets: Mapping[str, int]) -> onnx.ModelProto:
    imports = [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    ir_version = max(_OLDEST_IR, helper.find_min_ir_version_for(imports, ignore_unknown=True))
    return helper.make_model(
        graph, opset_imports=imports, ir_version=ir_version, producer_name="trtsub"
    )


def _leaving_alone(given: set[str], node: Node) -> Node:
    """A node that is repeated here for one output must not also write one that is fed."""
    if given.isdisjoint(node.writes):
        return node
    return node.rewired(outputs=[f"{n}/again" if n in given else n for n in node.outputs])
