"""Keeps ONNX Runtime's optimizer from rounding a tensor that a cut has made an output."""

import onnx
from onnx import helper

from trtsub.ir.names import Names


def copy_shared_outputs(graph: onnx.GraphProto, names: Names) -> None:
    """In a quantized graph, makes each output that a node also reads a copy of that tensor.

    ONNX Runtime 1.32 moves a QuantizeLinear ahead of a Transpose. If the Transpose reads an output
    of the graph, that output is then rounded and clipped too.
    """
    if not {"QuantizeLinear", "Transpose"} <= {node.op_type for node in graph.node}:
        return
    read = {name for node in graph.node for name in node.input}
    shared = read.intersection(output.name for output in graph.output)
    inner: dict[str, str] = {}
    nodes = []
    for node in graph.node:
        written = [name for name in node.output if name in shared]
        inner |= {name: names.derived(name, "inner") for name in written}
        node.input[:] = [inner.get(name, name) for name in node.input]
        node.output[:] = [inner.get(name, name) for name in node.output]
        nodes += [node, *(helper.make_node("Identity", [inner[name]], [name]) for name in written)]
    del graph.node[:]
    graph.node.extend(nodes)
