"""Decides which nodes run in 16 bits."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
from onnx import TensorProto, defs

from trtsub.ir.cached_attention import CACHED_ATTENTION
from trtsub.ir.index import Graph, Node, Width
from trtsub.ir.op_facts import QUANTIZERS
from trtsub.ir.opsets import schema_of
from trtsub.ir.tensors import onnx_dtype
from trtsub.options.precision import FP16_MAX
from trtsub.precision.half.lists import ARITHMETIC, MOVEMENT, MixedPrecisionLists
from trtsub.values import Array

# A request may be this many times larger than the samples, or than the made-up requests.
_HEADROOM = 2
_LARGEST = {"float16": FP16_MAX, "bfloat16": float(ml_dtypes.bfloat16(3.38e38))}
# In fp16, a smaller scale would be over 0.4% off, and a larger one overflow on fp8's 448.
_SCALES = 2.0**-17, 2.0**7


@dataclass
class WidthChoice:
    """One walk through a graph, and what it decided."""

    dtype: str
    lists: MixedPrecisionLists
    unsupported_ops: Collection[str]
    # The largest magnitude of each tensor, in the samples or in made-up requests.
    magnitudes: Mapping[str, float]
    # By weight: its largest finite magnitude. Shared between walks, because it takes a full read.
    weight_magnitudes: dict[str, float]
    # The tensors that carry a constant which overflows, such as an additive mask.
    huge_tensors: set[str] = field(default_factory=set)
    # Nodes that stay in fp32, and take the gray nodes after them along.
    is_kept: Callable[[Node], bool] = lambda node: False
    # Nodes that stay in fp32, and have no say in what follows.
    is_passed_over: Callable[[Node], bool] = lambda node: False
    # Whether an activation is quantized in 16 bits only if it comes from a node in 16 bits.
    quantizers_follow: bool = False

    low: set[str] = field(default_factory=set)
    # Those that start low. Each other one is low because one of these is.
    roots: list[str] = field(default_factory=list)
    refused_white_ops: set[str] = field(default_factory=set)
    _low_tensors: set[str] = field(default_factory=set)
    _black_tensors: set[str] = field(default_factory=set)

    def walk(self, graph: Graph) -> None:
        for node in graph.nodes:
            for body in node.bodies.values():
                self.walk(graph.body(body))
            if node.op in QUANTIZERS:
                self._decide_quantizer(node, graph)
            elif not node.bodies and any(graph.tensor(n).dtype == "float32" for n in node.writes):
                self._decide(node, graph)

    def _decide(self, node: Node, graph: Graph) -> None:
        lists, op = self.lists, node.qualified_op
        reads = [node.inputs[n] for n in data_positions(node, graph, self.dtype)]
        follows_low = not self._low_tensors.isdisjoint(reads)
        # Attention over a cache stands for two products, which start low.
        is_asked = op == CACHED_ATTENTION or (node.width is Width.NARROW and follows_low)
        is_root = starts_low(node, graph, lists)
        if (not is_asked and self._is_unsafe(node, graph, reads)) or self.is_kept(node):
            self._black_tensors.update(node.writes)
        elif self.is_passed_over(node) or any(
            graph.producer(n, "DequantizeLinear") and n not in self._low_tensors for n in reads
        ):
            return
        elif not reads or op in self.unsupported_ops:
            if op in lists.white:
                self.refused_white_ops.add(op)
        elif is_root or is_asked or (op in lists.gray and follows_low):
            self.low.add(node.name)
            self._low_tensors.update(node.writes)
            self.roots += [node.name] if is_root else []

    def _is_unsafe(self, node: Node, graph: Graph, reads: list[str]) -> bool:
        lists, op, is_mask = self.lists, node.qualified_op, _is_mask(node, graph)
        is_square = op == "Mul" and len(node.reads) == 1 and op not in lists.white
        is_huge = any(self._is_huge(name, graph) for name in reads) and not is_mask
        if (is_huge and op in MOVEMENT | ARITHMETIC) or self._makes_huge(node, graph):
            self.huge_tensors.update(node.writes)
        return (
            op in lists.black
            or node.width is Width.WIDE
            or is_square
            # An integer layer, as a converter writes it. Its sums need every bit.
            or (op in lists.white and any(n.op == "Round" for n in graph.readers(node.writes[0])))
            or is_huge
            or (overflows(node, self.magnitudes) and not is_mask)
            or any(map(self._vanishes, reads))
            or (op in lists.gray and not self._black_tensors.isdisjoint(reads))
        )

    def _decide_quantizer(self, node: Node, graph: Graph) -> None:
        """A pair has one scale, so both its nodes go the same way. bf16 is too coarse for one."""
        scale, source = graph.constant(node.inputs[1]), node.inputs[0]
        if self.quantizers_follow and not (
            graph.is_constant(source) or source in self._low_tensors
        ):
            return
        if (
            self.dtype == "float16"
            and node.op not in self.unsupported_ops
            and scale is not None
            and scale.dtype == np.float32
            and _SCALES[0] <= np.abs(scale).max(initial=0) <= _SCALES[1]
            and graph.tensor(node.inputs[0]).dtype != "int32"
            and not (self.is_kept(node) or self.is_passed_over(node))
        ):
            self.low.add(node.name)
            self._low_tensors.update(node.writes)

    def _makes_huge(self, node: Node, graph: Graph) -> bool:
        if node.op == "ConstantOfShape":
            fill = np.abs(np.asarray(node.attrs.get("value", 0), np.float64))
            return bool(_LARGEST[self.dtype] < fill.max() < np.inf)
        is_float = graph.tensor(node.input(0)).dtype in ("float32", "float64")
        return node.op in ("Cast", "CastLike") and is_float and self._is_huge(node.inputs[0], graph)

    def _is_huge(self, name: str, graph: Graph) -> bool:
        if not graph.is_constant(name):
            return name in self.huge_tensors
        if name not in self.weight_magnitudes:
            values = np.abs(np.asarray(graph.constant(name)))
            self.weight_magnitudes[name] = float(values.max(initial=0, where=np.isfinite(values)))
        return self.weight_magnitudes[name] > _LARGEST[self.dtype]

    def _vanishes(self, name: str) -> bool:
        """Whether it is a constant, such as an epsilon, that would become all zeros."""
        largest = self.weight_magnitudes.get(name, 0)
        return 0 < largest < 1 and not np.array(largest, self.dtype)


def overflows(node: Node, magnitudes: Mapping[str, float]) -> bool:
    """Whether a request brings one of its tensors near fp16's limit."""
    return is_near_the_limit(max(magnitudes.get(name, 0) for name in (*node.reads, *node.writes)))


