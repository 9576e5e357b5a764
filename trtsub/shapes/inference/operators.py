"""What a single node does, asked of ONNX's schemas and of ONNX Runtime's kernels."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import defs, helper, numpy_helper, shape_inference

from trtsub.backends.cpu import Cpu, complaint
from trtsub.ir.index import Node
from trtsub.ir.op_facts import size_inputs
from trtsub.ir.opsets import make_model, shape_schema_of
from trtsub.ir.tensors import Tensor, dtype_name

_MOST_TRIAL_BYTES = 256 << 20


class OperatorError(Exception):
    """The node is invalid for these inputs, or nothing here knows it."""


class Operators:
    """Remembers its answers, because models repeat their layers."""

    def __init__(self, op_libraries: tuple[str, ...] = ()) -> None:
        self._cpu = Cpu(threads=1, op_libraries=op_libraries, optimize=False)
        self._inferred: dict[Any, tuple[Tensor, ...]] = {}
        self._kernels: dict[Any, Any] = {}

    def infer(self, node: Node, tensors: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
        """The type and shape of each of `node.writes`."""
        deciding = size_inputs(node)
        inputs = {}
        for name in node.reads:
            tensor = tensors[name]
            wanted = name in deciding or (node.domain and tensor.dtype.startswith("int"))
            inputs[name] = tensor if wanted or tensor.value is None else replace(tensor, value=None)
        key = (node.kind, *(_key(inputs[name]) for name in (*node.inputs, *node.reads) if name))
        if key not in self._inferred:
            schema = shape_schema_of(node)
            self._inferred[key] = (
                _infer_by_schema(schema, node, inputs)
                if schema is not None and schema.has_type_and_shape_inference_function
                else self._infer_by_kernel(node, inputs)
            )
        return self._inferred[key]

    def run(self, node: Node, tensors: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
        """Runs the node. Zeros stand in for inputs of unknown value; then only shapes return."""
        inputs = [tensors[name] for name in node.inputs if name]
        if sum(tensor.nbytes for tensor in inputs) > _MOST_TRIAL_BYTES:
            raise OperatorError("its inputs are too large to try")
        key = (node.kind, *(_key(Tensor(t.dtype, container=t.container)) for t in inputs))
        if key not in self._kernels:
            self._kernels[key] = self._open(
                node, [Tensor(t.dtype, container=t.container) for t in inputs]
            )
        try:
            feed = {f"in{index}": _stand_in(tensor) for index, tensor in enumerate(inputs)}
            results = self._kernels[key].run(None, feed)
        except Exception as error:
            raise OperatorError(complaint(error)) from error
        exact = all(tensor.value is not None for tensor in inputs)
        return tuple(_describe(result, exact) for result in results)

    def _infer_by_kernel(self, node: Node, inputs: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
        session = self._open(node, [inputs[name] for name in node.inputs if name])
        outputs = []
        for output in session.get_outputs():
            element = re.fullmatch(r"tensor\((\w+)\)", output.type)
            dtype = dtype_name(getattr(onnx.TensorProto, element[1].upper())) if element else ""
            # ONNX Runtime gives [] for a scalar and for an unknown rank alike.
            shape = tuple(dim if isinstance(dim, int) else None for dim in output.shape) or None
            outputs.append(Tensor(dtype, shape))
        return tuple(outputs)

    def _open(self, node: Node, inputs: Sequence[Tensor]) -> Any:
        names = iter(range(len(inputs)))
        alone = node.rewired(
            [name and f"in{next(names)}" for name in node.inputs],
            [name and f"out{index}" for index, name in enumerate(node.outputs)],
        )
        graph = helper.make_graph(
            [alone.proto], "node", [], [onnx.ValueInfoProto(name=name) for name in alone.writes]
        )
        for name, tensor in zip(alone.reads, inputs, strict=False):
            if tensor.value is None:
                graph.input.append(helper.make_value_info(name, tensor.to_type()))
            else:
                graph.initializer.append(numpy_helper.from_array(tensor.value, name))
        try:
            model = make_model(graph, {"": 17, node.domain: node.opset})
            return self._cpu.open(model.SerializeToString())
        except Exception as error:
            raise OperatorError(complaint(error)) from error


def _infer_by_schema(
    schema: defs.OpSchema, node: Node, inputs: Mapping[str, Tensor]
) -> tuple[Tensor, ...]:
    types = {name: tensor.to_type() for name, tensor in inputs.items()}
    # ONNX looks up an omitted input like any other.
    types[""] = onnx.TypeProto()
    values = {
        name: numpy_helper.from_array(tensor.value)
        for name, tensor in inputs.items()
        if tensor.value is not None
    }
    opsets = [helper.make_opsetid(node.domain, node.opset)]
    try:
        found = shape_inference.infer_node_outputs(
            schema, node.proto, types, values, opset_imports=opsets
        )
    except Exception as error:
        raise OperatorError(" ".join(str(error).split())) from error
    outputs = tuple(Tensor.of_type(found.get(name, onnx.TypeProto())) for name in node.writes)
    if node.op == "Reshape" and outputs[0].shape is None and node.input(1):
        # ONNX leaves the rank open, although the length of the target gives it.
        length = inputs[node.inputs[1]].dims
        return (Tensor(outputs[0].dtype, (None,) * length[0] if length else None),)
    if node.op in ("Resize", "Upsample") and outputs[0].shape:
        return (_scaled_in_float32(node, inputs, outputs[0]),)
    return outputs


def _scaled_in_float32(node: Node, inputs: Mapping[str, Tensor], result: Tensor) -> Tensor:
    """ONNX's inference scales a size in float64, so 10 * 0.7 is 6. ONNX Runtime's result has 7."""
    name = node.input(2 if node.opset >= 11 else 1)
    scales, sizes = inputs[name].value if name else None, inputs[node.inputs[0]].shape
    is_a_crop = node.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    if scales is None or not sizes or not result.shape or is_a_crop:
        return result
    shape = list(result.shape)
    for axis, scale in zip(node.attrs.get("axes", range(len(sizes))), scales, strict=False):
        if (size := sizes[axis]) is not None:
            shape[axis] = int(np.float32(size) * scale)
    return replace(result, shape=tuple(shape))


def _key(tensor: Tensor) -> tuple[Any, ...]:
    return (
        tensor.dtype,
        tensor.shape,
        None if tensor.value is None else tensor.value.tobytes(),
        None if tensor.container is None else tensor.container.SerializeToString(),
    )


def _stand_in(tensor: Tensor) -> Any:
    if tensor.items is not None:
        return [_stand_in(item) for item in tensor.items]
    return np.zeros(tensor.dims or (), tensor.dtype) if tensor.value is None else tensor.value


def _describe(result: Any, exact: bool) -> Tensor:
    if isinstance(result, np.ndarray):
        return Tensor.of_array(result) if exact else Tensor(result.dtype.name, result.shape)
    if isinstance(result, list) and all(isinstance(item, np.ndarray) for item in result):
        return Tensor(items=tuple(_describe(item, exact=False) for item in result))
    return Tensor()
