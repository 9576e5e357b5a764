"""The weights of QMoE. They are stored in int8, and only those of the experts in use are scaled."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from trtsub.analysis.work import EXPERT_WEIGHTS
from trtsub.converters.quantization.nbits import unpacked
from trtsub.converters.surgery import Decline, Rewrite, optional
from trtsub.values import Array

# Positions among the inputs: the tokens with the weights of fc1 and fc2, and the first zero points.
DATA_AND_WEIGHTS, _ZERO_POINTS = (0, 2, 5), 11
_Shape = Sequence[int | None] | None


def is_laid_out_for_cuda(attrs: Mapping[str, Any], x: _Shape, fc1: _Shape, fc2: _Shape) -> bool:
    """onnxruntime-genai does not mark such weights. They have their two last axes swapped."""
    if attrs.get("weights_prepacked", -1) != -1 or attrs.get("quant_type", "int") != "int":
        return attrs.get("weights_prepacked") == 1
    if not (x and fc1 and fc2 and x[-1] and fc1[-1]):
        return False
    return fc2[1] != x[-1] or fc1[-1] * 8 != x[-1] * _bits(attrs, 0)


def chosen_weights(graph: Rewrite, node: gs.Node, layer: int, experts: gs.Tensor) -> gs.Tensor:
    """As [experts, outputs, inputs], in floats. `layer` counts from 0."""
    position, bits, op = EXPERT_WEIGHTS["QMoE"][layer], _bits(node.attrs, layer), graph.op
    packed, scales = node.inputs[position : position + 2]
    zero_points, dtype = optional(node.inputs, _ZERO_POINTS + layer), node.inputs[0].dtype
    if node.attrs.get("quant_type", "int") != "int" or bits not in (2, 4, 8):
        raise Decline("it covers integers of 2, 4 and 8 bits")
    if is_laid_out_for_cuda(node.attrs, *(node.inputs[n].shape for n in DATA_AND_WEIGHTS)):
        raise Decline(
            "its weights are shuffled for ONNX Runtime's CUDA kernel. Export the model for another "
            "provider, or with qmoe_weights_prepacked=0"
        )
    if not all(e is None or isinstance(e, gs.Constant) for e in (packed, scales, zero_points)):
        raise Decline("its weights are not constants")
    count, rows = packed.values.shape[:2]
    factors = scales.values.astype(dtype).reshape(count, rows, -1, 1)
    steps, blocks = unpacked(packed.values, count, bits).reshape(count, rows, -1), factors.shape[2]

    def real(values: Array) -> gs.Tensor:
        # TensorRT lets nothing else read an int8 constant.
        whole = op("DequantizeLinear", values, np.float32(1), np.int8(0))
        return graph.cast(graph.rows_in_range(whole, experts), dtype)

    weights = real(steps.reshape(count, rows, blocks, -1))
    if zero_points is not None:
        zeros = unpacked(
            zero_points.values, count * rows if scales.values.ndim == 3 else count, bits
        )
        used = zeros[:, : blocks if scales.values.ndim == 3 else rows]
        weights = op("Sub", weights, real(used.reshape(factors.shape)))
    weights = op("Mul", weights, graph.rows_in_range(gs.Constant("scales", factors), experts))
    return op("Reshape", weights, [0, *steps.shape[1:]])


def _bits(attrs: Mapping[str, Any], layer: int) -> int:
    return int(attrs.get(f"fc{layer + 1}_expert_weight_bits", attrs.get("expert_weight_bits", 4)))
