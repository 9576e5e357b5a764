"""Quantizers that only TensorRT has, as standard ONNX."""

from collections.abc import Sequence

import ml_dtypes
import numpy as np
import onnx_graphsurgeon as gs

from trtsub.converters.base import Converter
from trtsub.converters.surgery import Decline, Results, Rewrite
from trtsub.ir.index import Graph, Node


class Fp8Quantizers(Converter):
    """Model Optimizer's Q/DQ for fp8."""

    ops = "TRT_FP8DequantizeLinear", "TRT_FP8QuantizeLinear"
    opset = 19

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        x, scale = node.inputs[:2]
        shape = [graph.fixed(scale, axis) for axis in range(graph.rank(scale))]
        zero = np.zeros(shape, ml_dtypes.float8_e4m3fn)
        op = node.op.removeprefix("TRT_FP8")
        return graph.op(op, x, scale, zero, axis=node.attrs.get("axis", 0))


class Int4Quantizers(Converter):
    """Model Optimizer's Q/DQ for weights in int4."""

    ops = "TRT_INT4DequantizeLinear", "TRT_INT4QuantizeLinear"
    opset = 21

    def claim(self, node: Node, graph: Graph) -> Sequence[Node] | None:
        source = graph.producer(node.inputs[0])
        return [source] if source and source.op == "TRT_INT4QuantizeLinear" else ()

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        first, scale = graph.nodes[0], node.inputs[1]
        if not all(isinstance(each, gs.Constant) for each in first.inputs[:2]):
            raise Decline("it covers constant weights")
        steps, (axis, block) = first.inputs[0].values, _layout(first)
        if first.op == "TRT_INT4QuantizeLinear":
            scales = first.inputs[1].values.astype(np.float32)
            if block:
                scales = scales.take(np.arange(steps.shape[axis]) // block, axis)
            else:
                scales = np.moveaxis(scales.reshape(-1, *[1] * (steps.ndim - 1)), 0, axis)
            steps = np.rint(steps / scales).clip(-8, 7)
        stored = steps.astype(np.int8).astype(ml_dtypes.int4)
        if node.op == "TRT_INT4QuantizeLinear":
            return stored
        axis, block = _layout(node)
        return graph.op("DequantizeLinear", stored, scale, axis=axis, block_size=block or None)


def _layout(node: gs.Node) -> tuple[int, int]:
    """The axis of the scales, and the size of a block or 0. The shapes may be all that tells."""
    stored, scales = (each.shape or () for each in node.inputs[:2])
    pairs = enumerate(zip(stored, scales, strict=True)) if len(stored) == len(scales) > 1 else ()
    blocks = [(axis, int(a or 0) // int(b or 1)) for axis, (a, b) in pairs if a != b]
    axis, block = blocks[0] if blocks else (node.attrs.get("axis", 0), 0)
    return axis, node.attrs.get("block_size") or block
