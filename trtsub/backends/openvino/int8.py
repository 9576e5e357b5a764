"""Keeps OpenVINO from the ways in which it gets quantized graphs wrong.

OpenVINO 2026.5 moves scales down a graph and quantizations up it, and gets many cases wrong: past a
Concat or a pool, with a negative scale, or with one for each row. It moves nothing past a Maximum.
So Maximums that change nothing fence in each layer, together with what it fuses with.

An x86 CPU without VNNI adds pairs of 8-bit products in 16 bits, which saturates unless the weights
fit 7 bits. A fence before a layer with wider weights makes it run in float32.
"""

import math
from typing import Any

import numpy as np

from trtsub.backends.openvino.library import AS_WRITTEN

# OpenVINO 2026.5 fuses small int8 MatMuls into a "snippet" that returns garbage.
FOR_INT8 = AS_WRITTEN | {"SNIPPETS_MODE": "DISABLE"}
# A plan starts with this if it would go wrong on a CPU that saturates.
NEEDS_EXACT_SUMS = b"trtsub: needs exact sums of 8-bit products\n"
_CONVOLUTIONS = "Convolution", "ConvolutionBackpropData", "GroupConvolution"
# The bias, the shortcut and the activation. A fence between these would cost a third of the speed.
_FUSED = "Add", "Add", "Relu"
_PREPARES_A_WEIGHT = "Convert", "Multiply", "Reshape", "Subtract", "Transpose"
# Twice this, times 255, still fits 16 bits.
_LARGEST_SAFE_WEIGHT = 64


def saturates(core: Any, openvino: Any) -> bool:
    """Whether the sums of 8-bit weights do on this CPU. No property tells, so it is tried."""
    ops, size = openvino.opset13, 64
    x = ops.parameter([1, size], np.float32)
    ends = np.float32(0), np.float32(255)
    weights = ops.convert(ops.constant(np.full((size, size), 127, np.int8)), np.float32)
    layer = ops.matmul(
        ops.fake_quantize(x, *ends, *ends, 256), ops.multiply(weights, np.float32(2)), False, False
    )
    compiled = core.compile_model(openvino.Model([layer], [x]), "CPU", FOR_INT8)
    sums = compiled(np.full((1, size), 255, np.float32))[0]
    return not np.allclose(sums, 255 * 127 * 2 * size)


def fold_first_quantizations(model: Any, core: Any, openvino: Any) -> None:
    """Of two quantizations of a constant, it would drop the second."""
    varying = {op.get_name() for op in _varying(model)}
    for op in model.get_ordered_ops():
        is_second = op.get_type_name() == "FakeQuantize" == _stored(op, 0).get_type_name()
        if is_second and op.get_name() not in varying:
            first = core.compile_model(openvino.Model([op.input_value(0)], []), "CPU", FOR_INT8)
            op.input(0).replace_source_output(openvino.op.Constant(first({})[0]).output(0))


def spell_out_clamps(model: Any, ops: Any) -> None:
    """It would clamp the 8-bit values, with each bound rounded to their grid.

    It makes a Clamp of any Maximum and Minimum, so the upper bound becomes a Maximum too.
    """
    for op in _varying(model):
        if op.get_type_name() in ("Clamp", "Minimum") and op.get_element_type().is_real():
            x, *others = op.input_values()
            if op.get_type_name() == "Clamp":
                bounds, dtype = op.get_attributes(), op.get_element_type()
                x = ops.maximum(x, ops.constant(bounds["min"], dtype))
                others = [ops.constant(bounds["max"], dtype)]
            least = ops.negative(ops.maximum(ops.negative(x), ops.negative(others[0])))
            op.output(0).replace(least.output(0))


def fence_layers(model: Any, ops: Any, needs_7_bits: bool) -> bool:
    """Returns whether a layer may have weights of more than 7 bits."""

    def fence(source: Any) -> Any:
        return ops.maximum(source, ops.constant(-math.inf, source.get_element_type())).output(0)

    nodes = _varying(model)
    layers = [op for op in nodes if op.get_type_name() in (*_CONVOLUTIONS, "MatMul")]
    results = {_last_fused(op).output(0) for op in layers}
    quantized = {op.input_value(0) for op in nodes if op.get_type_name() == "FakeQuantize"}
    # A product of two activations would apply a fused quantizer's scales along its last axis.
    varying = {op.get_name() for op in nodes}
    products = {_last_fused(op).output(0) for op in layers if _stored(op, 1).get_name() in varying}
    by_channel = {
        op.input_value(0)
        for op in nodes
        if op.get_type_name() == "FakeQuantize" and math.prod(op.input_value(1).get_shape()) > 1
    }
    for source in results | quantized:
        readers = source.get_target_inputs()
        is_fused = source in results and source in quantized and len(readers) == 1
        is_misplaced = source in products and source in by_channel
        if source.get_element_type().is_real() and (is_misplaced or not is_fused):
            fenced = fence(source)
            for reader in readers:
                # The graph's outputs keep their names.
                if reader.get_node().get_type_name() != "Result":
                    reader.replace_source_output(fenced)
    for op in nodes:
        # It would move a scale past a normalization, as if that had no epsilon.
        if op.get_type_name() in ("GroupNormalization", "MVN"):
            op.input(0).replace_source_output(fence(op.input_value(0)))
    wide = [e for e in layers if e.get_element_type().is_real() and _has_wide_weights(e)]
    for layer in wide if needs_7_bits else ():
        layer.input(0).replace_source_output(fence(layer.input_value(0)))
    return bool(wide)


def _stored(op: Any, position: int) -> Any:
    """What an input is dequantized from."""
    source = op.input_value(position).get_node()
    while source.get_type_name() in _PREPARES_A_WEIGHT:
        source = source.input_value(0).get_node()
    return source


def _has_wide_weights(layer: Any) -> bool:
    source = _stored(layer, 1)
    if source.get_type_name() != "Constant":
        return True
    is_bytes = source.get_element_type().bitwidth == 8
    return bool(is_bytes and np.abs(source.data.astype(np.int16)).max() > _LARGEST_SAFE_WEIGHT)


def _varying(model: Any) -> list[Any]:
    """The ops that depend on an input. A fence would keep a weight from being folded."""
    found = {}
    for op in model.get_ordered_ops():
        sources = (each.get_node().get_name() for each in op.input_values())
        if op.get_type_name() == "Parameter" or any(name in found for name in sources):
            found[op.get_name()] = op
    return list(found.values())


def _last_fused(op: Any) -> Any:
    for kind in _FUSED:
        readers = [each.get_node() for each in op.output(0).get_target_inputs()]
        if len(readers) == 1 and readers[0].get_type_name() == kind:
            op = readers[0]
    return op
