"""A Resize whose size times its scale is not whole.

ONNX places the pixels by the scale. A backend may go by the ratio of the two sizes instead.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from trtsub.converters.base import Converter
from trtsub.converters.surgery import Decline, Results, Rewrite
from trtsub.converters.vision.sampling import counting, float_size
from trtsub.ir.index import Graph, Node

_ZERO, _HALF, _ONE = np.array([0, 0.5, 1], np.float32)
_KEPT = "coordinate_transformation_mode", "mode", "nearest_mode"
# From an axis's size, or None if that varies, and its scale: whether a backend gets it wrong.
IsMisread = Callable[[int | None, float], bool]


def is_uneven(size: int | None, scale: float) -> bool:
    return not float(np.float32(size or 1) * np.float32(scale)).is_integer()


def may_keep_its_size(size: int | None, scale: float) -> bool:
    return scale > 1 and int((size or 1) * scale) == (size or 1)


def misread_axes(node: Node, graph: Graph, is_misread: IsMisread) -> dict[int, float]:
    """The axes that the backend would resize wrongly, with the scale of each."""
    if node.qualified_op not in ("Resize", "Upsample") or node.input(3):
        return {}
    scales = graph.constant(node.input(1 if node.opset < 11 else 2))
    shape = graph.tensor(node.inputs[0]).shape
    is_by_sizes = node.attrs.get("coordinate_transformation_mode") == "align_corners"
    if scales is None or shape is None or is_by_sizes:
        return {}
    axes = (axis % len(shape) for axis in node.attrs.get("axes", range(len(shape))))
    pairs = zip(axes, scales.tolist(), strict=False)
    return {axis: scale for axis, scale in pairs if is_misread(shape[axis], scale)}


class UnevenResize(Converter):
    """Gathers the pixels along each axis that the backend would get wrong."""

    ops = "Resize", "Upsample"

    def __init__(self, is_misread: IsMisread) -> None:
        self._is_misread = is_misread

    def claim(self, node: Node, graph: Graph) -> Sequence[Node] | None:
        return () if misread_axes(node, graph, self._is_misread) else None

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        x, attrs, is_old = node.inputs[0], dict(node.attrs), graph.source_opset < 11
        if is_old:
            attrs |= {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        is_linear = attrs.get("mode", "nearest") == "linear"
        if (
            attrs.get("mode") == "cubic"
            or attrs.get("antialias")
            or (is_linear and x.dtype.kind != "f")
        ):
            raise Decline("it covers the nearest filter, and the linear one on floats; give sizes")
        axes = (axis % graph.rank(x) for axis in attrs.pop("axes", range(graph.rank(x))))
        scales = dict(zip(axes, node.inputs[1 if is_old else 2].values, strict=True))
        uneven = {n: s for n, s in scales.items() if self._is_misread(graph.shape(x)[n], float(s))}
        even = np.array(
            [_ONE if n in uneven else scales.get(n, _ONE) for n in range(graph.rank(x))]
        )
        with graph.in_fp32():
            sizes = {axis: float_size(graph, x, axis) for axis in uneven}
            new = {n: graph.op("Floor", graph.op("Mul", sizes[n], s)) for n, s in uneven.items()}
            coordinates = {
                n: _coordinates(graph, attrs, sizes[n], new[n], s) for n, s in uneven.items()
            }
            if (even == 1).all():
                # If no size changes, ONNX Runtime returns the input, whatever the scales are.
                each_stays = (graph.op("Equal", sizes[n], new[n]) for n in uneven)
                all_stay = reduce(partial(graph.op, "And"), each_stays)
                for axis in uneven:
                    own = counting(graph, graph.cast(new[axis], np.int64))
                    coordinates[axis] = graph.op("Where", all_stay, own, coordinates[axis])
        kept: dict[str, Any] = {name: attrs.get(name) for name in _KEPT}
        y = x if (even == 1).all() else graph.op("Resize", x, None, even, **kept)
        for axis, scale in uneven.items():
            rounding = "ceil" if is_old and scale < 1 else attrs.get("nearest_mode")
            if is_linear:
                y = _interpolated(graph, y, x, axis, coordinates[axis], sizes[axis])
            else:
                y = _taken(
                    graph, y, axis, _nearest(graph, coordinates[axis], rounding), sizes[axis]
                )
        return y


def _coordinates(
    graph: Rewrite, attrs: dict[str, Any], size: gs.Tensor, new: gs.Tensor, scale: gs.Tensor
) -> gs.Tensor:
    """Where each new pixel lies among the old ones."""
    mode = attrs.get("coordinate_transformation_mode", "half_pixel")
    numbers = counting(graph, graph.cast(new, np.int64))
    if mode == "asymmetric":
        return graph.op("Div", numbers, scale)
    centres = graph.op("Div", graph.op("Add", numbers, _HALF), scale)
    if mode == "tf_half_pixel_for_nn":
        return centres
    if mode == "half_pixel_symmetric":
        share = graph.op("Div", new, graph.op("Mul", size, scale))
        offset = graph.op("Mul", graph.op("Mul", size, _HALF), graph.op("Sub", _ONE, share))
        centres = graph.op("Add", offset, centres)
    coordinates = graph.op("Sub", centres, _HALF)
    if mode == "pytorch_half_pixel":
        return graph.op("Where", graph.op("Greater", new, _ONE), coordinates, _ZERO)
    if mode not in ("half_pixel", "half_pixel_symmetric"):
        raise Decline(f"it does not cover {mode}")
    return coordinates


def _nearest(graph: Rewrite, coordinates: gs.Tensor, rounding: str | None) -> gs.Tensor:
    with graph.in_fp32():
        if rounding in ("ceil", "floor"):
            return graph.op(rounding.title(), coordinates)
        if rounding == "round_prefer_ceil":
            return graph.op("Floor", graph.op("Add", coordinates, _HALF))
        return graph.op("Ceil", graph.op("Sub", coordinates, _HALF))


def _inside(graph: Rewrite, coordinates: gs.Tensor, size: gs.Tensor) -> gs.Tensor:
    with graph.in_fp32():
        return graph.op("Min", graph.op("Relu", coordinates), graph.op("Sub", size, _ONE))


def _taken(
    graph: Rewrite, y: gs.Tensor, axis: int, coordinates: gs.Tensor, size: gs.Tensor
) -> gs.Tensor:
    return graph.op("Gather", y, graph.cast(_inside(graph, coordinates, size), np.int64), axis=axis)


def _interpolated(
    graph: Rewrite, y: gs.Tensor, x: gs.Tensor, axis: int, coordinates: gs.Tensor, size: gs.Tensor
) -> gs.Tensor:
    with graph.in_fp32():
        coordinates = _inside(graph, coordinates, size)
        before = graph.op("Floor", coordinates)
        after, share = graph.op("Add", before, _ONE), graph.op("Sub", coordinates, before)
    share = graph.op("Reshape", graph.cast(share, x.dtype), [-1, *[1] * (graph.rank(x) - axis - 1)])
    rest = graph.op("Sub", x.dtype.type(1), share)
    first, second = (_taken(graph, y, axis, each, size) for each in (before, after))
    return graph.op("Add", graph.op("Mul", first, rest), graph.op("Mul", second, share))
