"""The values of the small tensors that hold sizes, or that sizes are computed from."""

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from trtsub.ir.op_facts import RESHAPING
from trtsub.shapes.symbolic.arithmetic import NotKnown, applied
from trtsub.shapes.symbolic.expressions import Scalar
from trtsub.shapes.symbolic.functions import FUNCTIONS
from trtsub.shapes.symbolic.shape_rules import Call
from trtsub.values import Array

_REDUCTIONS = {"ReduceMax": "Max", "ReduceMin": "Min", "ReduceProd": "Mul", "ReduceSum": "Add"}


def output_values(call: Call, dtype: str, shapes: Sequence[Any]) -> list[list[Scalar]]:
    """The flattened values of each output, given their `shapes`. Empty if no rule gives them."""
    try:
        found = [np.asarray(each, object).ravel().tolist() for each in _values(call, dtype, shapes)]
    except (NotKnown, ArithmeticError, LookupError, TypeError, ValueError):
        return []
    return found if list(map(len, found)) == list(map(math.prod, shapes)) else []


def _values(call: Call, dtype: str, shapes: Sequence[Any]) -> Sequence[Any]:
    op, attrs = call.node.qualified_op, call.node.attrs

    def array(position: int) -> Array:
        return np.array(call.values(position), object).reshape(call.dims(position))  # type: ignore[arg-type]

    if op in RESHAPING:
        return [call.values(0)]
    if op in _REDUCTIONS:
        return [[reduce(partial(applied, _REDUCTIONS[op], dtype), call.values(0))]]
    inputs = range(len(call.node.inputs))
    # An old Clip has its limits as attributes.
    if op in FUNCTIONS and all(call.node.inputs) and attrs.keys().isdisjoint(("min", "max")):
        function = "Fmod" if attrs.get("fmod") else op
        return [[applied(function, dtype, *each) for each in np.broadcast(*map(array, inputs))]]
    match op:
        case "Shape":
            return [call.dims(0)[attrs.get("start") : attrs.get("end")]]
        case "Size":
            return [[math.prod(call.dims(0))]]
        case "Concat":
            return [np.concatenate(list(map(array, inputs)), attrs["axis"])]
        case "Expand":
            return [np.broadcast_to(array(0), shapes[0])]
        case "Gather":
            return [array(0).take(call.constants(1, "indices"), attrs.get("axis", 0))]
        case "Slice":
            return [_sliced(call, array(0))]
        case "Split":
            ends = np.cumsum([each[attrs.get("axis", 0)] for each in shapes[:-1]], dtype=int)
            return np.split(array(0), ends, attrs.get("axis", 0))
        case "Tile":
            return [np.tile(array(0), call.constants(1, "repeats"))]
        case "Transpose":
            return [array(0).transpose(attrs.get("perm"))]
    raise NotKnown


def _sliced(call: Call, data: Array) -> Array:
    starts, ends = call.constants(1, "starts"), call.constants(2, "ends")
    axes = call.constants(3, "axes", range(len(starts)))
    steps = call.constants(4, "steps", [1] * len(starts))
    index = [slice(None)] * data.ndim
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        index[axis] = slice(start, end, step)
    return data[tuple(index)]
