"""The ops of ONNX Runtime's optimizer for diffusion models, which have only CUDA kernels."""

import onnx_graphsurgeon as gs

from trtsub.converters.base import Converter
from trtsub.converters.contrib.activations import gelu, silu
from trtsub.converters.surgery import Decline, Results, Rewrite, optional

TO_CHANNELS_FIRST, TO_CHANNELS_LAST = [0, 3, 1, 2], [0, 2, 3, 1]


class NhwcConv(Converter):
    """A Conv with its channels last, in its weights too, as a plain one between Transposes."""

    ops = ("com.microsoft::NhwcConv",)

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        x, weights = node.inputs[:2]
        if graph.rank(weights) != 4:
            raise Decline("it covers two spatial axes only")
        if isinstance(weights, gs.Constant):
            weights = gs.Constant("weights", weights.values.transpose(TO_CHANNELS_FIRST))
        else:
            weights = graph.op("Transpose", weights, perm=TO_CHANNELS_FIRST)
        x = graph.op("Transpose", x, perm=TO_CHANNELS_FIRST)
        y = graph.op("Conv", x, weights, optional(node.inputs, 2), **node.attrs)
        return graph.op("Transpose", y, perm=TO_CHANNELS_LAST)


class GroupNorm(Converter):
    """GroupNorm and SkipGroupNorm, around an InstanceNormalization, as PyTorch exports them."""

    ops = "com.microsoft::GroupNorm", "com.microsoft::SkipGroupNorm"

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        (x, gamma, beta), op, attrs = node.inputs[:3], graph.op, node.attrs
        dtype, groups, is_last = x.dtype, attrs["groups"], attrs.get("channels_last", 1)
        if attrs["activation"] not in (0, 1):
            raise Decline(f"it does not cover the activation {attrs['activation']}")

        def by_channel(vector: gs.Tensor) -> gs.Tensor:
            if isinstance(vector, gs.Constant):
                return gs.Constant("vector", vector.values.astype(dtype)[..., None, None])
            return op("Unsqueeze", graph.cast(vector, dtype), [-2, -1])

        def moved(tensor: gs.Tensor, order: list[int]) -> gs.Tensor:
            return op("Transpose", tensor, perm=order) if is_last else tensor

        total = moved(x, TO_CHANNELS_FIRST)
        if (bias := optional(node.inputs, 4)) is not None:
            total = op("Add", total, by_channel(bias))
        if (skip := optional(node.inputs, 3)) is not None:
            is_flat = graph.rank(skip) == 2
            total = op(
                "Add", total, by_channel(skip) if is_flat else moved(skip, TO_CHANNELS_FIRST)
            )
        normal = op(
            "InstanceNormalization",
            op("Reshape", total, [0, groups, -1]),
            dtype.type(1).repeat(groups),
            dtype.type(0).repeat(groups),
            epsilon=attrs.get("epsilon", 1e-5),
        )
        y = op("Reshape", normal, op("Shape", total))
        y = op("Add", op("Mul", y, by_channel(gamma)), by_channel(beta))
        y = silu(graph, y) if attrs["activation"] else y
        return moved(y, TO_CHANNELS_LAST), moved(total, TO_CHANNELS_LAST)


class BiasOps(Converter):
    """BiasAdd, as two Adds, and BiasSplitGelu, as one half times the Gelu of the other."""

    ops = "com.microsoft::BiasAdd", "com.microsoft::BiasSplitGelu"

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        biased = graph.op("Add", *node.inputs[:2])
        if node.op == "BiasAdd":
            return graph.op("Add", biased, node.inputs[2])
        values, gate = graph.node("Split", biased, axis=-1, outputs=2)
        return graph.op("Mul", values, gelu(graph, gate, node.inputs[0].dtype))
