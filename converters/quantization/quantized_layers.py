"""The recurrent and attention layers that ONNX Runtime's quantize_dynamic writes."""

from collections.abc import Sequence

import numpy as np
import onnx_graphsurgeon as gs

from trtsub.converters.base import Converter
from trtsub.converters.quantization.dynamic_quantization import STAYS_IN_FLOAT
from trtsub.converters.surgery import Decline, Results, Rewrite, optional
from trtsub.ir.index import Graph, Node


class DynamicLstm(Converter):
    """DynamicQuantizeLSTM, as an LSTM with the same weights in float32."""

    ops = ("com.microsoft::DynamicQuantizeLSTM",)
    inexact = STAYS_IN_FLOAT

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        given, weights = [optional(node.inputs, n) for n in range(8)], []
        for positions in (1, 8, 9), (2, 10, 11):
            if not all(isinstance(node.inputs[n], gs.Constant) for n in positions):
                raise Decline("its weights are not constants")
            steps, scale, zero = (node.inputs[n].values.astype(np.float32) for n in positions)
            scale, zero = (each.reshape(len(steps), 1, -1) for each in (scale, zero))
            weights.append(((steps - zero) * scale).swapaxes(1, 2))
        return graph.node("LSTM", given[0], *weights, *given[3:], outputs=3, **node.attrs)


class DynamicAttention(Converter):
    """QAttention after a DynamicQuantizeLinear, as ONNX Runtime's Attention with int8 weights."""

    ops = ("com.microsoft::QAttention",)
    inexact = STAYS_IN_FLOAT

    def claim(self, node: Node, graph: Graph) -> Sequence[Node] | None:
        quantizer = graph.producer(node.inputs[0], "DynamicQuantizeLinear")
        is_its_own = quantizer and quantizer.outputs[1:] == (node.input(3), node.input(6))
        return [quantizer] if quantizer and is_its_own else None

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        _, stored, bias, _, scale, mask, _, zero, past = (
            optional(node.inputs, n) for n in range(9)
        )
        weights = graph.op("DequantizeLinear", stored, scale, zero, axis=1)
        inputs = graph.nodes[0].inputs[0], weights, bias, mask, past
        count = 1 + (optional(node.outputs, 1) is not None)
        return graph.node("com.microsoft::Attention", *inputs, outputs=count, **node.attrs)
