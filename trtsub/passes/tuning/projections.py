"""Packs the projections of queries, keys and values into one product.

TensorRT-RTX 1.7 merges the three products by itself, but then adds each bias and moves each result
in a kernel of its own. It also takes apart a packed product that is split on its last axis. So the
result is transposed whole, and split by heads, which makes one kernel of all the moves.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from trtsub.ir.index import Graph, Node
from trtsub.passes.tuning.editor import Editor
from trtsub.passes.tuning.heads import Part, heads_of
from trtsub.values import Array

_PER_COLUMN_OPSET = 13
_ONE_LAYER = 3
# Annotates a product whose result attention reads where it is, so that packing would add a copy.
READ_IN_PLACE = "trtsub.read_in_place"


@dataclass(frozen=True)
class _Weight:
    """A matrix with a column for each output. With a `scale`, it is quantized."""

    values: Array
    # One for each column, or for each block of rows in each column.
    scale: Array | None

    @property
    def kind(self) -> tuple[object, ...]:
        """Weights of one kind can stand side by side."""
        return self.values.dtype, self.scale is None or self.scale.shape[:-1]


@dataclass(frozen=True)
class Projection:
    """A product with constant weights, its bias, and the heads that its result is split into."""

    product: Node
    add: Node | None
    weight: _Weight
    bias: Array
    parts: Sequence[Part]


def packed_projections(editor: Editor) -> None:
    """Makes one product of the queries, keys and values, and one kernel of their moves."""
    groups = defaultdict(list)
    for node in editor.graph.nodes:
        if READ_IN_PLACE not in node.annotations and (found := projection(editor, node)):
            depth = found.parts[0].heads.shape[1]
            groups[node.inputs[0], found.weight.kind, depth].append(found)
    for (x, _, depth), group in groups.items():
        parts = [part for each in group for part in each.parts]
        if len(parts) > 1:
            _split(editor, _packed(editor, x, group), parts, depth)


def _packed(editor: Editor, x: str, group: Sequence[Projection]) -> str:
    def joined(arrays: Sequence[Array]) -> Array:
        pairs = zip(arrays, group, strict=True)
        return np.concatenate(
            [array[..., part.heads.ravel()] for array, each in pairs for part in each.parts], -1
        )

    parts = [part for each in group for part in each.parts]
    # Folded into the weights, a factor costs no kernel.
    factors = np.concatenate(
        [np.full(part.heads.size, part.factor if is_foldable(part) else 1) for part in parts]
    )

    def scaled(array: Array) -> Array:
        return np.asarray(array * factors, array.dtype)

    patch = editor.instead_of(*(each.product for each in group))
    values = joined([each.weight.values for each in group])
    if scales := [each.weight.scale for each in group if each.weight.scale is not None]:
        scale, source = scaled(joined(scales)), editor.graph.producer(group[0].product.inputs[1])
        opset = max(source.opset if source else 0, _PER_COLUMN_OPSET)
        dequantize = partial(replace(patch, opset=opset).op, "DequantizeLinear", values, scale)
        if scale.ndim == 1:
            weight = dequantize(np.zeros(scale.shape, values.dtype), axis=1)
        else:
            weight = dequantize(axis=0, block_size=len(values) // len(scale))
        product = patch.op("MatMul", x, weight)
    else:
        product = patch.op("MatMul", x, scaled(values))
    if adds := [each.add for each in group if each.add]:
        bias = scaled(joined([each.bias for each in group]))
        return editor.instead_of(*adds).op("Add", product, bias)
    return product


def is_foldable(part: Part) -> bool:
    """A factor near 1 keeps weights within fp16's range, and a quantizer's scale positive."""
    return part.factor is not None and bool(1 / 16 <= part.factor <= 16)


def _split(editor: Editor, packed: str, parts: Sequence[Part], depth: int) -> None:
    patch = editor.instead_of(*(node for part in parts for node in part.nodes))
    leading, counts = len(parts[0].token_axes), [len(part.heads) for part in parts]
    heads = patch.op("Reshape", packed, [*[0] * leading, sum(counts), depth])
    # More parts are for several layers, whose moves would not share a kernel anyway.
    axis = leading - 1 if len(parts) <= _ONE_LAYER else leading
    swap = [*range(leading + 2)]
    swap[axis], swap[leading] = leading, axis
    pieces = patch.split(patch.op("Transpose", heads, perm=swap), counts, axis)
    for part, piece in zip(parts, pieces, strict=True):
        piece = patch.op("Transpose", piece, perm=swap)
        if part.factor is not None and not is_foldable(part):
            piece = patch.op("Mul", piece, part.factor)
        if part.is_unproven:
            last = part.nodes[-1]
            patch.op("Reshape", piece, last.inputs[1], into=part.name, **last.attrs)
        else:
            order = np.argsort([*part.token_axes, *part.head_axes]).tolist()
            patch.op("Transpose", piece, into=part.name, perm=order)


def projection(editor: Editor, node: Node) -> Projection | None:
    graph = editor.graph
    weight = _weight(graph, node.inputs[1]) if node.qualified_op == "MatMul" else None
    if weight is None:
        return None
    width, add = weight.values.shape[1], editor.only_reader(node.outputs[0], "Add")
    zeros = np.zeros(width, graph.tensor(node.outputs[0]).dtype)
    bias = graph.constant(add.inputs[add.inputs[0] == node.outputs[0]]) if add else zeros
    if bias is None or bias.shape != (width,):
        return None
    parts = heads_of(editor, (add or node).outputs[0], width)
    nodes = (node, add or node, *(each for part in parts for each in part.nodes))
    if len({part.heads.shape[1] for part in parts}) != 1 or any(map(editor.is_pinned, nodes)):
        return None
    return Projection(node, add, weight, bias, parts)


def _weight(graph: Graph, name: str) -> _Weight | None:
    if graph.tensor(name).rank != 2:
        return None
    if (values := graph.constant(name)) is not None:
        return _Weight(values, None)
    source = graph.producer(name, "DequantizeLinear", "Transpose")
    values = None if source is None else graph.constant(source.inputs[0])
    if source is None or values is None:
        return None
    if source.op == "Transpose":
        return _Weight(values.transpose(source.attrs.get("perm")), None)
    scale, zero = graph.constant(source.inputs[1]), graph.constant(source.input(2))
    if scale is None or (source.input(2) and (zero is None or zero.any())):
        return None
    if block := source.attrs.get("block_size"):
        is_whole = source.attrs.get("axis", 1) % 2 == 0 and len(scale) * block == len(values)
        return _Weight(values, scale) if is_whole else None
    is_per_column = scale.size == 1 or source.attrs.get("axis", 1) % 2 == 1
    return _Weight(values, np.broadcast_to(scale, values.shape[1:])) if is_per_column else None
