"""A model with the options to compile it and the requests to send it."""

from dataclasses import dataclass

import onnx
import onnxruntime
from onnx import helper


@dataclass(frozen=True)
class Case:
    model: onnx.ModelProto
    shapes: dict
    cpu_nodes: tuple
    requests: tuple

    def __str__(self):
        sizes = [{name: array.shape for name, array in feed.items()} for feed in self.requests]
        return (
            f"{onnx.printer.to_text(self.model)}\n"
            f"shapes={self.shapes}, cpu_nodes={list(self.cpu_nodes)}\nrequests: {sizes}"
        )


def assembled(opset, nodes, inputs, outputs, weights=()):
    graph = helper.make_graph(nodes, "g", inputs, outputs, weights)
    imports = [helper.make_opsetid("", opset)]
    return helper.make_model(graph, ir_version=10, opset_imports=imports)


def declared(name, array, dims=None):
    """With no `dims`, only the type and the rank are told."""
    kind = helper.np_dtype_to_tensor_dtype(array.dtype)
    return helper.make_tensor_value_info(name, kind, [None] * array.ndim if dims is None else dims)


def reads(node):
    """Its inputs, and what its bodies take from outside."""
    names = set(filter(None, node.input))
    for body in (each.g for each in node.attribute if each.HasField("g")):
        own = {info.name for info in [*body.input, *body.initializer]}
        own |= {name for inner in body.node for name in inner.output}
        names |= {name for inner in body.node for name in reads(inner)} - own
    return names


def answers(model, feeds):
    """As `tests.support.reference`, with one session for all the feeds."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return [session.run(None, feed) for feed in feeds]


def traced(model, feeds):
    """Each input and each node's output, as a list with its array for each feed."""
    graph = model.graph
    names = [name for node in graph.node for name in node.output]
    outputs = [onnx.ValueInfoProto(name=name) for name in names]
    opset = model.opset_import[0].version
    results = answers(assembled(opset, graph.node, graph.input, outputs, graph.initializer), feeds)
    given = {name: [feed[name] for feed in feeds] for name in feeds[0]}
    return given | {name: [each[index] for each in results] for index, name in enumerate(names)}
