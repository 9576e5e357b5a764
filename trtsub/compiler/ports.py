"""Describes a model's inputs and outputs as ONNX Runtime does."""

from collections.abc import Iterable

import onnx

from trtsub.feeds import Port
from trtsub.graph.index import Graph
from trtsub.graph.tensors import Tensor


def describe_ports(
    infos: Iterable[onnx.ValueInfoProto], names: Iterable[str], graph: Graph
) -> list[Port]:
    declared = {info.name: info.type for info in infos}
    return [_port(name, declared[name], graph.tensor(name)) for name in names]


def _port(name: str, declared: onnx.TypeProto, inferred: Tensor) -> Port:
    tensor = Tensor.of_type(declared)
    known = tensor if tensor.dtype else inferred
    shape: list[int | str | None] | None = None if inferred.shape is None else [*inferred.shape]
    if tensor.shape is not None and inferred.rank in (None, tensor.rank):
        dims = zip(declared.tensor_type.shape.dim, tensor.shape, shape or tensor.shape, strict=True)
        shape = [
            next((each for each in (found, size) if each is not None), dim.dim_param or None)
            for dim, size, found in dims
        ]
    if known.container is not None:
        shape = []
    return Port(name=name, type=_type_name(known.to_type()), dtype=known.dtype, shape=shape)


def _type_name(proto: onnx.TypeProto) -> str:
    match proto.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_type_name(proto.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_type_name(proto.optional_type.elem_type)})"
        case "map_type":
            entry = proto.map_type
            return f"map({_element(entry.key_type)},{_type_name(entry.value_type)})"
    return f"tensor({_element(proto.tensor_type.elem_type)})"


def _element(elem_type: int) -> str:
    return str(onnx.TensorProto.DataType.Name(elem_type)).lower()
