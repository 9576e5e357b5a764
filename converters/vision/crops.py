"""Grids that come from boxes and matrices: TensorFlow's crop_and_resize, and AffineGrid."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from trtsub.converters.base import Converter
from trtsub.converters.surgery import Decline, Results, Rewrite
from trtsub.converters.vision.sampling import counting, float_size, paired, sample
from trtsub.ir.index import Graph, Node

_ONE, _HALF = np.float32(1), np.float32(0.5)


def crops_pictures(node: Node, graph: Graph) -> bool:
    """Whether it is a Resize that crops only the last two of four axes, to given sizes."""
    attrs = node.attrs
    if (
        node.qualified_op != "Resize"
        or attrs.get("coordinate_transformation_mode") != "tf_crop_and_resize"
    ):
        return False
    is_plain = not (attrs.get("antialias") or attrs.get("mode") == "cubic")
    is_plain &= attrs.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    before, after = (
        graph.tensor(name).shape or (None,) * 4 for name in (node.inputs[0], node.outputs[0])
    )
    if not (is_plain and node.input(3) and len(before) == 4):
        return False
    if "axes" in attrs:
        return [axis % 4 for axis in attrs["axes"]] == [2, 3]
    if any(
        None not in pair and pair[0] != pair[1] for pair in zip(before[:2], after, strict=False)
    ):
        return False
    # A linear Resize has no kernel that would crop the batch or the channels.
    is_linear = attrs.get("mode") == "linear" and None not in (before[1], after[1])
    roi = _known(node.inputs[1], graph)
    return (is_linear and before[3] != after[3]) or roi[::4] == roi[1::4] == [0, 1]


def _known(name: str, graph: Graph) -> list[float | None]:
    """The values of a list, as far as they are constants."""
    if (value := graph.constant(name)) is not None:
        return list(value.ravel().tolist())
    if join := graph.producer(name, "Concat"):
        return [each for part in join.inputs for each in _known(part, graph)]
    # The parts of a box that the graph does not measure are its corners, of two numbers each.
    return [None] * ((graph.tensor(name).dims or (2,))[0])


def cropped(
    graph: Rewrite, pictures: gs.Tensor, rois: gs.Tensor, sizes: gs.Tensor, attrs: Mapping[str, Any]
) -> gs.Tensor:
    """Gives [N, C, boxes, height, width], for `rois` of [1 or N, boxes, a Resize's roi]."""
    op, coordinates, inside = graph.op, [], []
    starts = (0, 1) if "axes" in attrs else (2, 3)
    with graph.in_fp32():
        for axis, start in zip((2, 3), starts, strict=True):
            ends = (start, start + starts[1] + 1)
            low, high = (op("Gather", graph.cast(rois, np.float32), [n], axis=2) for n in ends)
            count, last = (
                op("Gather", sizes, start),
                op("Sub", float_size(graph, pictures, axis), _ONE),
            )
            gaps = op("Sub", graph.cast(count, np.float32), _ONE)
            # In ONNX Runtime's order of operations, as the last coordinate often lies on the edge.
            along = op("Mul", op("Mul", counting(graph, count), op("Sub", high, low)), last)
            spread = op("Add", op("Mul", low, last), op("Div", along, op("Max", gaps, _ONE)))
            middle = op("Mul", op("Mul", op("Add", low, high), _HALF), last)
            at = op("Where", op("Greater", gaps, _HALF), spread, middle)
            # ONNX Runtime does not crop an axis that keeps its size, and the fallback must agree.
            at = op("Where", op("Equal", gaps, last), counting(graph, count), at)
            inside.append(
                op("And", op("GreaterOrEqual", at, np.float32(0)), op("LessOrEqual", at, last))
            )
            coordinates.append(at if attrs.get("mode") == "linear" else _nearest(graph, at, attrs))
        grid = paired(
            graph, op("Unsqueeze", coordinates[1], [2]), op("Unsqueeze", coordinates[0], [3])
        )
        boxes, height, width = (graph.size(grid, axis) for axis in (1, 2, 3))
        grid = graph.reshape(grid, graph.size(grid, 0), (boxes, height), width, 2)
        batch = op("Concat", op("Shape", pictures, end=1), [1, 1, 1], axis=0)
        mode = {} if attrs.get("mode") == "linear" else {"mode": "nearest"}
        taken = sample(graph, pictures, op("Expand", grid, batch), padding_mode="border", **mode)
    taken = graph.reshape(
        taken, graph.size(pictures, 0), graph.size(pictures, 1), boxes, height, width
    )
    is_inside = op("And", op("Unsqueeze", inside[0], [1, 4]), op("Unsqueeze", inside[1], [1, 3]))
    return op("Where", is_inside, taken, np.float32(attrs.get("extrapolation_value", 0)))


def _nearest(graph: Rewrite, coordinates: gs.Tensor, attrs: Mapping[str, Any]) -> gs.Tensor:
    rounding, shift = {
        "ceil": ("Ceil", 0),
        "floor": ("Floor", 0),
        "round_prefer_ceil": ("Floor", 0.5),
        "round_prefer_floor": ("Ceil", -0.5),
    }[attrs.get("nearest_mode", "round_prefer_floor")]
    return graph.op(rounding, graph.op("Add", coordinates, np.float32(shift)))


class CropAndResize(Converter):
    """A Resize with tf_crop_and_resize, as a GridSample and a mask."""

    ops = ("Resize",)

    def claim(self, node: Node, graph: Graph) -> Sequence[Node] | None:
        is_real = graph.tensor(node.inputs[0]).dtype == "float32"
        return () if is_real and crops_pictures(node, graph) else None

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        x, roi, _, sizes = node.inputs
        crops = cropped(graph, x, graph.op("Reshape", roi, [1, 1, -1]), sizes, node.attrs)
        return graph.op("Squeeze", crops, [2])


class ComputedGrid(Converter):
    """AffineGrid, as a product with the points of the picture. ONNX's own form has an If."""

    ops = ("AffineGrid",)
    last_resort = True

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        (theta, size), op = node.inputs, graph.op
        known = (graph.shape(theta)[1], (graph.shape(size)[0] or 2) - 2)
        if not (count := next(filter(None, known), None)):
            raise Decline("it is not known whether its pictures have two dimensions or three")
        with graph.in_fp32():
            matrix = op("Unsqueeze", graph.cast(theta, np.float32), list(range(1, count + 1)))
            grid = op("Gather", matrix, count, axis=-1)
            for axis in range(count):
                length = op("Gather", size, 2 + axis)
                steps, gaps = (
                    op("Mul", counting(graph, length), np.float32(2)),
                    graph.cast(length, np.float32),
                )
                if node.attrs.get("align_corners"):
                    # ONNX Runtime puts a lone point at 1.
                    steps = op("Where", op("Greater", gaps, _ONE), steps, np.float32(2))
                    gaps = op("Max", op("Sub", gaps, _ONE), _ONE)
                else:
                    steps = op("Add", steps, _ONE)
                line = op(
                    "Reshape", op("Sub", op("Div", steps, gaps), _ONE), [-1, *[1] * (count - axis)]
                )
                grid = op(
                    "Add", grid, op("Mul", line, op("Gather", matrix, count - 1 - axis, axis=-1))
                )
        return graph.cast(grid, theta.dtype)
