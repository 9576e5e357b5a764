"""The output dimensions of the ops that compute with sizes, and what they ask of their inputs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

from trtsub.ir.index import Node
from trtsub.ir.op_facts import ELEMENTWISE
from trtsub.shapes.symbolic.arithmetic import NotKnown, applied, ceil_div, truth, whole
from trtsub.shapes.symbolic.expressions import (
    LARGEST_SIZE,
    Scalar,
    Size,
    bounds,
    is_whole,
    least,
    quotient,
)

Sizes = Sequence[Size]
_INT32_MAX = 2**31 - 1


@dataclass
class Call:
    """A node, with what is known of its inputs. Each function raises NotKnown otherwise."""

    node: Node
    dims: Callable[[int], Sizes]
    values: Callable[[int], Sequence[Any]]
    # For a decoder, the context less the sequence's length, which is taken to be 0 or more.
    slack: Size
    # Each is 0 for the requests that the node cannot take.
    conditions: list[Size] = field(default_factory=list)

    def given(self, position: int, attribute: str, default: Any = None) -> Any:
        """An argument of the op: its input, or the attribute that stood for it in older opsets."""
        is_input = self.node.input(position)
        return self.values(position) if is_input else self.node.attrs.get(attribute, default)

    def constants(self, position: int, attribute: str, default: Any = None) -> list[int]:
        given = list(self.given(position, attribute, default))
        if not all(isinstance(each, int) for each in given):
            raise NotKnown
        return given

    def require_equal(self, one: Size, other: Size, unless: Size = 0) -> None:
        if one != other:
            self.conditions.append(truth("Or", truth("Equal", one, other), unless))

    def broadcast(self, *shapes: Sizes) -> list[Size]:
        result = []
        for size, *others in zip_longest(*(each[::-1] for each in shapes), fillvalue=1):
            for other in (each for each in others if each not in (1, size)):
                is_one = truth("Or", truth("Equal", size, 1), truth("Equal", other, 1))
                self.require_equal(size, other, unless=is_one)
                size = whole("Broadcast", size, other)
            result.append(size)
        return result[::-1]


def _elementwise(call: Call) -> Sizes:
    return call.broadcast(*(call.dims(n) for n, name in enumerate(call.node.inputs) if name))


def _matmul(call: Call) -> Sizes:
    left, right = call.dims(0), call.dims(1)
    call.require_equal(left[-1], right[-2:][0])
    return [*call.broadcast(left[:-2], right[:-2]), *left[-2:-1], *right[1:][-1:]]


def _einsum(call: Call) -> Sizes:
    """ONNX's inference takes each letter's size from its first operand, although it may be 1."""
    operands, arrow, result = call.node.attrs["equation"].replace(" ", "").partition("->")
    sizes: dict[str, Sizes] = {}
    for position, term in enumerate(operands.replace("...", ".").split(",")):
        dims = list(call.dims(position))
        for letter in term:
            count = len(call.dims(position)) - len(term) + 1 if letter == "." else 1
            sizes[letter], dims = call.broadcast(sizes.get(letter, ()), dims[:count]), dims[count:]
    once = sorted(each for each in sizes if each == "." or operands.count(each) == 1)
    return [
        size for each in (result.replace("...", ".") if arrow else once) for size in sizes[each]
    ]


def _concat(call: Call) -> Sizes:
    shapes = [call.dims(n) for n in range(len(call.node.inputs))]
    axis, result = call.node.attrs["axis"] % len(shapes[0]), []
    for n, sizes in enumerate(zip(*shapes, strict=True)):
        for each in sizes if n != axis else ():
            call.require_equal(each, sizes[0])
        result.append(sum(sizes) if n == axis else sizes[0])
    return result


def _reshape(call: Call) -> Sizes:
    dims, target = call.dims(0), call.values(1)
    sizes, copied = list(target), () if call.node.attrs.get("allowzero") else dims
    doubtful = []
    for axis, size in enumerate(target):
        if axis < len(copied) and size != copied[axis]:
            sizes[axis] = whole("Where", truth("Equal", size, 0), copied[axis], size)
        is_settled = size == 0 or least(size) >= (axis < len(copied))
        doubtful += [] if is_settled or [size] == list(copied[axis : axis + 1]) else [axis]
    # One size that may be 0 or -1 follows from the others, whatever it is.
    if len(doubtful) == 1 and (rest := _left_over(dims, sizes, target, doubtful[0])) is not None:
        size, sizes[doubtful[0]] = sizes[doubtful[0]], rest
        call.require_equal(size, rest, unless=truth("Equal", size, -1))
        return sizes
    are_open = [truth("Equal", e, -1) if n in doubtful else 0 for n, e in enumerate(sizes)]
    if any(each != 0 for each in are_open):
        pairs = list(zip(are_open, sizes, strict=True))
        others = math.prod(whole("Where", is_open, 1, size) for is_open, size in pairs)
        rest = whole("FloorDiv", math.prod(dims), others)
        sizes = [whole("Where", is_open, rest, size) for is_open, size in pairs]
    call.require_equal(math.prod(sizes), math.prod(dims))
    return sizes


def _left_over(dims: Sizes, sizes: Sizes, target: Sizes, axis: int) -> Size | None:
    left, divisors, others = list(dims), [], (*sizes[:axis], *sizes[axis + 1 :])
    for size in others:
        left.remove(size) if size in left else divisors.append(size)
    rest = quotient(math.prod(left), math.prod(divisors))
    # Beside a size of 0, any number fits.
    return rest if target[axis] in (-1, rest) or all(least(e) > 0 for e in others) else None


def _slice(call: Call) -> Sizes:
    dims, starts, ends = list(call.dims(0)), call.given(1, "starts"), call.given(2, "ends")
    axes = call.constants(3, "axes", range(len(starts)))
    steps = call.constants(4, "steps", [1] * len(starts))
    for axis, first, last, step in zip(axes, starts, ends, steps, strict=True):
        size, back = dims[axis], int(step < 0)
        # Going backwards, ONNX Runtime takes the largest integer for the start, unlike ONNX.
        if abs(step) > _INT32_MAX or (back and least(last) >= _INT32_MAX):
            raise NotKnown
        start = _position(first, size, 0, size - back, call.slack)
        end = _position(last, size, -back, size - back, call.slack)
        dims[axis] = whole("Max", ceil_div(start - end if back else end - start, abs(step)), 0)
    return dims


def _position(index: Size, size: Size, low: int, high: Size, slack: Size) -> Size:
    """Where Slice takes that index to be, once it is wrapped and clamped."""
    if least(index) >= LARGEST_SIZE:
        return high
    wrapped = whole("Where", truth("Less", index, 0), index + size, index)
    wrapped = low if bounds(index)[1] <= -LARGEST_SIZE else whole("Max", wrapped, low)
    return wrapped if least(high - wrapped - slack) >= 0 else whole("Min", wrapped, high)


def _pad(call: Call) -> Sizes:
    dims, pads = list(call.dims(0)), call.given(1, "pads")
    for n, axis in enumerate(axes := call.constants(3, "axes", range(len(dims)))):
        dims[axis] += pads[n] + pads[n + len(axes)]
    return dims


def _resize(call: Call) -> Sizes:
    node, dims = call.node, list(call.dims(0))
    axes = node.attrs.get("axes", range(len(dims)))
    if (policy := node.attrs.get("keep_aspect_ratio_policy", "stretch")) != "stretch":
        pairs = zip(call.values(3), axes, strict=True)
        ratios = (applied("Div", "float32", size, dims[axis]) for size, axis in pairs)
        ratio = applied("Min" if policy == "not_larger" else "Max", "float32", *ratios)
        scaled = (applied("Mul", "float32", dims[axis], ratio) for axis in axes)
        sizes = [whole("Cast", applied("Add", "float64", each, 0.5)) for each in scaled]
    elif node.input(3) and call.values(3):
        sizes = list(call.values(3))
    else:
        scales = call.given(1 if node.opset < 11 else 2, "scales")
        sizes = [_scaled(dims[axis], scale) for axis, scale in zip(axes, scales, strict=True)]
    for axis, size in zip(axes, sizes, strict=True):
        dims[axis] = size
    return dims


def _scaled(size: Size, scale: Scalar) -> Size:
    """Resize multiplies in float32, which is exact for a whole scale up to 2**24 pixels."""
    if isinstance(scale, float) and scale.is_integer() and bounds(size)[1] * scale <= 2**24:
        return size * int(scale)
    return size if scale == 1 else whole("Cast", applied("Mul", "float32", size, scale))


def _windows(call: Call) -> Sizes:
    attrs, (batch, channels, *spatial) = call.node.attrs, call.dims(0)
    kernel = attrs.get("kernel_shape") or call.dims(1)[2:]
    result = [batch, call.dims(1)[0] if "Conv" in call.node.op else channels]
    for n, size in enumerate(spatial):
        stride, dilation = (attrs.get(key, [1] * 8)[n] for key in ("strides", "dilations"))
        pads = attrs.get("pads", [0] * 2 * len(spatial))[n :: len(spatial)]
        spare = size + sum(pads) - dilation * (kernel[n] - 1) - 1
        if "SAME" in attrs.get("auto_pad", ""):
            # ONNX Runtime leaves the dilation out of a pool's pads, unlike ONNX.
            if dilation > 1 and "Pool" in call.node.op:
                raise NotKnown
            count = ceil_div(size, stride)
        elif attrs.get("ceil_mode"):
            count = whole("Min", ceil_div(spare, stride) + 1, ceil_div(size + pads[0], stride))
        else:
            # ONNX Runtime rounds toward zero, so a pool may have one window that overhangs.
            count = whole("Div" if "Pool" in call.node.op else "FloorDiv", spare, stride) + 1
        call.conditions.append(truth("Greater", count, 0))
        result.append(count)
    return result


def _range(call: Call) -> Sizes:
    start, end, step = (call.values(n)[0] for n in range(3))
    if isinstance(step, int) and step > 0 and is_whole(start):
        return [whole("Max", ceil_div(end - start, step), 0)]
    steps = applied("Div", "float64", applied("Sub", "float64", end, start), step)
    return [whole("Max", whole("Ceil", steps), 0)]


def _stft(call: Call) -> Sizes:
    """ONNX's inference gives nothing for a signal whose length varies."""
    batch, length, *_ = call.dims(0)
    frame = call.values(3)[0] if call.node.input(3) else call.dims(2)[0]
    bins = whole("FloorDiv", frame, 2) + 1 if call.node.attrs.get("onesided", 1) else frame
    return [batch, whole("Div", length - frame, call.values(1)[0]) + 1, bins, 2]