def is_near_the_limit(magnitude: float) -> bool:
    return magnitude * _HEADROOM > FP16_MAX


def starts_low(node: Node, graph: Graph, lists: MixedPrecisionLists) -> bool:
    """A white op, or a lookup in a weight table, which has no input to follow."""
    is_lookup = node.op == "Gather" and graph.is_constant(node.inputs[0])
    is_table = is_lookup and "Gather" in lists.gray and not graph.tensor(node.inputs[0]).small
    return is_table or node.qualified_op in lists.white


def data_positions(node: Node, graph: Graph, dtype: str) -> list[int]:
    """The float32 inputs that change type with the node. None, if ONNX does not let it change."""
    if node.op in QUANTIZERS:
        return [n for n in (0, 1) if graph.tensor(node.inputs[n]).dtype == "float32"]
    schema = schema_of(node)
    if schema is None or not schema.inputs:
        return []
    wanted = f"tensor({TensorProto.DataType.Name(onnx_dtype(dtype)).lower()})"

    def formal(position: int) -> defs.OpSchema.FormalParameter:
        return schema.inputs[min(position, len(schema.inputs) - 1)]

    positions = [
        position
        for position, name in enumerate(node.inputs)
        if graph.tensor(name).dtype == "float32"
        and wanted in formal(position).types
        # A Resize's other inputs are coordinates.
        and not (node.op == "Resize" and position)
    ]
    is_typed_by_them = any(formal(n).type_str == schema.outputs[0].type_str for n in positions)
    return positions if is_typed_by_them else []


def _is_mask(node: Node, graph: Graph) -> bool:
    """Where(keep, scores, a very negative constant), read by Softmax alone.

    Clamping that constant is harmless: it is still no larger than any score, and a row that is
    all mask is still uniform.
    """
    if node.op != "Where" or node.outputs[0] in graph.outputs:
        return False
    # After another mask, a score may itself be as low as the clamped constant.
    if any(graph.producer(name, "Add", "Sub", "Where") for name in node.inputs[1:]):
        return False
    fills = [graph.tensor(name).value for name in node.inputs[1:] if graph.is_constant(name)]
    readers = {reader.op for reader in graph.readers(node.outputs[0])}
    return (
        readers == {"Softmax"}
        and len(fills) == 1
        and fills[0] is not None
        and bool((fills[0] < 0).all())
    )


def clamped(values: Array, dtype: str) -> Array:
    largest = _LARGEST[dtype]
    return np.where(np.isfinite(values), values.clip(-largest, largest), values).astype(dtype)
