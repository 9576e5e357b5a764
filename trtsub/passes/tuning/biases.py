"""Takes the biases off queries, keys and values, so that attention reads them where they are.

TensorRT-RTX 1.7 fuses attention onto separate products that have no bias. After a product with one,
it first copies the result into another layout, which moves every value twice more.

- The keys' bias adds the same number to each score of a row, which Softmax ignores.
- The weights of a row sum to 1, so the values' bias can be added after attention, in the bias of
  the output projection.
- The queries' bias goes into their weights if a LayerNorm comes before. Otherwise it is added once
  the heads are in place, so that only the queries are copied.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

import numpy as np

from trtsub.ir.index import Node
from trtsub.passes.tuning.attention import AttentionPattern, attentions, is_self_contained
from trtsub.passes.tuning.editor import Editor
from trtsub.passes.tuning.heads import Part, after_its_moves
from trtsub.passes.tuning.projections import READ_IN_PLACE, Projection, is_foldable, projection
from trtsub.values import Array

# The shift that a LayerNorm is given, in units of its gain. A larger one costs its result bits.
_SHIFT = 1 / 16
# A smaller gain moves into the weights, since one over it would drown them.
_LEAST_GAIN = 1 / 16
# A fill at least this low leaves a masked key no weight, however the other scores are shifted.
_HIDES = -1e4


class _Role(Enum):
    QUERIES = auto()
    KEYS = auto()
    VALUES = auto()


@dataclass(frozen=True)
class _Operand:
    """Some columns of a projection, which one product of an attention reads and nothing else."""

    source: Projection
    # As that product reads it.
    part: Part
    role: _Role
    attention: AttentionPattern
    # With a column for each of the part's own.
    weight: Array
    bias: Array


def unbiased_attention(editor: Editor) -> None:
    """With biases, only where the sizes are fixed. Otherwise it would add four kernels a layer."""
    roles: dict[str, tuple[_Role, AttentionPattern]] = {}
    for each in attentions(editor.graph):
        first, last = each.products
        if first.op == last.op == "MatMul":
            pairs = zip((*first.inputs, last.inputs[1]), _Role, strict=True)
            roles |= {name: (role, each) for name, role in pairs}
    groups: dict[str, list[_Operand | None]] = defaultdict(list)
    for node in editor.graph.nodes if roles else ():
        if source := projection(editor, node):
            parts = (after_its_moves(editor, each) for each in source.parts)
            groups[node.inputs[0]] += (
                _operand(editor, source, each, *roles[each.name]) if each.name in roles else None
                for each in parts
            )
    chosen = {
        x: group
        for x, found in groups.items()
        if len(group := list(filter(None, found))) == len(found)
        and (_is_fixed(editor, x) or not any(each.bias.any() for each in group))
    }
    others = (each for x, found in groups.items() if x not in chosen for each in found if each)
    _drop_the_keys_biases(editor, others)
    operands = [each for group in chosen.values() for each in group]
    projections = {each.source.product for found in groups.values() for each in found if each}
    for x, group in chosen.items():
        scaled = [_with_the_scale_folded(each, operands) for each in group]
        plain, folded = _with_the_norm_folded(editor, x, scaled)
        for operand in folded:
            _rewrite(editor, plain, operand, projections)


def _drop_the_keys_biases(editor: Editor, operands: Iterable[_Operand]) -> None:
    """That saves no kernel. But a large bias leaves the keys and scores few bits of their own."""
    biases: dict[tuple[Node, Node], Array] = {}
    for operand in operands:
        source, columns = operand.source, operand.part.heads.ravel()
        is_shared = sum(np.isin(part.heads, columns).any() for part in source.parts) > 1
        is_idle = operand.role is _Role.KEYS and _ignores_a_shift(editor, operand.attention)
        if source.add and is_idle and not is_shared:
            biases.setdefault((source.product, source.add), source.bias.copy())[columns] = 0
    for (product, add), bias in biases.items():
        editor.instead_of(add).op("Add", product.outputs[0], bias, into=add.outputs[0])


def _is_fixed(editor: Editor, name: str) -> bool:
    return all(isinstance(size, int) for size in editor.dims(name) or [None])


def _with_the_scale_folded(operand: _Operand, operands: Sequence[_Operand]) -> _Operand:
    """The queries take the keys' factor too. The two often make a power of two, which is exact."""
    pair = {
        each.role: 1 if each.part.factor is None else each.part.factor
        for each in operands
        if each.attention is operand.attention
    }
    factor = pair[operand.role]
    if operand.role is not _Role.VALUES and {_Role.QUERIES, _Role.KEYS} <= pair.keys():
        factor = factor * pair[_Role.KEYS] if operand.role is _Role.QUERIES else 1
    return replace(operand, weight=operand.weight * factor, bias=operand.bias * factor)


def _operand(
    editor: Editor, source: Projection, part: Part, role: _Role, attention: AttentionPattern
) -> _Operand | None:
    token_axis = part.columns.ndim - (1 if role is _Role.KEYS else 2)
    if (
        source.weight.scale is not None
        or part.is_unproven
        or token_axis not in part.token_axes
        or not (part.factor is None or is_foldable(part))
        or not editor.only_reader(part.name)
        or any(map(editor.is_pinned, attention.products))
    ):
        return None
    weight, bias = (each[..., part.heads.ravel()] for each in (source.weight.values, source.bias))
    return _Operand(source, part, role, attention, weight, bias)


