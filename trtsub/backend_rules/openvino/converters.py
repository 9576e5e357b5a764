"""Other spellings of the nodes that OpenVINO gets wrong."""

from collections.abc import Sequence

import numpy as np
import onnx_graphsurgeon as gs

from trtsub.backend_rules.openvino.tellers import reads_a_rounded_value
from trtsub.converters import Converter, Rewrite, optional
from trtsub.converters.base import BaseConverter, Fragment
from trtsub.converters.surgery import Results
from trtsub.ir.index import Graph, Node
from trtsub.values import Array


class UnevenSplit(Converter):
    """OpenVINO's Split fails on a size that `num_outputs` does not divide."""

    ops = ("Split",)

    def claim(self, node: Node, graph: Graph) -> Sequence[Node] | None:
        shape, parts = graph.tensor(node.inputs[0]).shape, node.attrs.get("num_outputs")
        size = shape and shape[node.attrs.get("axis", 0)]
        return () if parts and not (size and size % parts == 0) else None

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        x, axis, parts = node.inputs[0], node.attrs.get("axis", 0), node.attrs["num_outputs"]
        size = graph.op("Gather", graph.op("Shape", x), [axis])
        step = graph.op("Div", graph.op("Add", size, parts - 1), parts)
        ends = [graph.op("Mul", step, n) for n in range(parts + 1)]
        return [graph.op("Slice", x, *ends[n : n + 2], [axis]) for n in range(parts)]


class DftAxis(Converter):
    """It misreads a negative axis, and from opset 20 on it takes axis 1 whatever it is given."""

    ops = ("DFT",)

    def claim(self, node: Node, graph: Graph) -> Sequence[Node] | None:
        if node.opset < 20:
            return () if node.attrs.get("axis", 1) < 0 else None
        return () if not node.input(2) or graph.constant(node.inputs[2]) not in (None, 1) else None

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        graph.opset, attrs = graph.source_opset, dict(node.attrs)
        x = node.inputs[0]
        length, given = (optional(node.inputs, n) for n in range(1, 3))
        axis = attrs.pop("axis", -2) if given is None else given.values.item()
        # A signal with no batch gets one, so that there is an axis 1 to move it to.
        axis, order = axis % graph.rank(x) + 1, list(range(graph.rank(x) + 1))
        order[1], order[axis] = axis, 1
        moved = graph.op("Transpose", graph.op("Unsqueeze", x, [0]), perm=order)
        y = graph.op("DFT", moved, length, None if graph.opset < 20 else 1, **attrs)
        return graph.op("Squeeze", graph.op("Transpose", y, perm=order), [0])


class HalfSpectrum(Converter):
    """Its one-sided DFT gives a result of another rank, so this cuts a whole spectrum."""

    ops = ("DFT",)

    def claim(self, node: Node, graph: Graph) -> Sequence[Node] | None:
        is_forward_half = node.attrs.get("onesided") and not node.attrs.get("inverse")
        has_fixed_axis = not node.input(2) or graph.is_constant(node.inputs[2])
        return () if is_forward_half and has_fixed_axis else None

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        graph.opset, given = graph.source_opset, optional(node.inputs, 2)
        usual = node.attrs.get("axis", 1 if graph.opset < 20 else -2)
        axis = usual if given is None else given.values.item()
        whole = graph.op("DFT", *node.inputs, axis=node.attrs.get("axis"))
        length = graph.op("Gather", graph.op("Shape", whole), [axis])
        end = graph.op("Add", graph.op("Div", length, [2]), [1])
        return graph.op("Slice", whole, [0], end, [axis])


class NonFiniteTest(Converter):
    """In a fused kernel, its tests for NaN and infinity spoil their input for its other readers."""

    ops = "IsInf", "IsNaN"

    def claim(self, node: Node, graph: Graph) -> Sequence[Node] | None:
        is_real = graph.tensor(node.inputs[0]).dtype in ("float16", "float32")
        is_refused = node.op == "IsInf" and reads_a_rounded_value(node, graph)
        return () if is_real and not is_refused else None

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        graph.opset, x = max(graph.source_opset, 11), node.inputs[0]
        if node.op == "IsNaN":
            return graph.op("Not", graph.op("Equal", x, x))
        # Nothing equals NaN, so it stands for an end that is not asked for.
        ends = (
            x.dtype.type(end if node.attrs.get(f"detect_{side}", 1) else np.nan)
            for side, end in (("negative", -np.inf), ("positive", np.inf))
        )
        return graph.op("Or", *(graph.op("Equal", x, end) for end in ends))


class LessForGreater(Converter):
    """In a fused kernel, it takes a NaN for greater than any number. Its Less is right."""

    ops = "Greater", "GreaterOrEqual"

    def claim(self, node: Node, graph: Graph) -> Sequence[Node] | None:
        return () if "float" in graph.tensor(node.inputs[0]).dtype else None

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        graph.opset = graph.source_opset
        return graph.op(node.op.replace("Greater", "Less"), *node.inputs[::-1])


