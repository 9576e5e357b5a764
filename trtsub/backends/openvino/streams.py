"""Finds the models whose streams would spoil each other's constants.

What OpenVINO 2026.5 cannot fold, such as a CumSum of a constant, each stream computes at load, in
memory that all streams share. An op that works in place may then be undone, or applied twice.
"""

from typing import Any

from trtsub.backends.openvino.outputs import layer_type

# These prepare a weight, and never write over what they read.
_HARMLESS = "Const", "Convert", "Output", "Reorder", "Reshape", "Transpose"
# The compiled model does not show what is in their bodies.
_WITH_BODIES = "If", "TensorIterator"


def can_share_constants(compiled: Any) -> bool:
    varying = set[str]()
    for op in compiled.get_runtime_model().get_ordered_ops():
        kind, sources = layer_type(op), (each.get_node().get_name() for each in op.input_values())
        if kind in _WITH_BODIES:
            return False
        if kind in ("Input", "MemoryInput") or not varying.isdisjoint(sources):
            varying.add(op.get_name())
        elif kind not in _HARMLESS:
            return False
    return True
