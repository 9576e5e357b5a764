"""Brings a model in bfloat16 to float32, since ONNX Runtime has next to no kernels for it.

Every bfloat16 is a float32, so nothing is lost. The engines are cast back to bfloat16.
"""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from trtsub.ir.index import Graph, subgraphs, walk
from trtsub.ir.weights import Weights


def needs_widening(graph: Graph) -> bool:
    """Whether the model does more with bfloat16 than to round a value to it and back."""
    used = (name for node in walk(graph.nodes) if node.op != "Cast" for name in node.reads)
    return any(
        graph.tensor(name).dtype == "bfloat16" for name in (*graph.inputs, *graph.outputs, *used)
    )


def without_bfloat16(model: onnx.ModelProto, weights: Weights) -> onnx.ModelProto:
    model = onnx.ModelProto.FromString(model.SerializeToString())
    _widen(model.graph, weights)
    for each in model.functions:
        _widen(each, weights)
    return model


def _widen(graph: onnx.GraphProto | onnx.FunctionProto, weights: Weights) -> None:
    tensors = [attr.t for node in graph.node for attr in node.attribute if attr.HasField("t")]
    infos = [*graph.value_info]
    if isinstance(graph, onnx.GraphProto):
        tensors += graph.initializer
        infos += [*graph.input, *graph.output]
    for tensor in tensors:
        if tensor.data_type == TensorProto.BFLOAT16:
            wide = weights.array(tensor).astype(np.float32)
            tensor.CopyFrom(weights.store(numpy_helper.from_array(wide, tensor.name)))
    for info in infos:
        if info.type.tensor_type.elem_type == TensorProto.BFLOAT16:
            info.type.tensor_type.elem_type = TensorProto.FLOAT
    for position, node in reversed(list(enumerate(graph.node))):
        for _, body in subgraphs(node):
            _widen(body, weights)
        for attr in node.attribute:
            if attr.name in ("dtype", "output_dtype") and attr.i == TensorProto.BFLOAT16:
                attr.i = TensorProto.FLOAT
            elif attr.name == "to" and attr.i == TensorProto.BFLOAT16:
                # The model asks for this rounding, so it stays.
                result, node.output[0] = node.output[0], f"{node.output[0]}/trtsub/bfloat16"
                back = helper.make_node("Cast", node.output, [result], to=TensorProto.FLOAT)
                graph.node.insert(position + 1, back)
