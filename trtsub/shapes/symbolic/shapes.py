"""Proves sizes equal for every request in an engine's range, which following a few cannot."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper, shape_inference

from trtsub.ir.index import Graph, Node
from trtsub.ir.opsets import shape_schema_of
from trtsub.ir.tensors import onnx_dtype
from trtsub.shapes.symbolic.expressions import Size, least, quotient, unknown
from trtsub.values import Array

SymbolicShape = tuple[Size, ...]
_Partial = Sequence[Size | None] | None
_LONGEST_VALUE = 16
_SAME_VALUES = "Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze"


class SymbolicShapes:
    """The dimensions of each tensor, and the values of the small ones that compute sizes.

    ONNX's schemas carry named dimensions through most ops. The rules here are for the ops whose
    shapes depend on values. A size that neither gives is a new unknown, equal only to itself.
    """

    def __init__(self, inputs: Mapping[str, SymbolicShape], slack: Size = 0) -> None:
        """`slack` is never negative, although the bounds of its variables do not show that."""
        self._slack = slack
        self._dims: dict[str, SymbolicShape | None] = dict(inputs)
        self._values: dict[str, list[Size]] = {}
        self._inferred: dict[Any, list[_Partial]] = {}

    def dims(self, name: str, graph: Graph) -> SymbolicShape | None:
        if name not in self._dims:
            self._dims[name] = _completed(name, graph.tensor(name).shape, None)
        return self._dims[name]

    def values(self, name: str) -> list[Size] | None:
        """Those of a small tensor of sizes, which a node that was followed has computed."""
        return self._values.get(name)

    def follow(self, nodes: Iterable[Node], graph: Graph) -> None:
        for node in nodes:
            if all(name in self._dims for name in node.writes):
                continue
            found = self._by_rule(node, graph) or self._by_schema(node, graph)
            for name, dims in zip_longest(node.writes, found):
                self._dims[name] = _completed(name, graph.tensor(name).shape, dims)
            result = node.writes[0]
            if _may_hold_sizes(graph.tensor(result).dtype, self._dims[result]):
                values = self._computed(node, graph)
                if values is not None and None not in values:
                    self._values[result] = list(values)
                elif graph.tensor(result).dtype == "int64":
                    length = (self._dims[result] or (1,))[0]
                    assert isinstance(length, int)
                    self._values[result] = [
                        unknown(f"{result}={n}", 0, 2**64) - 2**63 if each is None else each
                        for n, each in enumerate(values or [None] * length)
                    ]

    def _value(self, name: str, graph: Graph) -> list[Size] | None:
        value = graph.tensor(name).value if graph.is_constant(name) else None
        if value is None or value.dtype.kind not in "biu" or value.ndim > 1:
            return [] if self._dims.get(name) == (0,) else self._values.get(name)
        return list(value.ravel().tolist())

    def _computed(self, node: Node, graph: Graph) -> Sequence[Any] | None:
        op, attrs = node.qualified_op, node.attrs
        if op == "Shape":
            dims = self.dims(node.inputs[0], graph)
            return dims and dims[attrs.get("start") : attrs.get("end")]
        given: list[Any] = [self._value(name, graph) if name else [1] for name in node.inputs]
        if None in given:
            return None
        if op in _SAME_VALUES and graph.tensor(node.writes[0]).dtype == "int64":
            return list(given[0])
        if op in _SAME_VALUES and all(
            abs(least(each * s)) < 2**31 for each in given[0] for s in (1, -1)
        ):
            return list(given[0]) if graph.tensor(node.writes[0]).dtype == "int32" else None
        if op == "Concat":
            return [each for part in given for each in part]
        if op == "Gather" and all(
            isinstance(n, int) and abs(n + 0.5) < len(given[0]) for n in given[1]
        ):
            return [given[0][index] for index in given[1]]
        if op == "Slice" and len(given) > 2 and all(isinstance(e[0], int) for e in given[1:]):
            step = given[4][0] if len(given) > 4 else 1
            return given[0][given[1][0] : given[2][0]] if step == 1 else None
        if op in _ELEMENTWISE and graph.tensor(node.writes[0]).dtype != "int32":
            arrays = np.broadcast_arrays(*(np.array(each, object) for each in given))
            return list(map(_ELEMENTWISE[op], *arrays))
        return None

    def _by_rule(self, node: Node, graph: Graph) -> list[_Partial]:
        op, dims = node.qualified_op, self.dims(node.input(0), graph)
        if dims is None:
            return []
        values = [self._value(name, graph) for name in node.inputs]
        if op == "Reshape" and values[1:] and values[1] is not None:
            return [_reshaped(dims, values[1], node.attrs.get("allowzero", 0))]
        if op == "Expand" and values[1] is not None:
            pairs = zip_longest(dims[::-1], values[1][::-1], fillvalue=1)
            return [[_broadcast(*pair) for pair in pairs][::-1]]
        if op == "ConstantOfShape":
            return [values[0]]
        if op == "Range" and values[0] and values[1] and values[2] == [1]:
            count = values[1][0] - values[0][0]
            return [[count if least(count) >= 0 else None]]
        if op == "Tile" and values[1:] and values[1] is not None and len(values[1]) == len(dims):
            return [list(map(operator.mul, dims, values[1]))]
        if op == "Slice":
            return [_sliced(dims, values, self._slack)]
        if op == "Concat":
            parts = [self.dims(name, graph) for name in node.inputs]
            axis, joined = node.attrs["axis"], list(dims)
            if all(each is not None and len(each) == len(dims) for each in parts):
                joined[axis] = sum(each[axis] for each in parts if each)
                return [joined]
        return [dims] if op in ("RotaryEmbedding", "RMSNormalization") else []

    def _by_schema(self, node: Node, graph: Graph) -> list[_Partial]:
        given = {name: self.dims(name, graph) for name in node.reads}
        constants = _integer_constants(node, graph)
        key = (
            node.kind,
            *(
                (given[name], name in constants and constants[name].tobytes())
                for name in node.inputs
                if name
            ),
        )
        if key not in self._inferred:
            self._inferred[key] = named_dims(node, graph, given)
        return self._inferred[key]


def named_dims(node: Node, graph: Graph, given: Mapping[str, Sequence[Any] | None]) -> list[Any]:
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
    is_short = dims == () or (dims is not None and len(dims) == 1 and dims[0] in _LENGTHS)
    return dtype in ("int64", "int32", "bool") and is_short


def _reshaped(dims: SymbolicShape, target: Sequence[Size], allow_zero: int) -> _Partial:
    sizes: list[Size | None] = []
    for axis, size in enumerate(target):
        copied = dims[axis] if axis < len(dims) and not allow_zero else None
        if size == 0 and not allow_zero:
            sizes.append(copied)
        else:
            sizes.append(size if size == copied or least(size) >= 1 - allow_zero else None)
    if sizes.count(None) == 1:
        sizes[sizes.index(None)] = _remainder(dims, [each for each in sizes if each is not None])
    return sizes


def _remainder(dims: SymbolicShape, others: Sequence[Size]) -> Size | None:
    left, divisors = list(dims), []
    for size in others:
        left.remove(size) if size in left else divisors.append(size)
    return quotient(math.prod(left), math.prod(divisors))


def _sliced(dims: SymbolicShape, values: Sequence[list[Size] | None], slack: Size) -> _Partial:
    if len(values) < 4 or values[3] is None or not all(isinstance(n, int) for n in values[3]):
        return None
    sizes: list[Size | None] = list(dims)
    starts, ends, axes, steps = (*values[1:], [1] * len(values[3]))[:4]
    for n, axis in enumerate(axes or ()):
        assert isinstance(axis, int)
        first, last = (
            _position(each[n], dims[axis], slack) if each else None for each in (starts, ends)
        )
        count = None if first is None or last is None or not steps else last - first
        is_known = count is not None and least(count) >= 0 and steps and steps[n] == 1
        sizes[axis] = count if is_known else None
    return sizes


def _position(index: Size, size: Size, slack: Size) -> Size | None:
    """Where Slice takes that index to be, once it is wrapped and clamped."""
    if least(index - size) >= 0:
        return size
    if least(index * -1) > 0:
        index += size
    room = max(least(size - index), least(size - index - slack))
    return index if least(index) >= 0 and room >= 0 else None


def _broadcast(one: Size, other: Size) -> Size | None:
    if one == other or 1 in (one, other):
        return other if one == 1 else one
    return next((each for each in (one, other) if least(each) > 1), None)


def _equal(one: Size, other: Size) -> bool | None:
    if one == other:
        return True
    return False if least(one - other) > 0 or least(other - one) > 0 else None


def _divided(size: Size, divisor: Size) -> Size | None:
    if isinstance(size, int) and isinstance(divisor, int) and size >= 0 < divisor:
        return size // divisor
    return quotient(size, divisor)


def _largest(*sizes: Size) -> Size | None:
    return next((one for one in sizes if all(least(one - other) >= 0 for other in sizes)), None)


_LENGTHS = range(1, _LONGEST_VALUE)
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Div": _divided,
    "Equal": _equal,
    "Max": _largest,
    "Mul": operator.mul,
    "Neg": lambda size: size * -1,
    "Sub": operator.sub,
    "Where": lambda condition, one, other: one if condition else other,
}
