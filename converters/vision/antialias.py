from collections.abc import Mapping, Sequence
from string import ascii_lowercase
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from trtsub.converters.base import Converter
from trtsub.converters.surgery import Decline, Results, Rewrite, optional
from trtsub.ir.index import Graph, Node
from trtsub.values import Array


class MatrixResize(Converter):
    """An antialiased Resize, as a product with its filter's matrix along each axis."""

    ops = ("Resize",)
    last_resort = True

    def claim(self, node: Node, graph: Graph) -> Sequence[Node] | None:
        if node.domain or not node.attrs.get("antialias"):
            return None
        joined = graph.producer(node.input(3), "Concat")
        return [joined] if joined else ()

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        x = y = node.inputs[0]
        if x.dtype.kind != "f" or node.attrs.get("mode", "nearest") == "nearest":
            raise Decline("it covers the linear and cubic filters, on floats")
        letters = ascii_lowercase[: graph.rank(x)]
        for axis, (new_size, scale) in _targets(graph, node).items():
            if new_size != (size := graph.fixed(x, axis)):
                matrix = _filter(node.attrs, size, new_size, scale).astype(x.dtype)
                equation = f"{letters},z{letters[axis]}->{letters.replace(letters[axis], 'z')}"
                y = graph.op("Einsum", y, matrix, equation=equation)
        return y


def _targets(graph: Rewrite, node: gs.Node) -> dict[int, tuple[int, float]]:
    """The new size and the scale of each axis that may change."""
    x, y, rank = node.inputs[0], node.outputs[0], graph.rank(node.inputs[0])
    axes = [axis % rank for axis in node.attrs.get("axes", range(rank))]
    if optional(node.inputs, 3) is None:
        if not hasattr(node.inputs[2], "values"):
            raise Decline("its scales are not constant")
        scales = zip(axes, node.inputs[2].values.tolist(), strict=True)
        return {axis: (graph.fixed(y, axis), scale) for axis, scale in scales if scale != 1}
    sizes = dict(zip(axes, _known_values(graph, node.inputs[3]), strict=True))
    policy = node.attrs.get("keep_aspect_ratio_policy", "stretch")
    # Of four or more axes, ONNX Runtime never resizes the first, nor the second with the last.
    if rank >= 4 and policy == "stretch":
        sizes.pop(0, None)
        if sizes.get(rank - 1) not in (None, graph.shape(x)[-1]):
            sizes.pop(1, None)
    targets = {n: (size, size / graph.fixed(x, n)) for n, size in sizes.items() if size is not None}
    if len(targets) < len(sizes):
        raise Decline("its sizes are not constant")
    if policy == "stretch":
        return targets
    scale = (min if policy == "not_larger" else max)(each for _, each in targets.values())
    return {axis: (graph.fixed(y, axis), scale) for axis in axes}


def _known_values(graph: Rewrite, sizes: gs.Tensor) -> list[int | None]:
    """None for each that is computed. Exporters join the input's own batch to constants."""
    parts = sizes.inputs[0].inputs if sizes.inputs else [sizes]
    return [
        value
        for part in parts
        for value in (
            part.values.tolist() if hasattr(part, "values") else [None] * graph.fixed(part, 0)
        )
    ]


def _filter(attrs: Mapping[str, Any], size: int, new_size: int, scale: float) -> Array:
    """The matrix that resizes one axis, with a row for each output and a column for each input."""
    stretch = max(1 / scale, 1)
    centres = _centres(attrs, size, new_size, scale)[:, None]
    reach = int(2 * stretch) + 1
    pixels = np.floor(centres).astype(int) + np.arange(-reach, reach + 1)
    distance, a = np.abs(pixels - centres) / stretch, attrs.get("cubic_coeff_a", -0.75)
    if attrs["mode"] == "cubic":
        near = np.polyval([a + 2, -a - 3, 0, 1], distance)
        far = a * np.polyval([1, -5, 8, -4], distance)
        weights = np.select([distance < 1, distance < 2], [near, far])
    else:
        weights = np.maximum(1 - distance, 0)
    within = pixels.clip(0, size - 1)
    if attrs.get("exclude_outside"):
        weights *= within == pixels
    matrix = np.zeros((new_size, size))
    np.add.at(matrix, (np.arange(new_size)[:, None], within), weights)
    matrix /= matrix.sum(axis=1, keepdims=True)
    return matrix


def _centres(attrs: Mapping[str, Any], size: int, new_size: int, scale: float) -> Array:
    """Where each output lies in the input."""
    mode, outputs = attrs.get("coordinate_transformation_mode", "half_pixel"), np.arange(new_size)
    centred = (outputs + 0.5) / scale - 0.5
    by_mode: dict[str, Array] = {
        "align_corners": outputs * (size - 1) / max(new_size - 1, 1),
        "asymmetric": outputs / scale,
        "half_pixel": centred,
        "half_pixel_symmetric": centred + (size - new_size / scale) / 2,
        "pytorch_half_pixel": centred * (new_size > 1),
    }
    if mode not in by_mode:
        raise Decline(f"it does not cover {mode}")
    return by_mode[mode]
