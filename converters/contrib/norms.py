"""ONNX Runtime's fused normalizations."""

import numpy as np
import onnx_graphsurgeon as gs

from trtsub.converters.base import Converter
from trtsub.converters.surgery import Decline, Results, Rewrite, optional

_EPSILON = 1e-12


class RmsNorm(Converter):
    """ONNX Runtime's simplified layer normalization, as plain ops."""

    ops = ("SimplifiedLayerNormalization",)

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        x, scale = node.inputs
        axis = node.attrs.get("axis", -1)
        axes = list(range(axis, 0 if axis < 0 else graph.rank(x)))
        return rms_norm(graph, x, scale, axes, node.attrs.get("epsilon", 1e-5))


class SkipLayerNorm(Converter):
    """ONNX Runtime's Add and normalization in one, without its outputs for training."""

    ops = "com.microsoft::SkipLayerNormalization", "com.microsoft::SkipSimplifiedLayerNormalization"

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        if any(optional(node.outputs, position) is not None for position in (1, 2)):
            raise Decline(
                "it does not cover the mean and inv_std_var outputs, which are for training"
            )
        x, skip, gamma = node.inputs[:3]
        is_rms, epsilon = "Simplified" in node.op, node.attrs.get("epsilon", _EPSILON)
        bias = optional(node.inputs, 3 if is_rms else 4)
        total = graph.op("Add", x if bias is None else graph.op("Add", x, bias), skip)
        if is_rms:
            y = rms_norm(graph, total, gamma, [-1], epsilon)[0]
        else:
            y = graph.op(
                "LayerNormalization", total, gamma, optional(node.inputs, 3), epsilon=epsilon
            )
        return y, None, None, total


class EmbedLayerNorm(Converter):
    """ONNX Runtime's fused embedding, as lookups, their sum and a LayerNormalization."""

    ops = ("com.microsoft::EmbedLayerNormalization",)

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        ids, segment_ids, words, positions, segments, gamma, beta, mask, position_ids = (
            optional(node.inputs, position) for position in range(9)
        )
        if (segment_ids is None) != (segments is None):
            raise Decline("it does not cover a table of segments without their ids")
        if position_ids is None:
            position_ids = graph.op("Range", 0, graph.size(node.inputs[0], 1), 1)
        total = graph.op(
            "Add", graph.op("Gather", words, ids), graph.op("Gather", positions, position_ids)
        )
        if segment_ids is not None:
            total = graph.op("Add", total, graph.op("Gather", segments, segment_ids))
        epsilon = node.attrs.get("epsilon", _EPSILON)
        y = graph.op("LayerNormalization", total, gamma, beta, epsilon=epsilon)
        # Without a mask, ONNX Runtime counts no token.
        counted = (
            graph.op("Less", ids, ids) if mask is None else graph.op("Equal", mask, np.int32(1))
        )
        return y, graph.op("ReduceSum", graph.cast(counted, np.int32), [1], keepdims=0), total


def rms_norm(
    graph: Rewrite, x: gs.Tensor, scale: gs.Tensor, axes: list[int], epsilon: float
) -> list[gs.Tensor]:
    """The result and the inverse root. Squares overflow 16 bits, so they are taken in float32."""
    wide = graph.cast(x, np.float32)
    mean = graph.op("ReduceMean", graph.op("Pow", wide, np.float32(2)), axes=axes)
    inverse = graph.op("Reciprocal", graph.op("Sqrt", graph.op("Add", mean, np.float32(epsilon))))
    normal = graph.cast(graph.op("Mul", wide, inverse), scale.dtype)
    return [graph.op("Mul", normal, scale), inverse]
