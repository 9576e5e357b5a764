"""Reads a picture at coordinates that are computed in pixels."""

from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from trtsub.converters.surgery import Rewrite


def float_size(graph: Rewrite, tensor: gs.Tensor, axis: int) -> gs.Tensor:
    return graph.cast(graph.size(tensor, axis), np.float32)


def counting(graph: Rewrite, size: gs.Tensor) -> gs.Tensor:
    """0, 1, and so on below an int64 scalar, in float32."""
    return graph.cast(graph.op("Range", 0, size, 1), np.float32)


def sample(graph: Rewrite, pictures: gs.Tensor, coordinates: gs.Tensor, **attrs: Any) -> gs.Tensor:
    """A GridSample, whose `coordinates` end in an axis of (column, row)."""
    sizes = graph.cast(graph.op("Gather", graph.op("Shape", pictures), [3, 2]), np.float32)
    # With align_corners, a size of 1 would put every coordinate on its one pixel.
    doubled = graph.op("Add", graph.op("Mul", coordinates, np.float32(2)), np.float32(1))
    grid = graph.op("Sub", graph.op("Div", doubled, sizes), np.float32(1))
    return graph.op("GridSample", pictures, grid, align_corners=0, **attrs)


def paired(graph: Rewrite, columns: gs.Tensor, rows: gs.Tensor) -> gs.Tensor:
    """Broadcasts them against each other, and adds a last axis of (column, row)."""
    across = graph.op("Mul", graph.op("Unsqueeze", columns, [-1]), np.array([1, 0], np.float32))
    down = graph.op("Mul", graph.op("Unsqueeze", rows, [-1]), np.array([0, 1], np.float32))
    return graph.op("Add", across, down)
