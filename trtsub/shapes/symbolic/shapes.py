"""Follows a graph's sizes as expressions, which hold for every request in a range."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any, cast

import onnx
from onnx import helper, numpy_helper, shape_inference

from trtsub.ir.index import Graph, Node
from trtsub.ir.opsets import shape_schema_of
from trtsub.ir.tensors import onnx_dtype
from trtsub.shapes.symbolic.arithmetic import NotKnown
from trtsub.shapes.symbolic.expressions import Scalar, Size, unknown
from trtsub.shapes.symbolic.shape_rules import Call, output_dims
from trtsub.shapes.symbolic.value_rules import output_values
from trtsub.values import Array

SymbolicShape = tuple[Size, ...]
_Partial = Sequence[Size | None] | None
_MOST_VALUES = 16
_NUMBERS = "bool", "float16", "float32", "float64", "int8", "int16", "int32", "int64"


class SymbolicShapes:
    """The dimensions of each tensor, and the values of the small ones that compute sizes.

    The rules cover the ops that compute with sizes. ONNX's schemas carry named dimensions through
    most others. A size that neither gives is a new unknown, equal only to itself.
    """

    def __init__(self, inputs: Mapping[str, SymbolicShape], slack: Size = 0) -> None:
        """`slack` is never negative, although the bounds of its variables do not show that."""
        self.slack = slack
        self._dims: dict[str, SymbolicShape | None] = dict(inputs)
        self._values: dict[str, tuple[Scalar, ...] | None] = {}
        # Models repeat their layers, so most nodes are like an earlier one.
        self._ruled: dict[Hashable, tuple[Sequence[_Partial], list[Size]]] = {}

    def dims(self, name: str, graph: Graph) -> SymbolicShape | None:
        if name not in self._dims:
            self._dims[name] = _completed(name, graph.tensor(name).shape, None)
        return self._dims[name]

    def values(self, name: str, graph: Graph) -> tuple[Scalar, ...] | None:
        """The flattened values of a small tensor."""
        if name not in self._values:
            tensor = graph.tensor(name)
            value = tensor.value if graph.is_constant(name) else None
            if value is None or (tensor.size > _MOST_VALUES and value.dtype.kind != "i"):
                return () if self._dims.get(name) == (0,) else None
            self._values[name] = numbers_in(value)
        return self._values[name]

    def sizes_in(self, name: str, graph: Graph) -> list[Size] | None:
        """The values of an int64 scalar or list that a node has computed."""
        dims, values = self._dims.get(name), self._values.get(name)
        if not values or dims is None or len(dims) > 1 or graph.is_constant(name):
            return None
        return cast("list[Size]", list(values)) if graph.tensor(name).dtype == "int64" else None

    def define(
        self, name: str, dims: SymbolicShape | None, values: Iterable[Scalar] | None = None
    ) -> None:
        """Takes what the caller knows of a tensor, in place of what the rules found."""
        self._dims[name] = dims
        if values is not None:
            self._values[name] = tuple(values)

    def follow(self, nodes: Iterable[Node], graph: Graph) -> None:
        for node in nodes:
            if not all(name in self._dims for name in node.writes):
                self.follow_one(node, graph)

    def follow_one(self, node: Node, graph: Graph) -> list[Size]:
        """Returns conditions, each of which is 0 for the requests that the node cannot take."""
        dims, values = (partial(_known, e, node, graph) for e in (self.dims, self.values))
        call = Call(node, dims, values, self.slack)
        key = node.kind, *((self.dims(n, graph), self.values(n, graph)) for n in node.inputs if n)
        if key not in self._ruled:
            pairs = zip(node.outputs, output_dims(call), strict=False)
            given = {name: self.dims(name, graph) for name in node.reads}
            found = [each for name, each in pairs if name] or _by_schema(node, graph, given)
            self._ruled[key] = found, call.conditions
        shapes, conditions = self._ruled[key]
        for name, shape in zip_longest(node.writes, shapes):
            self._dims[name] = _completed(name, graph.tensor(name).shape, shape)
        self._follow_values(call, graph)
        return conditions

    def _follow_values(self, call: Call, graph: Graph) -> None:
        names = call.node.writes
        dtype, shapes = graph.tensor(names[0]).dtype, [self._dims[name] for name in names]
        if not all(_may_hold_sizes(dtype, each) for each in shapes):
            return
        if found := output_values(call, dtype, shapes):
            self._values.update(zip(names, map(tuple, found), strict=True))
        elif dtype in ("int32", "int64"):
            # Its readers still know that they read the same numbers.
            count = cast("int", math.prod(shapes[0] or ()))
            unknowns = (unknown(f"{names[0]}={n}", -(2**63), 2**63) for n in range(count))
            self._values[names[0]] = tuple(unknowns)


def numbers_in(array: Array) -> tuple[Scalar, ...] | None:
    if array.dtype.name not in _NUMBERS:
        return None
    return tuple(array.astype(float if array.dtype.kind == "f" else int).ravel().tolist())


def _known(look_up: Any, node: Node, graph: Graph, position: int) -> Any:
    if not (name := node.input(position)) or (found := look_up(name, graph)) is None:
        raise NotKnown
    return found


def _by_schema(node: Node, graph: Graph, given: Mapping[str, Sequence[Any] | None]) -> list[Any]:
    """Asks ONNX for the dimensions of each output. One that is no int is carried as a name."""
    schema = shape_schema_of(node)
    if schema is None or node.bodies or not schema.has_type_and_shape_inference_function:
        return []
    varying = {size for dims in given.values() for size in dims or () if not isinstance(size, int)}
    labels = {size: f"size{n}" for n, size in enumerate(varying)}
    sizes = {label: size for size, label in labels.items()}
    try:
        types = {
            name: helper.make_tensor_type_proto(
                onnx_dtype(graph.tensor(name).dtype),
                None if dims is None else [n if isinstance(n, int) else labels[n] for n in dims],
            )
            for name, dims in given.items()
        }
        found = shape_inference.infer_node_outputs(
            schema,
            node.proto,
            types | {"": onnx.TypeProto()},
            {n: numpy_helper.from_array(v) for n, v in _integer_constants(node, graph).items()},
            opset_imports=[helper.make_opsetid(node.domain, node.opset)],
        )
    except Exception:
        # Containers, and nodes that break their schema, are left unknown.
        return []
    return [
        [d.dim_value if d.HasField("dim_value") else sizes.get(d.dim_param) for d in each.shape.dim]
        if each.HasField("shape")
        else None
        for each in (found.get(name, onnx.TypeProto()).tensor_type for name in node.writes)
    ]


def _integer_constants(node: Node, graph: Graph) -> dict[str, Array]:
    return {
        name: value
        for name in filter(graph.is_constant, node.reads)
        if (value := graph.tensor(name).value) is not None and value.dtype.kind == "i"
    }


def _completed(name: str, static: _Partial, found: _Partial) -> SymbolicShape | None:
    shape = static if found is None else found
    if shape is None:
        return None
    fixed = static if static is not None and len(static) == len(shape) else shape
    return tuple(
        next(each for each in (known, size, unknown(f"{name}:{axis}")) if each is not None)
        for axis, (known, size) in enumerate(zip(fixed, shape, strict=True))
    )


def _may_hold_sizes(dtype: str, dims: SymbolicShape | None) -> bool:
    if dims is None or not all(isinstance(each, int) for each in dims):
        return False
    return dtype in _NUMBERS and math.prod(dims) in range(_MOST_VALUES + 1)
