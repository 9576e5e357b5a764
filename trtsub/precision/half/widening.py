"""Brings a model that is in fp16 already to fp32, from which any precision can be reached."""

from dataclasses import replace

import numpy as np

from trtsub.analysis.work import MATRIX_OPS
from trtsub.ir.index import Graph, Node, live_nodes, walk
from trtsub.ir.op_facts import QUANTIZERS, READS_SHAPE_ONLY
from trtsub.precision.half.casting import cast_node


def is_mostly(dtype: str, graph: Graph) -> bool:
    """Whether most of the graph's layers compute in that type."""
    types = [graph.tensor(n.writes[0]).dtype for n in walk(graph.nodes) if n.op in MATRIX_OPS]
    return types.count(dtype) > len(types) / 2


def widened(graph: Graph) -> Graph:
    """Its inputs, outputs and quantized weights keep their types, and so do its bodies."""
    graph, twins, nodes = graph.overlay(), dict[str, str](), list[Node]()

    def is_half(name: str) -> bool:
        return graph.tensor(name).dtype == "float16"

    def new_twin(name: str) -> str:
        twins[name] = graph.add_like(graph.names.derived(name, "widened"), name, "float32")
        return twins[name]

    def twin(name: str) -> str:
        if name not in twins and (values := graph.constant(name)) is not None:
            wide = np.asarray(values, np.float32)
            twins[name] = graph.add_constant(graph.names.derived(name, "widened"), wide)
        elif name not in twins:
            nodes.append(cast_node(graph, name, new_twin(name)))
        return twins[name]

    for node in graph.nodes:
        if node.op == "Cast" and graph.tensor(node.inputs[0]).dtype == "float32":
            nodes.append(node)
            twins |= {name: node.inputs[0] for name in node.writes if is_half(name)}
        elif node.bodies or node.op in QUANTIZERS or not any(map(is_half, node.inputs)):
            nodes.append(node)
        elif node.op in READS_SHAPE_ONLY or (node.op == "Cast" and not is_half(node.outputs[0])):
            nodes.append(node.rewired([twin(node.inputs[0])]))
        elif node.op == "Cast" or "dtype" in node.attrs:
            nodes.append(node)
        else:
            inputs = [twin(name) if is_half(name) else name for name in node.inputs]
            outputs = [new_twin(name) if is_half(name) else name for name in node.outputs]
            nodes.append(node.rewired(inputs, outputs))
            nodes += [cast_node(graph, twins[name], name) for name in node.writes if is_half(name)]
    return replace(graph, nodes=live_nodes(nodes, graph.outputs))
