"""RoiAlign, for a backend that lacks it. The feature map is never copied for each box."""

from collections.abc import Sequence

import numpy as np
import onnx_graphsurgeon as gs

from trtsub.converters.base import Converter
from trtsub.converters.surgery import Decline, Operand, Results, Rewrite
from trtsub.converters.vision.sampling import counting, float_size, paired, sample
from trtsub.ir.index import Graph, Node

_ROWS, _COLUMNS = 2, 3
_ZERO, _HALF, _ONE = np.array([0, 0.5, 1], np.float32)
# The values between MatrixRoiAlign's two products, for one box. A thousand then take 1 GB.
_MOST_FOR_A_BOX = 2**17
_ASSUMED_WIDTH = 256
_REMEDY = "export it with a sampling_ratio, such as 2"


class SampledRoiAlign(Converter):
    """One GridSample for all boxes, on the pictures stacked one below another."""

    ops = ("RoiAlign",)
    last_resort = True

    def claim(self, node: Node, graph: Graph) -> Sequence[Node] | None:
        return () if not node.domain and node.attrs.get("sampling_ratio") else None

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        (x, boxes, pictures), is_max = node.inputs, node.attrs.get("mode") == "max"
        batch, channels, height, width = (graph.size(x, axis) for axis in range(4))
        count, taps = graph.size(boxes, 0), node.attrs["sampling_ratio"] * (1 + is_max)
        down, across = _bin_count(node, _ROWS), _bin_count(node, _COLUMNS)
        with graph.in_fp32():
            rows, row_weights = (
                graph.reshape(each, count, down, taps, 1, 1) for each in _taps(graph, node, _ROWS)
            )
            columns, column_weights = (
                graph.reshape(each, count, 1, 1, across, taps)
                for each in _taps(graph, node, _COLUMNS)
            )
            stacked = graph.op("Transpose", graph.cast(x, np.float32), perm=[1, 0, 2, 3])
            if x.shape is None or graph.shape(x)[0] != 1:
                # A sample on the edge reads the next row too, which must not be another picture's.
                stacked = graph.op("Pad", stacked, [0, 0, 0, 0, 0, 0, 1, 0])
                height = graph.op("Add", height, 1)
            tops = graph.op("Mul", *(graph.cast(each, np.float32) for each in (pictures, height)))
            rows = graph.op("Add", rows, graph.reshape(tops, count, 1, 1, 1, 1))
            coordinates = paired(graph, columns, rows)
            values = sample(
                graph,
                graph.reshape(stacked, 1, channels, (batch, height), width),
                graph.reshape(coordinates, 1, (count, down * taps), across * taps, 2),
                mode="nearest" if is_max else "bilinear",
                padding_mode="border",
            )
            values = graph.reshape(values, channels, count, down, taps, across, taps)
            values = graph.op("Mul", values, graph.op("Mul", row_weights, column_weights))
            y = graph.op("ReduceMax" if is_max else "ReduceMean", values, axes=[3, 5], keepdims=0)
        return graph.cast(graph.op("Transpose", y, perm=[1, 0, 2, 3]), x.dtype)


def _taps(graph: Rewrite, node: gs.Node, axis: int) -> tuple[gs.Tensor, gs.Tensor]:
    """The coordinates that each bin reads along an axis, and their weights."""
    ratio = node.attrs["sampling_ratio"]
    starts, extent = _bins(graph, node, axis)
    indices = np.arange(ratio, dtype=np.float32)[:, None]
    coordinates, weights = _samples(graph, node, axis, starts, extent, indices, np.float32(ratio))
    if node.attrs.get("mode") != "max":
        return coordinates, weights
    # ONNX takes the largest of the four weighted corners, and never adds them up.
    corners = graph.op("Add", graph.op("Floor", coordinates), np.array([_ZERO, _ONE]))
    last = graph.op("Sub", float_size(graph, node.inputs[0], axis), _ONE)
    shares = _shares(graph, coordinates, corners)
    return graph.op("Min", corners, last), graph.op("Mul", shares, weights)


