"""Turns a loaded model into an indexed graph: unique names, hoisted constants, a valid order."""

from collections import ChainMap
from collections.abc import Iterator

import onnx
from onnx import inliner, version_converter

from trtsub.errors import ModelError
from trtsub.ir.flattening import Flattener, domain_name
from trtsub.ir.index import (
    Graph,
    Node,
    describe_initializer,
    free_tensors,
    live_nodes,
    subgraphs,
)
from trtsub.ir.names import Names
from trtsub.ir.ordering import ordered
from trtsub.ir.tensors import Tensor
from trtsub.ir.weights import Weights

# Neither ONNX Runtime nor TensorRT reads anything older.
_OLDEST_OPSET = 7


def index_model(model: onnx.ModelProto, weights: Weights) -> Graph:
    model = _expanded_copy(model)
    opsets = {domain_name(each.domain): each.version for each in model.opset_import}
    opsets.setdefault("", 13)
    top = model.graph
    names = Names(_names_in(top))
    flattener = Flattener(weights, names, lambda name, uses: names.fresh(name) if uses else name)
    flattener.flatten(top, ChainMap(), is_body=False)
    constants = flattener.constants

    tensors = {name: describe_initializer(proto) for name, proto in constants.items()}
    # Before IR 4, every initializer had to be listed as an input, and none could be overridden.
    overridable = [i for i in top.input if i.name in constants and model.ir_version >= 4]
    inputs = [info for info in top.input if info.name not in constants]
    tensors.update({info.name: Tensor.of_type(info.type) for info in (*inputs, *overridable)})
    for info in inputs:
        if not tensors[info.name].dtype:
            raise ModelError(f"Input '{info.name}' has no type.")

    outputs = tuple(info.name for info in top.output)
    nodes = ordered([Node.of_proto(proto, opsets) for proto in top.node])
    written = {name for node in nodes for name in node.writes}
    for name in (*free_tensors(nodes), *outputs):
        if name not in tensors and name not in written:
            raise ModelError(f"Tensor '{name}' is used, but no input, weight or node provides it.")
    return Graph(
        nodes=live_nodes(nodes, outputs),
        inputs=tuple(info.name for info in inputs),
        outputs=outputs,
        opsets=opsets,
        initializers=constants,
        defaults=frozenset(info.name for info in overridable),
        tensors=tensors,
        weights=weights,
        names=names,
    )


def _expanded_copy(model: onnx.ModelProto) -> onnx.ModelProto:
    try:
        if any(not domain_name(o.domain) and o.version < _OLDEST_OPSET for o in model.opset_import):
            model = version_converter.convert_version(model, _OLDEST_OPSET)
        if model.functions:
            return inliner.inline_local_functions(model, convert_version=True)
    except Exception as error:
        raise ModelError(f"The model's old opset or its functions are invalid: {error}") from error
    return onnx.ModelProto.FromString(model.SerializeToString())


def _names_in(graph: onnx.GraphProto) -> Iterator[str]:
    yield from (each.name for each in graph.input)
    yield from (each.name for each in graph.initializer)
    yield from (each.values.name for each in graph.sparse_initializer)
    for index, node in enumerate(graph.node):
        yield from (node.name or f"{node.op_type}_{index}", *node.input, *node.output)
        for _, body in subgraphs(node):
            yield from _names_in(body)