def _flatten(call: Call) -> Sizes:
    axis = call.node.attrs.get("axis", 1)
    return [math.prod(call.dims(0)[:axis]), math.prod(call.dims(0)[axis:])]


def _along(call: Call, default: int, size: Size) -> Sizes:
    dims = list(call.dims(0))
    dims[call.node.attrs.get("axis", default)] = size
    return dims


def _split(call: Call) -> list[Sizes]:
    size, count = call.dims(0)[call.node.attrs.get("axis", 0)], len(call.node.outputs)
    even = ceil_div(size, count)
    sizes = call.given(1, "split", [*[even] * (count - 1), size - even * (count - 1)])
    call.require_equal(sum(sizes), size)
    return [_along(call, 0, each) for each in sizes]


_RULES: dict[str, Callable[[Call], Sizes]] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(["AveragePool", "Conv", "ConvInteger", "LpPool", "MaxPool"], _windows),
    **dict.fromkeys(["Resize", "Upsample"], _resize),
    **dict.fromkeys(["RMSNormalization", "RotaryEmbedding"], lambda call: call.dims(0)),
    "Concat": _concat,
    "ConstantOfShape": lambda call: call.values(0),
    "Einsum": _einsum,
    "Expand": lambda call: call.broadcast(call.dims(0), call.values(1)),
    "Flatten": _flatten,
    "MatMul": _matmul,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "STFT": _stft,
    "Slice": _slice,
    "Tile": lambda call: [a * b for a, b in zip(call.dims(0), call.values(1), strict=True)],
    "TopK": lambda call: _along(
        call, -1, call.values(1)[0] if call.node.input(1) else call.node.attrs["k"]
    ),
}


def output_dims(call: Call) -> list[Sizes]:
    """The dimensions of each of the node's outputs. Empty if no rule gives them."""
    op = call.node.qualified_op
    try:
        if op == "Split":
            return _split(call)
        return [_RULES[op](call)] * len(call.node.outputs) if op in _RULES else []
    except (NotKnown, ArithmeticError, LookupError, TypeError, ValueError):
        # A node that breaks its schema is left to inference, which says what is wrong with it.
        return []
