"""The output dimensions of the ops that compute with sizes, and what they ask of their inputs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

import numpy as np

from trtsub.ir.index import Node
from trtsub.ir.op_facts import ELEMENTWISE

SweptSize = Any
SweptSizes = Sequence[SweptSize]


class NotKnown(Exception):
    """An input's rank or values are not known."""


@dataclass
class Call:
    node: Node
    dims: Callable[[int], SweptSizes]
    values: Callable[[int], SweptSizes]
    # Each is true for the requests that the node cannot take.
    faults: list[Any] = field(default_factory=list)

    def given(self, position: int, attribute: str, default: Any = None) -> Any:
        """An argument of the op: its input, or the attribute that stood for it in older opsets."""
        is_input = self.node.input(position)
        return self.values(position) if is_input else self.node.attrs.get(attribute, default)

    def axes(self, position: int, count: int) -> list[int]:
        axes = self.given(position, "axes", range(count))
        if any(np.ndim(axis) or np.isnan(axis) for axis in axes):
            raise NotKnown
        return list(map(int, axes))

    def broadcast(self, *shapes: SweptSizes) -> list[SweptSize]:
        result = []
        for first, *others in zip_longest(*(each[::-1] for each in shapes), fillvalue=1.0):
            for other in (each for each in others if each is not first):
                self.faults.append((abs(first - other) > 0) & (first != 1) & (other != 1))
                first = np.where((first == 1) | (np.isnan(first) & (other != 1)), other, first)
            result.append(first)
        return result[::-1]


def _elementwise(call: Call) -> SweptSizes:
    return call.broadcast(*(call.dims(n) for n, name in enumerate(call.node.inputs) if name))


def _product(call: Call) -> SweptSizes:
    left, right = call.dims(0), call.dims(1)
    call.faults.append(abs(left[-1] - right[-2:][0]) > 0)
    return [*call.broadcast(left[:-2], right[:-2]), *left[-2:-1], *right[1:][-1:]]


def _concat(call: Call) -> SweptSizes:
    shapes = [call.dims(n) for n in range(len(call.node.inputs))]
    axis, result = call.node.attrs["axis"] % len(shapes[0]), []
    for n, sizes in enumerate(zip(*shapes, strict=True)):
        call.faults += [abs(each - sizes[0]) > 0 for each in sizes if n != axis]
        result.append(sum(sizes) if n == axis else sizes[0])
    return result


def _reshape(call: Call) -> SweptSizes:
    dims, target = call.dims(0), list(call.values(1))
    if not call.node.attrs.get("allowzero"):
        target[: len(dims)] = (np.where(t == 0, d, t) for t, d in zip(target, dims, strict=False))
    rest = math.prod(dims) / math.prod(np.where(each == -1, 1, each) for each in target)
    result = [np.where(each == -1, np.floor(rest), each) for each in target]
    call.faults.append(np.abs(np.subtract(math.prod(result), math.prod(dims))) > 0)
    return result


def _slice(call: Call) -> SweptSizes:
    dims, starts, ends = list(call.dims(0)), call.given(1, "starts"), call.given(2, "ends")
    steps = call.given(4, "steps", [1] * len(starts))
    for axis, first, last, step in zip(call.axes(3, len(starts)), starts, ends, steps, strict=True):
        size, back = dims[axis], np.less(step, 0)
        start, end = (np.where(np.less(n, 0), n + size, n) for n in (first, last))
        start, end = np.clip(start, 0, size - back), np.clip(end, -1.0 * back, size - back)
        dims[axis] = np.maximum(np.ceil((end - start) / step), 0)
    return dims


def _pad(call: Call) -> SweptSizes:
    dims, pads = list(call.dims(0)), call.given(1, "pads")
    for n, axis in enumerate(axes := call.axes(3, len(dims))):
        dims[axis] = dims[axis] + pads[n] + pads[n + len(axes)]
    return dims


