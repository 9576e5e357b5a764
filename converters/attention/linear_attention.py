"""LinearAttention, and ONNX Runtime's gates and norm that hybrid decoders put around it."""

import math

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from trtsub.converters.base import Converter
from trtsub.converters.contrib.activations import silu
from trtsub.converters.contrib.norms import rms_norm
from trtsub.converters.surgery import Decline, Results, Rewrite, optional


class LinearAttention(Converter):
    """ONNX's LinearAttention and ONNX Runtime's, as a Scan over the tokens, in float32.

    TensorRT-RTX 1.7 takes the products of ONNX's own definition for an attention, and fails on
    them in fp16. So these are sums.
    """

    ops = "LinearAttention", "com.microsoft::LinearAttention"

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        attrs, op, (q, k, v) = node.attrs, graph.op, node.inputs[:3]
        past, decay, beta = (optional(node.inputs, n) for n in (3, 4, 5))
        rule, heads = attrs.get("update_rule", "gated_delta"), attrs["kv_num_heads"]
        if attrs.get("state_window"):
            raise Decline("it does not cover a window of states")
        if rule not in ("delta", "gated", "gated_delta", "linear"):
            raise Decline(f"it does not cover the rule {rule}")
        depth, width = graph.fixed(q, 2) // attrs["q_num_heads"], graph.fixed(v, 2) // heads
        group = max(1, attrs["q_num_heads"] // heads)

        def by_token(x: gs.Tensor | None, *sizes: int) -> gs.Tensor:
            """As [tokens, batch, heads, *sizes]. Fewer heads are repeated."""
            if x is None:
                raise Decline(f"the rule {rule} lacks a gate")
            count = graph.fixed(x, 2) // math.prod(sizes)
            x = op("Transpose", graph.cast(x, np.float32), perm=[1, 0, 2])
            if 1 < count < heads:
                x = op("Expand", op("Reshape", x, [0, 0, count, 1, -1]), [heads // count, 1])
            return op("Reshape", x, [0, 0, heads if count > 1 else 1, *sizes])

        with graph.in_fp32():
            scale = np.float32(attrs.get("scale") or depth**-0.5)
            scanned = {"q": op("Mul", by_token(q, group, depth, 1), scale)}
            scanned |= {"k": by_token(k, depth, 1), "v": by_token(v, 1, width)}
            if "gated" in rule:
                is_by_key = decay is not None and graph.fixed(decay, 2) > heads
                scanned["kept"] = op("Exp", by_token(decay, depth if is_by_key else 1, 1))
            if "delta" in rule:
                scanned["beta"] = by_token(beta, 1, 1)
            if past is None:
                shape = op("Concat", op("Shape", q, end=1), [heads, depth, width], axis=0)
                start = op("Expand", np.float32(0), shape)
            else:
                start = graph.cast(past, np.float32)
            body = {"body": _one_token(list(scanned)), "num_scan_inputs": len(scanned)}
            state, y = graph.node("Scan", start, *scanned.values(), outputs=2, **body)
        # Sizes are not followed through a Scan, so these are the queries'.
        shape = op("Concat", op("Shape", q, end=2), [heads * group * width], axis=0)
        y = op("Reshape", op("Transpose", y, perm=[1, 0, 2, 3, 4]), shape)
        return graph.cast(y, q.dtype), graph.cast(state, (q if past is None else past).dtype)


def _one_token(names: list[str]) -> onnx.GraphProto:
    """The state S is [batch, heads, depth of the keys, depth of the values].

    S decays by `kept`. Then it gains the outer product of k and v, or of k and beta * (v - k S).
    The result is q S.
    """
    inputs = ", ".join(f"float[?,?,?,?{',?' * (name == 'q')}] {name}" for name in names)
    decayed = "old = Mul(state, kept)" if "kept" in names else "old = Identity(state)"
    corrected = """by_key = Mul(old, k)  recalled = ReduceSum(by_key, key_axis)
        surprise = Sub(v, recalled)  written = Mul(surprise, beta)"""
    return onnx.parser.parse_graph(
        f"""token (float[?,?,?,?] state, {inputs}) => (float[?,?,?,?] new, float[?,?,?,?] y) {{
            key_axis = Constant<value_ints = [2]>()  key_axis_of_q = Constant<value_ints = [3]>()
            {decayed}  {corrected if "beta" in names else "written = Identity(v)"}
            outer = Mul(k, written)  new = Add(old, outer)  shared = Unsqueeze(new, key_axis)
            by_query = Mul(shared, q)  y = ReduceSum<keepdims = 0>(by_query, key_axis_of_q) }}"""
    )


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
