import math
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from trtsub.converters.base import Converter
from trtsub.converters.surgery import Decline, Results, Rewrite


class GatheredCol2Im(Converter):
    """Along one axis after another, each pixel gathers and sums what the blocks put on it."""

    ops = ("Col2Im",)
    opset = 18
    last_resort = True

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        x, block = node.inputs[0], getattr(node.inputs[2], "values", None)
        if block is None:
            raise Decline("its block_shape is not a constant")
        if len(block) != 2 and max(node.attrs.get("dilations", [1])) > 1:
            raise Decline("ONNX and ONNX Runtime disagree on dilations, except in two dimensions")
        batch, spatial = graph.size(x, 0), len(block)
        axes = [_Axis.of(graph, node, n, block.tolist()) for n in range(spatial)]
        channels = graph.op("Div", graph.size(x, 1), int(block.prod()))
        y = graph.reshape(x, (batch, channels), *block.tolist(), *(each.blocks for each in axes))
        pairs = (n + side for n in range(1, spatial + 1) for side in (0, spatial))
        y = graph.op("Transpose", y, perm=[0, *pairs])
        y = graph.reshape(y, (batch, channels), *((each.taps, each.blocks) for each in axes))
        # A zero at the end of each axis, for the pixels that fewer blocks reach.
        y = graph.op("Pad", y, [0] * (spatial + 2) + [1] * spatial)
        for n, axis in enumerate(axes, 1):
            y = graph.op("Gather", y, axis.sources(graph), axis=n)
            y = graph.op("ReduceSum", y, [n + 1], keepdims=0)
        return graph.reshape(y, batch, channels, *(each.size for each in axes))


@dataclass(frozen=True)
class _Axis:
    """`size` and `blocks` are scalar tensors. A tap is a position in a block."""

    size: gs.Tensor
    blocks: gs.Tensor
    taps: int
    stride: int
    dilation: int
    pad: int

    @staticmethod
    def of(graph: Rewrite, node: gs.Node, axis: int, block: list[int]) -> "_Axis":
        ones, taps = [1] * len(block), block[axis]
        stride, dilation = (node.attrs.get(key, ones)[axis] for key in ("strides", "dilations"))
        pads = node.attrs.get("pads", [0] * 2 * len(block))[axis :: len(block)]
        size = graph.op("Gather", node.inputs[1], axis)
        span = graph.op("Add", size, sum(pads) - (taps - 1) * dilation - 1 + stride)
        return _Axis(size, graph.op("Div", span, stride), taps, stride, dilation, pads[0])

    def sources(self, graph: Rewrite) -> gs.Tensor:
        """For each pixel, the indices in [tap, block] of what falls on it, or of the zero."""
        # Which taps can fall on a pixel depends on its remainder by the stride.
        table = np.full((self.stride, math.ceil(self.taps / self._period)), self.taps)
        for tap in range(self.taps):
            table[tap * self.dilation % self.stride, tap // self._period] = tap
        pixels = graph.op("Range", self.pad, graph.op("Add", self.size, self.pad), 1)
        strides = graph.op("Div", pixels, self.stride)
        remainders = graph.op("Sub", pixels, graph.op("Mul", strides, self.stride))
        taps = graph.op("Gather", table, remainders)
        behind = graph.op("Gather", table * self.dilation // self.stride, remainders)
        blocks = graph.op("Sub", graph.op("Unsqueeze", strides, [1]), behind)
        has_block = graph.op(
            "And", graph.op("Greater", blocks, -1), graph.op("Less", blocks, self.blocks)
        )
        falls = graph.op("And", has_block, graph.op("Less", taps, self.taps))
        indices = graph.op("Add", graph.op("Mul", taps, self.blocks), blocks)
        return graph.op("Where", falls, indices, graph.op("Mul", self.blocks, self.taps))

    @property
    def _period(self) -> int:
        return self.stride // math.gcd(self.stride, self.dilation)
