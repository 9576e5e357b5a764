import onnx_graphsurgeon as gs

from trtsub.converters.base import Converter
from trtsub.converters.contrib.activations import silu
from trtsub.converters.surgery import Decline, Results, Rewrite, optional

# Only ONNX Runtime's CUDA kernel has these. Each is covered at this value, which turns it off.
_UNUSED = {
    "input_channel_offset": 0,
    "input_channels": 0,
    "state_channels_last": -1,
    "state_length": 0,
    "state_update_capacity": 0,
    "state_window": 0,
}


class CausalConv(Converter):
    """ONNX Runtime's convolution over a carried state, as a Concat, a Conv and a Slice."""

    ops = ("com.microsoft::CausalConvWithState",)

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        attrs, op = node.attrs, graph.op
        (x, weights), past = node.inputs[:2], optional(node.inputs, 3)
        for name in (each for each in _UNUSED if attrs.get(each, _UNUSED[each]) != _UNUSED[each]):
            raise Decline(f"it does not cover {name}")
        if attrs.get("ndim", 1) != 1 or graph.rank(x) != 3 or optional(node.outputs, 2) is not None:
            raise Decline("it covers one axis of time and one of channels, with no state_update")
        activation, dilation = attrs.get("activation", "none"), attrs.get("dilation", 1)
        if activation not in ("none", "silu", "swish"):
            raise Decline(f"it does not cover the activation {activation}")

        def swapped(tensor: gs.Tensor) -> gs.Tensor:
            return op("Transpose", tensor, perm=[0, 2, 1]) if attrs.get("channels_last") else tensor

        length = (graph.fixed(weights, 2) - 1) * dilation
        if past is None:
            joined = op("Pad", swapped(x), [0, 0, length, 0, 0, 0])
        else:
            joined = op("Concat", swapped(past), swapped(x), axis=2)
        bias, channels = optional(node.inputs, 2), graph.fixed(weights, 0)
        y = op("Conv", joined, weights, bias, group=channels, dilations=[dilation])
        y = y if activation == "none" else silu(graph, y)
        state = op("Slice", joined, [-length], [2**31 - 1 if length else 0], [2])
        return swapped(y), swapped(state)