def _with_the_norm_folded(
    editor: Editor, x: str, group: Sequence[_Operand]
) -> tuple[str, Sequence[_Operand]]:
    """Another input for the products, with which the queries need no bias.

    A normalized row sums to 0. With a shift of c times the gain, the row divided by the gain sums
    to c times its length, for every request. So weights can hold a bias, as a multiple of that sum.
    The weights of the keys and values change as little as they can, since many are exact in fp16.
    """
    graph, products = editor.graph, {each.source.product for each in group}
    norm = graph.producer(x, "LayerNormalization")
    if not (norm and any(e.role is _Role.QUERIES and e.bias.any() for e in group)):
        return x, group
    width, gain = len(group[0].weight), graph.constant(norm.inputs[1])
    shift = graph.constant(norm.inputs[2]) if norm.input(2) else np.zeros(width)
    readers = {each for each in graph.readers(x) if each.op != "Shape"}
    if (
        gain is None
        or shift is None
        or not gain.shape == shift.shape == (width,)
        or norm.attrs.get("axis", -1) not in (-1, len(editor.dims(x) or ()) - 1)
        or readers != products
        or x in graph.outputs
        or editor.is_pinned(norm)
    ):
        return x, group

    kept = np.where(np.abs(gain) < _LEAST_GAIN, 1, gain).astype(gain.dtype)

    def folded(operand: _Operand) -> _Operand:
        weight = (gain / kept)[:, None] * operand.weight
        bias = operand.bias + (shift.astype(np.float64) - _SHIFT * gain) @ operand.weight
        if operand.role is not _Role.QUERIES:
            return replace(operand, weight=weight, bias=bias)
        weight = weight + np.outer(1 / kept.astype(np.float64), bias) / (_SHIFT * width)
        return replace(operand, weight=weight, bias=np.zeros_like(bias))

    inputs = norm.inputs[0], kept, np.asarray(_SHIFT * kept, gain.dtype)
    plain = editor.instead_of(norm, opset=norm.opset).op(norm.op, *inputs, **norm.attrs)
    return plain, list(map(folded, group))


def _rewrite(editor: Editor, x: str, operand: _Operand, projections: set[Node]) -> None:
    source, part = operand.source, operand.part
    dtype = source.weight.values.dtype
    y = editor.instead_of(source.product).op(
        "MatMul", x, np.asarray(operand.weight, dtype), annotations={READ_IN_PLACE: "yes"}
    )
    patch, leading = editor.instead_of(*part.nodes), len(part.token_axes)
    heads = patch.op("Reshape", y, [*[0] * leading, *part.heads.shape])
    order = np.argsort([*part.token_axes, *part.head_axes]).tolist()
    bias = np.asarray(operand.bias, dtype).reshape(*[1] * leading, *part.heads.shape)
    bias = bias.transpose(order)
    if (
        not bias.any()
        or (operand.role is _Role.KEYS and _ignores_a_shift(editor, operand.attention))
        or (
            operand.role is _Role.VALUES
            and _move_after(editor, operand.attention, bias, projections)
        )
    ):
        patch.op("Transpose", heads, perm=order, into=part.name)
    else:
        patch.op("Add", patch.op("Transpose", heads, perm=order), bias, into=part.name)


def _ignores_a_shift(editor: Editor, attention: AttentionPattern) -> bool:
    """Whether adding one number to a row of raw scores leaves its weights as they are."""

    def is_linear(node: Node, scores: str) -> bool:
        others = [editor.graph.scalar(name) for name in node.inputs if name != scores]
        if node.op == "Where":
            return (others[-1] or 0) <= _HIDES
        if node.op in ("Div", "Mul"):
            return node.inputs[0] == scores and bool(others) and others[0] is not None
        return node.op in ("Add", "Cast", "Identity") and node.inputs.count(scores) == 1

    return is_self_contained(editor, attention) and all(is_linear(*e) for e in attention.steps)


def _move_after(
    editor: Editor, attention: AttentionPattern, bias: Array, projections: set[Node]
) -> bool:
    """Adds the values' bias after the output projection. Returns whether it could.

    It cannot if that is among the `projections` of another attention, whose biases are read.
    """
    graph, last = editor.graph, attention.products[1]
    # A guard or a mask after the Softmax can give a row whose weights do not sum to 1.
    if last.inputs[0] != attention.softmax.outputs[0] or not is_self_contained(editor, attention):
        return False
    name = last.outputs[0]
    if len(editor.dims(name) or ()) != bias.ndim:
        return False
    while (move := editor.only_reader(name, "Transpose")) and "perm" in move.attrs:
        name, bias = move.outputs[0], bias.transpose(move.attrs["perm"])
    merge = editor.only_reader(name, "Reshape")
    product = merge and editor.only_reader(merge.outputs[0], "MatMul")
    weight = graph.constant(product.inputs[1]) if product else None
    is_merged = (editor.dims(name) or ())[-2:] == bias.shape[-2:]
    if product in projections:
        return False
    if not (product and is_merged) or weight is None or weight.shape[:-1] != (bias.size,):
        return False
    moved = bias.ravel().astype(np.float64) @ weight
    add = editor.only_reader(product.outputs[0], "Add")
    own = graph.constant(add.inputs[add.inputs[0] == product.outputs[0]]) if add else None
    if add and own is not None:
        total = (own + moved).astype(weight.dtype)
        editor.instead_of(add).op("Add", product.outputs[0], total, into=add.outputs[0])
    else:
        patch = editor.instead_of(product)
        plain = patch.op("MatMul", *product.inputs)
        patch.op("Add", plain, moved.astype(weight.dtype), into=product.outputs[0])
    return True