class NormWithoutEpsilon(Converter):
    """Its LpNormalization adds a small number to the norm, which drowns small values."""

    ops = ("LpNormalization",)

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        x, axes = node.inputs[0], [node.attrs.get("axis", -1)]
        norm = graph.op(f"ReduceL{node.attrs.get('p', 2)}", x, axes=axes)
        # A row of zeros stays as it is.
        is_zero = graph.op("Equal", norm, x.dtype.type(0))
        return graph.op("Div", x, graph.op("Where", is_zero, x.dtype.type(1), norm))


class ErfNearZero(Converter):
    """OpenVINO's Erf is off by about 1e-7 everywhere, which is a large share of a small result."""

    ops = ("Erf",)

    def claim(self, node: Node, graph: Graph) -> Sequence[Node] | None:
        is_fp32 = graph.tensor(node.inputs[0]).dtype == "float32"
        # A GELU adds 1 to its Erf, so that error does not matter, and a rewrite would unfuse it.
        return () if is_fp32 and not _is_shifted(node.outputs[0], graph) else None

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        graph.opset, x, number = graph.source_opset, node.inputs[0], np.float32
        # Below 0.03, the first two terms of the series are as exact as float32.
        slope = number(2 / np.sqrt(np.pi))
        bend = graph.op("Mul", graph.op("Mul", x, x), slope / 3)
        series = graph.op("Mul", x, graph.op("Sub", slope, bend))
        is_small = graph.op("Less", graph.op("Abs", x), number(0.03))
        return graph.op("Where", is_small, series, graph.op("Erf", x))


class SqueezeAxes(Converter):
    """Without axes, its Squeeze of a dynamic shape has no rank, and does not build."""

    ops = ("Squeeze",)

    def claim(self, node: Node, graph: Graph) -> Sequence[Node] | None:
        shape, rank = graph.tensor(node.inputs[0]).shape, graph.tensor(node.outputs[0]).rank
        if node.input(1) or "axes" in node.attrs or shape is None or None not in shape:
            return None
        # The result has this rank only if no dynamic size is 1 within the range.
        return () if rank == len(shape) - shape.count(1) else None

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        x = node.inputs[0]
        axes = [axis for axis, size in enumerate(graph.shape(x)) if size == 1]
        return graph.op("Squeeze", x, axes) if axes else x


# The inputs to which any huge number means "no limit".
_LIMITS = {"Loop": (0,), "NonMaxSuppression": (2,), "Slice": (1, 2)}
_INT32 = np.iinfo(np.int32)


class NarrowLimits(BaseConverter):
    """It cuts int64 to 32 bits, so a limit that is never reached becomes int32's largest."""

    ops = "Concat", "Loop", "NonMaxSuppression"

    def claim(self, node: Node, graph: Graph) -> Sequence[Node] | None:
        return () if self._narrowed(node, graph) else None

    def fragment(self, node: Node, claimed: Sequence[Node], graph: Graph) -> Fragment:
        rewrite = Rewrite([node], graph, node.opset)
        results = rewrite.copy_of_node(self._narrowed(node, graph))
        return Fragment(rewrite.export(results), node.opset)

    def _narrowed(self, node: Node, graph: Graph) -> dict[int, Array]:
        """The limits that int32 does not hold, by their positions."""
        return {
            position: np.asarray(narrow)
            for position, name in enumerate(node.inputs)
            if graph.is_constant(name)
            and (value := graph.tensor(name).value) is not None
            and value.dtype == np.int64
            and _is_limit(node, position, graph)
            and ((narrow := value.clip(_INT32.min, _INT32.max)) != value).any()
        }


class NoNegativeCount(Converter):
    """OpenVINO takes a Loop's count of -1 for no limit, where ONNX Runtime takes no iteration."""

    ops = ("Loop",)

    def claim(self, node: Node, graph: Graph) -> Sequence[Node] | None:
        count = graph.constant(node.input(0))
        return None if not node.input(0) or (count is not None and (count >= 0).all()) else ()

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        count = node.inputs[0]
        # Max takes integers only from opset 12.
        return graph.copy_of_node({0: graph.op("Where", graph.op("Less", count, 0), 0, count)})


def _is_shifted(name: str, graph: Graph, peak: float = 1) -> bool:
    """Whether each reader adds a constant of about the tensor's `peak` or more, as a GELU does.

    The tensor may be multiplied by constants first.
    """

    def shifts(reader: Node) -> bool:
        constant = max(abs(graph.scalar(operand) or 0) for operand in reader.inputs)
        if reader.qualified_op == "Mul" and constant:
            return _is_shifted(reader.outputs[0], graph, peak * constant)
        return reader.qualified_op in ("Add", "Sub", "Sum") and constant >= peak / 2

    return name not in graph.outputs and all(map(shifts, graph.readers(name)))


def _is_limit(node: Node, position: int, graph: Graph) -> bool:
    """Whether that input is an upper limit, or is concatenated with others only to form one."""
    if node.op != "Concat":
        return position in _LIMITS.get(node.qualified_op, ())
    joined, readers = node.outputs[0], graph.readers(node.outputs[0])
    return (
        joined not in graph.outputs
        and all(
            _is_limit(each, n, graph)
            for each in readers
            for n, name in enumerate(each.inputs)
            if name == joined
        )
        and not any(each.bodies for each in readers)
    )
