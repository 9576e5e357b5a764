"""ONNX Runtime's LinearAttention, and the gates and the norm that hybrid decoders put around it."""

import numpy as np
import onnx_graphsurgeon as gs

from trtsub.converters.base import Converter
from trtsub.converters.contrib.activations import silu
from trtsub.converters.contrib.norms import rms_norm
from trtsub.converters.surgery import Decline, Results, Rewrite, optional


class LinearAttention(Converter):
    """ONNX Runtime's LinearAttention, as ONNX's op of that name."""

    ops = ("com.microsoft::LinearAttention",)
    opset = 27

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        attrs, (q, k, v) = dict(node.attrs), node.inputs[:3]
        if attrs.pop("state_window", 0):
            raise Decline("it does not cover a window of states")
        heads, depth = attrs["kv_num_heads"], graph.fixed(q, 2) // attrs["q_num_heads"]

        def repeated(x: gs.Tensor) -> gs.Tensor:
            """ONNX's op has no fewer heads of queries or keys than of values."""
            count = graph.fixed(x, 2) // depth
            if count >= heads:
                return x
            by_head = graph.op("Reshape", x, [0, 0, count, 1, depth])
            copies = graph.op("Expand", by_head, [heads // count, 1])
            return graph.op("Reshape", copies, [0, 0, heads * depth])

        attrs["q_num_heads"] = max(attrs["q_num_heads"], heads)
        rule, (state, decay, beta) = (
            attrs.get("update_rule", "gated_delta"),
            (optional(node.inputs, n) for n in (3, 4, 5)),
        )
        gates = decay if "gated" in rule else None, beta if "delta" in rule else None
        inputs = repeated(q), repeated(k), v, state, *gates
        return graph.node("LinearAttention", *inputs, outputs=2, **attrs)


class Gates(Converter):
    """ONNX Runtime's GatedAdd, GatedRMSNorm and LinearAttentionGate, as plain ops."""

    ops = tuple(
        f"com.microsoft::{op}" for op in ("GatedAdd", "GatedRMSNorm", "LinearAttentionGate")
    )

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        op, x = graph.op, node.inputs[0]
        if node.op == "GatedAdd":
            if optional(node.inputs, 3) is not None:
                raise Decline("it does not cover a gate with weights of its own")
            return op("Add", x, op("Mul", *node.inputs[1:3]))
        if node.op == "LinearAttentionGate":
            # The recurrence raises e to the decay, which magnifies its rounding.
            with graph.in_fp32():
                rate = op("Softplus", op("Add", graph.cast(x, np.float32), node.inputs[1]))
                decay = op("Mul", rate, node.inputs[2])
            beta = optional(node.inputs, 3)
            return graph.cast(decay, x.dtype), None if beta is None else op("Sigmoid", beta)
        (scale, gate), kind = node.inputs[1:], node.attrs.get("activation", "silu")
        if kind not in ("sigmoid", "silu", "swish"):
            raise Decline(f"it does not cover the activation {kind}")
        leading, width, depth = [0] * (graph.rank(x) - 1), graph.fixed(x, -1), graph.fixed(scale, 0)
        by_head = op("Reshape", x, [*leading, width // depth, depth])
        normal, _ = rms_norm(graph, by_head, scale, [-1], node.attrs.get("epsilon", 1e-5))
        factor = op("Sigmoid", gate) if kind == "sigmoid" else silu(graph, gate)
        return op("Mul", op("Reshape", normal, [*leading, width]), factor)
