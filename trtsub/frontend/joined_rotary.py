"""Makes a model with two rotary tables in one choose between them, as its provider would.

For TensorRT-RTX, onnxruntime-genai's builder appends Phi-3's table for long sequences to the one
for short ones. It names the first row of the second only in a provider option. Once a sequence has
more tokens than that, the provider adds that row to every position. Without the option, the model
would go on counting into the second table, and get the angles of its first positions again.
"""

import numpy as np
import onnx

from trtsub.ir.index import Graph, Node
from trtsub.ir.patch import Patch

JOINED_TABLES = (
    "The model's rotary table is two tables in one. A sequence that is longer than the first gets "
    "the second, as on the TensorRT-RTX provider. ONNX Runtime's CPU provider differs there."
)
# Positions among GroupQueryAttention's inputs.
_SEQLENS, _TOTAL, _SINES, _POSITIONS = 5, 6, 8, 9


def with_chosen_rotary_tables(model: onnx.ModelProto, graph: Graph) -> onnx.ModelProto | None:
    """The model with positions for each GroupQueryAttention. None if it has no such table."""
    layers = [
        node
        for node in graph.nodes
        if node.qualified_op == "com.microsoft::GroupQueryAttention"
        and node.attrs.get("do_rotary") == 1
        and not node.input(_POSITIONS)
    ]
    offsets = {name: _second_table(name, graph) for name in {e.input(_SINES) for e in layers}}
    if not any(offsets.values()):
        return None
    model = onnx.ModelProto.FromString(model.SerializeToString())
    by_result = {node.outputs[0]: node for node in layers if offsets[node.input(_SINES)]}
    patch = Patch(graph.overlay(), graph.opsets[""], ("trtsub", "rotary"))
    positions, protos = dict[tuple[str, ...], str](), list[onnx.NodeProto]()
    for proto in model.graph.node:
        if layer := by_result.get(proto.output[0]):
            key = layer.inputs[_SEQLENS], layer.inputs[_TOTAL], layer.inputs[_SINES]
            if key not in positions:
                patch.nodes = []
                positions[key] = _positions(patch, layer, offsets[layer.inputs[_SINES]])
                protos += (each.proto for each in patch.nodes)
            proto.input[:] = [
                *map(layer.input, range(_POSITIONS)),
                positions[key],
                *proto.input[_POSITIONS + 1 :],
            ]
        protos.append(proto)
    constants = [
        e for name, e in patch.graph.initializers.items() if name not in graph.initializers
    ]
    del model.graph.node[:]
    model.graph.node.extend(protos)
    model.graph.initializer.extend(constants)
    return model


def _second_table(sines: str, graph: Graph) -> int:
    """The row at which the positions start from 0 again, where every sine is 0. Else 0."""
    table = graph.constant(sines)
    starts = [] if table is None or table.ndim != 2 else np.flatnonzero(~table.any(1)).tolist()
    return int(starts[1]) if len(starts) == 2 and starts[0] == 0 and starts[1] > 1 else 0


def _positions(patch: Patch, layer: Node, offset: int) -> str:
    """As [batch, new tokens]."""
    op, zero, one = patch.op, np.array(0), np.array(1)
    new = op("Gather", op("Shape", layer.inputs[0], dtype="int64"), one)
    total = op("Reshape", patch.cast(layer.inputs[_TOTAL], "int64"), np.array([], np.int64))
    lengths = op("Add", op("Reshape", patch.cast(layer.inputs[_SEQLENS], "int64"), [-1, 1]), one)
    # A first prompt starts at 0, however it is padded.
    is_first = op("Equal", total, new, dtype="bool")
    earlier = op("Where", is_first, zero, op("Sub", lengths, new), dtype="int64")
    is_long = op("Greater", total, np.array(offset), dtype="bool")
    shift = op("Where", is_long, np.array(offset), zero, dtype="int64")
    return op("Add", op("Add", earlier, shift), op("Range", zero, new, one))
