"""What OpenVINO is known to accept, and then compute wrongly."""

import numpy as np
from onnx import helper

from trtsub.converters.vision.uneven_resize import may_keep_its_size, misread_axes
from trtsub.ir.index import Graph, Node
from trtsub.ir.op_facts import COPY_FIRST_INPUT
from trtsub.ir.opsets import schema_of
from trtsub.tellers.base import Teller, Verdict

# Found on OpenVINO 2026.5, most of them by running ONNX's node tests.
# For an op: the attributes and inputs that it gets wrong. Empty means any use.
_MISREAD = {
    "Attention": ("left_window_size", "right_window_size"),
    "BitShift": (),
    # An index out of range leaves its row unwritten, where zeros are due.
    "com.microsoft::GatherBlockQuantized": (),
    "com.microsoft::GroupQueryAttention": (),
    "DFT": ("onesided",),
    "LSTM": ("P",),
    # It puts the weight's scales on the input channels.
    "QLinearConv": (),
    # They do not round their results to the nearest step.
    "com.microsoft::QLinearAdd": (),
    "com.microsoft::QLinearMul": (),
    "Resize": ("antialias", "exclude_outside", "keep_aspect_ratio_policy"),
    "RoiAlign": ("mode",),
    "RotaryEmbedding": (),
    "SpaceToDepth": ("mode",),
    "Unique": ("sorted",),
}
# Arithmetic on sizes is short. The limit keeps marking linear.
_LONGEST_SEARCH = 200


class MisreadingTeller(Teller):
    def tell(self, node: Node, graph: Graph) -> Verdict:
        if node.op == "QuantizeLinear" and _scales_an_inner_axis(node, graph):
            return Verdict.refuse(
                "openvino misplaces scales that lie along an axis after the second"
            )
        if node.op == "DequantizeLinear" and _misses_its_zero(node, graph):
            return Verdict.refuse("openvino does not give 0 for the zero points along an axis")
        if node.op == "DFT" and node.input(2) and not graph.is_constant(node.inputs[2]):
            return Verdict.refuse("openvino ignores a DFT's axis if it is computed")
        if misread_axes(node, graph, may_keep_its_size):
            return Verdict.refuse("openvino ignores a scale that leaves a size as it is")
        if node.op in ("Cast", "IsInf") and reads_a_rounded_value(node, graph):
            return Verdict.refuse(
                "inside an engine, openvino skips the rounding of a Cast to 16 bits"
            )
        if node.qualified_op in ("GRU", "LSTM", "RNN") and _has_ragged_rows(node, graph):
            return Verdict.refuse("openvino ignores sequence_lens unless the model fixes its sizes")
        features = _MISREAD.get(node.qualified_op)
        if features == ():
            return Verdict.refuse(f"openvino gives wrong results for {node.op}")
        if features and (used := sorted(_features_in_use(node).intersection(features))):
            return Verdict.refuse(
                f"openvino gives wrong results for {node.op} with '{used[0]}' set"
            )
        return Verdict.accept()


def _features_in_use(node: Node) -> set[str]:
    """The inputs that it is given, and the attributes that differ from their defaults."""
    schema = schema_of(node)
    if schema is None:
        return set()
    defaults = {
        name: helper.get_attribute_value(each.default_value)
        for name, each in schema.attributes.items()
        if each.default_value.type
    }
    given = {formal.name for formal, name in zip(schema.inputs, node.inputs, strict=False) if name}
    return given | {
        each.name
        for each in node.proto.attribute
        if helper.get_attribute_value(each) != defaults.get(each.name)
    }


def _has_ragged_rows(recurrent: Node, graph: Graph) -> bool:
    """Lengths that come from a shape are left to the check, since they are the same in all rows."""
    lengths, is_fixed = recurrent.input(4), graph.tensor(recurrent.inputs[0]).sized
    return bool(lengths) and not is_fixed and not _is_a_size(lengths, graph)


def reads_a_rounded_value(node: Node, graph: Graph) -> bool:
    name, narrow = node.inputs[0], ("bfloat16", "float16")
    if graph.tensor(name).dtype not in narrow or graph.tensor(node.outputs[0]).dtype in narrow:
        return False
    while earlier := graph.producer(name, *COPY_FIRST_INPUT):
        name = earlier.inputs[0]
    cast = graph.producer(name, "Cast")
    return cast is not None and graph.tensor(cast.inputs[0]).dtype not in (*narrow, "bool")


def _scales_an_inner_axis(quantizer: Node, graph: Graph) -> bool:
    """Whether its scale varies along an axis after the batch and the channels."""
    data, scale = (graph.tensor(name) for name in quantizer.inputs[:2])
    if scale.shape in ((), (1,)) or quantizer.attrs.get("block_size"):
        return False
    axis = quantizer.attrs.get("axis", 1)
    return bool((axis % data.rank if data.rank else axis) not in (0, 1))


def _misses_its_zero(dequantizer: Node, graph: Graph) -> bool:
    """It scales the values and their zero points apart, unless it has quantized them itself."""
    stored, zero = dequantizer.inputs[0], dequantizer.input(2)
    if not zero or graph.is_constant(stored) or graph.tensor(zero).shape in ((), (1,)):
        return False
    if dequantizer.attrs.get("block_size"):
        return False
    quantizer = graph.producer(stored, "QuantizeLinear")
    if quantizer and not _scales_an_inner_axis(quantizer, graph):
        return False
    return graph.is_constant(zero) and bool(np.any(graph.constant(zero)))


class NarrowIntegerTeller(Teller):
    """It holds int64 in 32 bits, divides integers as floats, and saturates 8-bit sums."""

    def tell(self, node: Node, graph: Graph) -> Verdict:
        op, dtype = node.qualified_op, graph.tensor(node.input(0)).dtype
        if op in ("Add", "Mul", "Sub") and dtype in ("int8", "uint8"):
            return Verdict.refuse(f"openvino saturates {dtype}, where ONNX Runtime wraps")
        if (
            op in ("Div", "Mod")
            and dtype in ("int32", "int64")
            and not _is_a_size(node.inputs[0], graph)
        ):
            return Verdict.refuse("openvino divides integers as floats, inexactly past 2^24")
        # To Slice, Clip and Min or Max, a huge bound means no bound, and saturating it is right.
        for name in () if op in ("Clip", "Max", "Min", "Slice") else node.inputs:
            if graph.is_constant(name) and graph.tensor(name).dtype == "int64":
                value = graph.constant(name)
                if value is not None and (value.astype(np.int32) != value).any():
                    return Verdict.refuse(f"openvino would cut '{name}' to 32 bits")
        return Verdict.accept()


def _is_a_size(name: str, graph: Graph) -> bool:
    """Whether the tensor comes from shapes and constants alone."""
    pending, seen = [name], set[str]()
    while pending and len(seen) < _LONGEST_SEARCH:
        name = pending.pop()
        if name in seen or graph.is_constant(name):
            continue
        seen.add(name)
        producer = graph.producer(name)
        if producer is None:
            return False
        pending += () if producer.op in ("Shape", "Size") else producer.reads
    return not pending
