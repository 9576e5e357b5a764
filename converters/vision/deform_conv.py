import numpy as np
import onnx_graphsurgeon as gs

from trtsub.converters.base import Converter
from trtsub.converters.surgery import Decline, Results, Rewrite, optional
from trtsub.converters.vision.sampling import counting, paired, sample


class SampledDeformConv(Converter):
    """A GridSample reads what each place in the kernel sees, and a 1 by 1 Conv weighs it."""

    ops = ("DeformConv",)
    last_resort = True

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        x, weight, offsets = node.inputs[:3]
        if graph.rank(weight) != 4:
            raise Decline("it covers two spatial axes only")
        filters, depth, *kernel = (graph.fixed(weight, axis) for axis in range(4))
        group, parts = node.attrs.get("group", 1), node.attrs.get("offset_group", 1)
        taps, channels, batch = kernel[0] * kernel[1], depth * group, graph.size(x, 0)
        height, width = graph.size(offsets, 2), graph.size(offsets, 3)
        # Each group of offsets moves its own channels, so each is a picture of the batch.
        count = batch, parts
        with graph.in_fp32():
            moves = graph.reshape(graph.cast(offsets, np.float32), count, taps, 2, height, width)
            moves = graph.op("Transpose", moves, perm=[0, 1, 3, 4, 2])
            rows, columns = (_unmoved(graph, node, kernel, axis) for axis in (0, 1))
            unmoved = paired(
                graph, graph.op("Unsqueeze", columns, [1]), graph.op("Unsqueeze", rows, [2])
            )
            coordinates = graph.op("Add", graph.op("Gather", moves, [1, 0], axis=4), unmoved)
            x = _in_exact_sizes(graph, x)
            sizes = channels // parts, graph.size(x, 2), graph.size(x, 3)
            pictures = graph.reshape(graph.cast(x, np.float32), count, *sizes)
            seen = sample(
                graph, pictures, graph.reshape(coordinates, count, (taps, height), width, 2)
            )
        seen = graph.cast(seen, node.inputs[0].dtype)
        if (mask := optional(node.inputs, 4)) is not None:
            seen = graph.op("Mul", seen, graph.reshape(mask, count, 1, (taps, height), width))
        seen = graph.reshape(seen, batch, channels * taps, height, width)
        shape, values = [filters, depth * taps, 1, 1], getattr(weight, "values", None)
        flat = graph.op("Reshape", weight, shape) if values is None else values.reshape(shape)
        return graph.op("Conv", seen, flat, optional(node.inputs, 3), group=group)


def _in_exact_sizes(graph: Rewrite, x: gs.Tensor) -> gs.Tensor:
    """GridSample divides by the size. Only a power of two leaves whole pixels whole."""
    sizes = (x.shape or [None] * 4)[2:]
    more = [(1 << (size - 1).bit_length()) - size if size else 0 for size in sizes]
    return graph.op("Pad", x, [0] * 6 + more) if any(more) else x


def _unmoved(graph: Rewrite, node: gs.Node, kernel: list[int], axis: int) -> gs.Tensor:
    """What a plain Conv would read along an axis, as [place in the kernel, output]."""
    stride, dilation = (node.attrs.get(key, [1, 1])[axis] for key in ("strides", "dilations"))
    firsts = np.indices(kernel)[axis].reshape(-1, 1) * dilation
    firsts -= node.attrs.get("pads", [0, 0])[axis]
    outputs = counting(graph, graph.size(node.inputs[2], axis + 2))
    return graph.op("Add", graph.op("Mul", outputs, np.float32(stride)), firsts.astype(np.float32))