class MatrixRoiAlign(Converter):
    """Where a box's size sets its samples: a product along each axis, with each pixel's weight."""

    ops = ("RoiAlign",)
    last_resort = True

    def claim(self, node: Node, graph: Graph) -> Sequence[Node] | None:
        return None if node.domain or node.attrs.get("sampling_ratio") else ()

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        x, _, pictures = node.inputs
        if node.attrs.get("mode") == "max":
            raise Decline(f"the maximum of any number of samples is no product; {_REMEDY}")
        width = graph.fixed(x, 1) * (graph.shape(x)[_COLUMNS] or _ASSUMED_WIDTH)
        if (scratch := width * _bin_count(node, _ROWS)) > _MOST_FOR_A_BOX:
            raise Decline(f"adaptive sampling takes about {scratch:,} values a box; {_REMEDY}")
        with graph.in_fp32():
            chosen = graph.op("Unsqueeze", graph.cast(pictures, np.float32), [1, 2, 3])
            each = graph.op("Unsqueeze", counting(graph, graph.size(x, 0)), [1])
            is_chosen = graph.cast(graph.op("Equal", chosen, each), np.float32)
            rows = graph.op("Unsqueeze", _pixel_weights(graph, node, _ROWS), [2])
            rows = graph.op("Mul", rows, is_chosen)
            y = graph.op("Einsum", rows, graph.cast(x, np.float32), equation="bynh,nchw->bcyw")
            columns = _pixel_weights(graph, node, _COLUMNS)
            y = graph.op("Einsum", y, columns, equation="bcyw,bxw->bcyx")
        return graph.cast(y, x.dtype)


def _pixel_weights(graph: Rewrite, node: gs.Node, axis: int) -> gs.Tensor:
    """[box, bin, pixel]. Samples are over half a pixel apart, so five hold all that reach one."""
    starts, extent = _bins(graph, node, axis)
    count = graph.op("Ceil", extent)
    divisor = graph.op("Max", count, _ONE)
    step = graph.op("Max", graph.op("Div", extent, divisor), _HALF)
    pixels = graph.op("Unsqueeze", counting(graph, graph.size(node.inputs[0], axis)), [1])
    before = graph.op("Div", graph.op("Sub", graph.op("Sub", pixels, _ONE), starts), step)
    first = graph.op("Relu", graph.op("Floor", graph.op("Sub", before, _HALF)))
    indices = graph.op("Add", first, np.arange(5, dtype=np.float32))
    coordinates, weights = _samples(graph, node, axis, starts, extent, indices, divisor)
    exists = graph.cast(graph.op("Less", indices, count), np.float32)
    weights = graph.op("Mul", graph.op("Mul", weights, exists), _shares(graph, coordinates, pixels))
    return graph.op("ReduceSum", graph.op("Div", weights, divisor), [3], keepdims=0)


def _bin_count(node: gs.Node, axis: int) -> int:
    return int(node.attrs.get("output_height" if axis == _ROWS else "output_width", 1))


def _bins(graph: Rewrite, node: gs.Node, axis: int) -> tuple[gs.Tensor, gs.Tensor]:
    """Where they start, as [box, bin, 1, 1], and their extent, as [box, 1, 1, 1]."""
    usual = "half_pixel" if graph.source_opset >= 16 else "output_half_pixel"
    is_centred = node.attrs.get("coordinate_transformation_mode", usual) == "half_pixel"
    scale, count = np.float32(node.attrs.get("spatial_scale", 1)), _bin_count(node, axis)
    boxes = graph.op("Mul", graph.cast(node.inputs[1], np.float32), scale)
    boxes = graph.op("Unsqueeze", graph.op("Sub", boxes, _HALF) if is_centred else boxes, [2, 3])
    start, end = (graph.op("Gather", boxes, [n + (axis == _ROWS)], axis=1) for n in (0, 2))
    whole = graph.op("Sub", end, start)
    whole = whole if is_centred else graph.op("Max", whole, _ONE)
    extent = graph.op("Div", whole, np.float32(count))
    offsets = graph.op("Mul", np.arange(count, dtype=np.float32)[:, None, None], extent)
    return graph.op("Add", start, offsets), extent


def _samples(
    graph: Rewrite,
    node: gs.Node,
    axis: int,
    starts: gs.Tensor,
    extent: gs.Tensor,
    indices: Operand,
    count: Operand,
) -> tuple[gs.Tensor, gs.Tensor]:
    """Their coordinates, and a weight of 1 for each, or 0 if it is over a pixel outside."""
    offsets = graph.op("Div", graph.op("Mul", graph.op("Add", indices, _HALF), extent), count)
    coordinates, size = graph.op("Add", starts, offsets), float_size(graph, node.inputs[0], axis)
    is_outside = graph.op(
        "Or", graph.op("Less", coordinates, -_ONE), graph.op("Greater", coordinates, size)
    )
    within = graph.op("Min", graph.op("Relu", coordinates), graph.op("Sub", size, _ONE))
    return within, graph.op("Where", is_outside, _ZERO, _ONE)


def _shares(graph: Rewrite, coordinates: gs.Tensor, pixels: gs.Tensor) -> gs.Tensor:
    """The pixels' weights in a linear interpolation at those coordinates."""
    distance = graph.op("Abs", graph.op("Sub", coordinates, pixels))
    return graph.op("Relu", graph.op("Sub", _ONE, distance))
