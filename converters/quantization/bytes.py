"""8-bit tensors inside an engine.

TensorRT takes uint8 only at an engine's edge. So a uint8 tensor has two views: its values as
float32, and its values less 128 as int8. Its writer offers both, its readers take either, and the
uint8 tensor itself survives only where it crosses a cut.
"""

from collections.abc import Sequence

import numpy as np
import onnx_graphsurgeon as gs

from trtsub.converters.base import Converter
from trtsub.converters.surgery import Results, Rewrite
from trtsub.ir.index import Graph, Node

OFFSET = 128


def as_float(graph: Rewrite, tensor: gs.Tensor) -> gs.Tensor:
    if tensor.dtype != np.uint8 or isinstance(tensor, gs.Constant):
        return graph.cast(tensor, np.float32)
    return graph.view(tensor, "float32", graph.cast(tensor, np.float32))


def as_int8(graph: Rewrite, tensor: gs.Tensor) -> gs.Tensor:
    if tensor.dtype != np.uint8:
        return tensor
    if isinstance(tensor, gs.Constant):
        return gs.Constant("constant", (tensor.values ^ np.uint8(OFFSET)).view(np.int8))
    return graph.view(tensor, "int8", _lowered(graph, as_float(graph, tensor)))


def from_float(graph: Rewrite, output: gs.Tensor, values: gs.Tensor) -> gs.Tensor:
    """What replaces `output`, given its values as whole float32 numbers."""
    if output.dtype == np.uint8:
        values = graph.view(output, "float32", graph.op("Identity", values))
        graph.view(output, "int8", _lowered(graph, values))
    return graph.cast(values, output.dtype)


def from_int8(graph: Rewrite, output: gs.Tensor, values: gs.Tensor) -> gs.Tensor:
    if output.dtype != np.uint8:
        return values
    raised = graph.op(
        "Add", graph.cast(graph.view(output, "int8", values), np.float32), np.float32(OFFSET)
    )
    return graph.cast(graph.view(output, "float32", raised), np.uint8)


def _lowered(graph: Rewrite, values: gs.Tensor) -> gs.Tensor:
    return graph.cast(graph.op("Sub", values, np.float32(OFFSET)), np.int8)


class Uint8Cast(Converter):
    """TensorRT casts uint8 only to and from floats, so other casts go by way of float32."""

    ops = ("Cast",)

    def claim(self, node: Node, graph: Graph) -> Sequence[Node] | None:
        names = *node.reads, *node.writes
        touches = any(graph.tensor(name).dtype == "uint8" for name in names)
        return () if touches and not any(map(graph.names.viewed, names)) else None

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        x, y = node.inputs[0], node.outputs[0]
        if x.dtype == np.uint8:
            return from_float(graph, y, as_float(graph, x))
        # Through an integer, so that it truncates and wraps as ONNX Runtime does.
        wide = graph.cast(x, np.int64)
        wrapped = graph.op("Mod", graph.op("Add", graph.op("Mod", wide, 256), 256), 256)
        return from_float(graph, y, graph.cast(wrapped, np.float32))


class ByteMovement(Converter):
    """Ops that only move or choose 8-bit values give the same result in float32."""

    ops = (
        *("Clip", "Concat", "DepthToSpace", "Expand", "Flatten", "Gather", "Identity", "Max"),
        *("MaxPool", "Min", "Pad", "Reshape", "Resize", "Slice", "SpaceToDepth", "Split"),
        *("Shape", "Squeeze", "Tile", "Transpose", "Unsqueeze", "Where"),
    )
    last_resort = True

    def claim(self, node: Node, graph: Graph) -> Sequence[Node] | None:
        blends = node.op == "Resize" and node.attrs.get("mode", "nearest") != "nearest"
        has_bytes = any(graph.tensor(name).dtype in ("int8", "uint8") for name in node.reads)
        # A dilated window may hold nothing but pads, whose value depends on the type.
        dilated = max(node.attrs.get("dilations", [1])) > 1
        return () if has_bytes and not (blends or dilated or node.domain) else None

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        if node.op == "Gather" and isinstance(node.inputs[0], gs.Constant):
            return from_float(graph, node.outputs[0], _look_up(graph, node))
        # The op keeps its attributes, so it keeps its opset.
        graph.opset = graph.source_opset
        inputs = [as_float(graph, each) if _is_bytes(each) else each for each in node.inputs]
        results = graph.node(node.op, *inputs, outputs=len(node.outputs), **node.attrs)
        pairs = zip(node.outputs, results, strict=True)
        return [from_float(graph, old, new) if _is_bytes(old) else new for old, new in pairs]


def _look_up(graph: Rewrite, node: gs.Node) -> gs.Tensor:
    """TensorRT keeps a table in 8 bits only if a DequantizeLinear reads it."""
    table, indices = node.inputs
    real = graph.op("DequantizeLinear", as_int8(graph, table), np.float32(1))
    rows = graph.op("Gather", real, indices, **node.attrs)
    return graph.op("Add", rows, np.float32(OFFSET)) if table.dtype == np.uint8 else rows


def _is_bytes(tensor: gs.Tensor) -> bool:
    return tensor.dtype is not None and tensor.dtype in (np.int8, np.uint8)
