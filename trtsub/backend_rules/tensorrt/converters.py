"""Other spellings of the nodes that TensorRT's parser refuses or misreads."""

from collections.abc import Mapping, Sequence
from string import ascii_lowercase
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from trtsub.analysis.signs import may_be_negative
from trtsub.converters import Converter, Rewrite, optional
from trtsub.converters.surgery import Results
from trtsub.ir.index import IN_RANGE, Graph, Node


class LoopCondition(Converter):
    """TensorRT-RTX 1.7 cannot parse a Loop that omits its condition."""

    ops = ("Loop",)

    def claim(self, node: Node, graph: Graph) -> Sequence[Node] | None:
        return () if len(node.inputs) > 1 and not node.inputs[1] else None

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        return graph.copy_of_node({1: np.array(True)})


class UpperTriangle(Converter):
    """Without the attribute `upper`, the parser takes the lower triangle. ONNX takes the upper."""

    ops = ("Trilu",)

    def claim(self, node: Node, graph: Graph) -> Sequence[Node] | None:
        return None if node.domain or "upper" in node.attrs else ()

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        return graph.copy_of_node(upper=1)


class SliceAxes(Converter):
    """Without `axes`, the parser wants a start for every axis."""

    ops = ("Slice",)

    def claim(self, node: Node, graph: Graph) -> Sequence[Node] | None:
        starts = graph.tensor(node.input(1))
        is_for_all = starts.size == graph.tensor(node.inputs[0]).rank
        return None if node.input(3) or not starts.dims or is_for_all else ()

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        starts = node.inputs[1]
        return graph.copy_of_node({3: np.arange(graph.fixed(starts, 0), dtype=starts.dtype)})


class LowerCaseEinsum(Converter):
    """The parser takes no capitals."""

    ops = ("Einsum",)

    def claim(self, node: Node, graph: Graph) -> Sequence[Node] | None:
        equation = node.attrs["equation"]
        fits = len(set(filter(str.isalpha, equation))) <= len(ascii_lowercase)
        return () if fits and equation != equation.lower() else None

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        equation = node.attrs["equation"]
        # The letters keep their order, which is that of an implicit output's axes.
        letters = "".join(sorted(set(filter(str.isalpha, equation))))
        renaming = str.maketrans(letters, ascii_lowercase[: len(letters)])
        return graph.copy_of_node(equation=equation.translate(renaming))


class VectorAsRow(Converter):
    """The parser's search for the largest or smallest element needs two dimensions."""

    ops = "ArgMax", "ArgMin", "Hardmax"

    def claim(self, node: Node, graph: Graph) -> Sequence[Node] | None:
        return () if not node.domain and graph.tensor(node.inputs[0]).rank == 1 else None

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        row = graph.op("Unsqueeze", node.inputs[0], [0])
        return graph.op("Squeeze", graph.op(node.op, row, **node.attrs | {"axis": 1}), [0])


class ResizeAsPicture(Converter):
    """TensorRT-RTX 1.7 fails to build a Resize of three dimensions after a recurrent layer."""

    ops = ("Resize",)

    def claim(self, node: Node, graph: Graph) -> Sequence[Node] | None:
        is_cropped = node.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize"
        is_plain = not (node.domain or is_cropped or node.attrs.get("antialias") or node.opset < 11)
        if not is_plain or graph.tensor(node.inputs[0]).rank != 3:
            return None
        return () if any(n.op in ("GRU", "LSTM", "RNN") or n.bodies for n in graph.nodes) else None

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        graph.opset, attrs = graph.source_opset, dict(node.attrs)
        x, roi, scales, sizes = (optional(node.inputs, n) for n in range(4))
        if "axes" in attrs:
            attrs["axes"] = [axis % 3 + 1 for axis in attrs["axes"]]
        elif sizes is None:
            scales = graph.op("Concat", np.ones(1, np.float32), scales, axis=0)
        else:
            sizes = graph.op("Concat", [1], sizes, axis=0)
        # Before opset 13, the axes are an attribute.
        axes = [[0]] if graph.opset >= 13 else []
        old: dict[str, Any] = {} if axes else {"axes": [0]}
        picture = graph.op(
            "Resize", graph.op("Unsqueeze", x, *axes, **old), roi, scales, sizes, **attrs
        )
        return graph.op("Squeeze", picture, *axes, **old)


class StableLogSoftmax(Converter):
    """The parser takes the Log of a Softmax, which is -inf wherever that underflows."""

    ops = ("LogSoftmax",)

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        x, is_old = node.inputs[0], graph.source_opset < 13
        axis = node.attrs.get("axis", 1 if is_old else -1)
        axes = list(range(axis % graph.rank(x), graph.rank(x))) if is_old else [axis]
        shifted = graph.op("Sub", x, graph.op("ReduceMax", x, axes=axes))
        total = graph.op("ReduceSum", graph.op("Exp", shifted), axes)
        return graph.op("Sub", shifted, graph.op("Log", total))


class StableLogSumExp(Converter):
    """TensorRT 10.16 takes the Exp as it is, which overflows."""

    ops = ("ReduceLogSumExp",)
    opset = 18

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        x, attrs = node.inputs[0], dict(node.attrs)
        axes = attrs.pop("axes", None) or optional(node.inputs, 1)
        top = graph.op("ReduceMax", x, axes, **attrs | {"keepdims": 1})
        top = graph.op("Where", graph.op("IsInf", top), x.dtype.type(0), top)
        total = graph.op("ReduceSum", graph.op("Exp", graph.op("Sub", x, top)), axes, **attrs)
        return graph.op("Add", graph.op("Log", total), graph.op("ReduceMax", top, axes, **attrs))


class WrappedIndices(Converter):
    """The parser counts a negative index from the end only along an axis of a fixed size."""

    ops = (
        "Gather",
        "GatherElements",
        "GatherND",
        "Scatter",
        "ScatterElements",
        "ScatterND",
        "OneHot",
    )

    def claim(self, node: Node, graph: Graph) -> Sequence[Node] | None:
        # ONNX Runtime takes them before opset 11 too, where ONNX does not.
        if node.domain or IN_RANGE in node.annotations:
            return None
        data, indices = (graph.tensor(name).shape for name in node.inputs[:2])
        if node.op == "OneHot":
            return () if may_be_negative(node.inputs[0], graph) else None
        axes = _indexed_axes(node.op, node.attrs, indices)
        is_fixed = data is not None and axes and all(data[axis] is not None for axis in axes)
        return () if axes and not is_fixed and may_be_negative(node.inputs[1], graph) else None

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        graph.opset, inputs = max(graph.source_opset, 9), list(node.inputs)
        position = int(node.op != "OneHot")
        indices = graph.cast(inputs[position], np.int64)
        if node.op == "OneHot":
            sizes = graph.op("Reshape", graph.cast(inputs[1], np.int64), [])
        else:
            axes = _indexed_axes(node.op, node.attrs, inputs[1].shape)
            shape = graph.op("Shape", inputs[0])
            sizes = graph.op("Gather", shape, axes if node.op.endswith("ND") else axes[0])
        is_negative = graph.op("Less", indices, 0)
        inputs[position] = graph.op("Where", is_negative, graph.op("Add", indices, sizes), indices)
        return graph.op(node.op, *inputs, **node.attrs)


def _indexed_axes(
    op: str, attrs: Mapping[str, Any], indices: Sequence[int | None] | None
) -> list[int]:
    if not op.endswith("ND"):
        return [attrs.get("axis", 0)]
    first = attrs.get("batch_dims", 0)
    return list(range(first, first + ((indices or [0])[-1] or 0)))
