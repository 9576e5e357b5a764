"""Keeps OpenVINO from the rewrites of quantized graphs that change their results.

OpenVINO 2026.5 moves scales down a graph and quantizations up it, and gets many cases wrong: past a
Concat or a pool, with a negative scale, or with one for each row. It moves nothing past a Maximum.
So Maximums that change nothing fence in each layer, together with what it fuses with.
"""

import math
from typing import Any

_CONVOLUTIONS = "Convolution", "ConvolutionBackpropData", "GroupConvolution"
# The bias, the shortcut and the activation. A fence between these would cost a third of the speed.
_FUSED = "Add", "Add", "Relu"


def fence_layers(model: Any, ops: Any) -> None:
    nodes = _varying(model)
    layers = (op for op in nodes if op.get_type_name() in (*_CONVOLUTIONS, "MatMul"))
    results = {_last_fused(op).output(0) for op in layers}
    quantized = {op.input_value(0) for op in nodes if op.get_type_name() == "FakeQuantize"}
    for source in results | quantized:
        readers = source.get_target_inputs()
        is_fused = source in results and source in quantized and len(readers) == 1
        if source.get_element_type().is_real() and not is_fused:
            fence = ops.maximum(source, ops.constant(-math.inf, source.get_element_type()))
            for reader in readers:
                # The graph's outputs keep their names.
                if reader.get_node().get_type_name() != "Result":
                    reader.replace_source_output(fence.output(0))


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