def _resize(call: Call) -> SweptSizes:
    node, dims = call.node, list(call.dims(0))
    axes = node.attrs.get("axes", range(len(dims)))
    if node.attrs.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        ratios = [size / dims[axis] for axis, size in zip(axes, call.values(3), strict=True)]
        pick = np.min if node.attrs["keep_aspect_ratio_policy"] == "not_larger" else np.max
        ratio = pick(np.broadcast_arrays(*ratios), axis=0)
        sizes = [np.floor(dims[axis] * ratio + 0.5) for axis in axes]
    elif node.input(3) and call.values(3):
        sizes = list(call.values(3))
    else:
        scales = call.given(1 if node.opset < 11 else 2, "scales")
        sizes = [np.floor(np.float32(dims[a] * s)) for a, s in zip(axes, scales, strict=True)]
    for axis, size in zip(axes, sizes, strict=True):
        dims[axis] = size
    return dims


def _windows(call: Call) -> SweptSizes:
    attrs, (batch, channels, *spatial) = call.node.attrs, call.dims(0)
    kernel = attrs.get("kernel_shape") or call.dims(1)[2:]
    result = [batch, call.dims(1)[0] if "Conv" in call.node.op else channels]
    for n, size in enumerate(spatial):
        stride, dilation = (attrs.get(key, [1] * 8)[n] for key in ("strides", "dilations"))
        pads = attrs.get("pads", [0] * 2 * len(spatial))[n :: len(spatial)]
        steps = (size + sum(pads) - dilation * (kernel[n] - 1) - 1) / stride
        count = np.floor(steps) + 1
        if attrs.get("ceil_mode"):
            count = np.minimum(np.ceil(steps) + 1, np.ceil((size + pads[0]) / stride))
        result.append(np.ceil(size / stride) if "SAME" in attrs.get("auto_pad", "") else count)
        call.faults.append(result[-1] < 1)
    return result


def _range(call: Call) -> SweptSizes:
    start, end, step = (call.values(n)[0] for n in range(3))
    return [np.maximum(np.ceil((end - start) / step), 0)]


def _flatten(call: Call) -> SweptSizes:
    axis = call.node.attrs.get("axis", 1)
    return [math.prod(call.dims(0)[:axis]), math.prod(call.dims(0)[axis:])]


def _along(call: Call, default: int, size: SweptSize) -> SweptSizes:
    dims = list(call.dims(0))
    dims[call.node.attrs.get("axis", default)] = size
    return dims


def _split(call: Call) -> list[SweptSizes]:
    whole, count = call.dims(0)[call.node.attrs.get("axis", 0)], len(call.node.outputs)
    even = np.ceil(whole / count)
    sizes = call.given(1, "split", [*[even] * (count - 1), whole - even * (count - 1)])
    call.faults.append(abs(sum(sizes) - whole) > 0)
    return [_along(call, 0, size) for size in sizes]


_RULES: dict[str, Callable[[Call], SweptSizes]] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(["AveragePool", "Conv", "ConvInteger", "LpPool", "MaxPool"], _windows),
    **dict.fromkeys(["Resize", "Upsample"], _resize),
    "Concat": _concat,
    "ConstantOfShape": lambda call: call.values(0),
    "Expand": lambda call: call.broadcast(call.dims(0), call.values(1)),
    "Flatten": _flatten,
    "MatMul": _product,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Slice": _slice,
    "Tile": lambda call: [a * b for a, b in zip(call.dims(0), call.values(1), strict=True)],
    "TopK": lambda call: _along(
        call, -1, call.given(1, "k")[0] if call.node.input(1) else call.node.attrs["k"]
    ),
}


def output_dims(call: Call) -> list[SweptSizes]:
    """The dimensions of each of the node's outputs. Empty if there is no rule for its op."""
    op = call.node.qualified_op
    try:
        if op == "Split":
            return _split(call)
        return [_RULES[op](call)] * len(call.node.outputs) if op in _RULES else []
    except (NotKnown, IndexError, TypeError, ValueError):
        # A node that breaks its schema is left to inference, which says what is wrong with it.
        return []
