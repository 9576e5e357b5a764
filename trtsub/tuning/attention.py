"""Puts the masks of attention into forms that TensorRT fuses, whatever a masked row must give.

TensorRT-RTX 1.7 fuses MatMul, Softmax, MatMul with any Adds and Wheres before the Softmax, in
either width. PyTorch follows the Softmax with a guard, Where(IsNaN(p), 0, p), for rows that are all
-inf. That fuses only if the Softmax and the guard are both in 16 bits, and may not build otherwise.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from trtsub.graph.index import NARROW, WIDE, Graph, Node
from trtsub.tuning.editor import Editor

_PRODUCTS = "MatMul", "Einsum"
_ON_SCORES = "Add", "Cast", "Div", "Identity", "Max", "Mul", "Reshape", "Sub", "Tanh", "Where"
_ON_WEIGHTS = "Cast", "Dropout", "Identity", "Mul", "Reshape", "Where"
_MOST_STEPS = 12
# In float32, adding this leaves nothing of any score that 16 bits can hold.
_ABSORBS_ALL = -(2.0**40)
# Adding this leaves nothing of a score below 16, and only rounding noise of a larger one.
_ABSORBS = -(2.0**29)


@dataclass(frozen=True)
class Attention:
    # From the product of the queries and keys on: each node, with its input that holds the scores.
    steps: tuple[tuple[Node, str], ...]
    softmax: Node


def attentions(graph: Graph) -> Iterator[Attention]:
    for node in graph.nodes:
        if node.qualified_op == "Softmax" and _weighs_values(graph, node.outputs[0], _MOST_STEPS):
            steps = _steps(graph, node.inputs[0], _MOST_STEPS)
            if steps is not None:
                yield Attention(steps, node)


def _weighs_values(graph: Graph, name: str, budget: int) -> bool:
    return budget > 0 and any(
        _is_between_activations(graph, reader)
        or (reader.op in _ON_WEIGHTS and _weighs_values(graph, reader.outputs[0], budget - 1))
        for reader in graph.readers(name)
    )


def _is_between_activations(graph: Graph, node: Node) -> bool:
    return node.qualified_op in _PRODUCTS and not any(map(graph.is_constant, node.inputs))


def _steps(graph: Graph, name: str, budget: int) -> tuple[tuple[Node, str], ...] | None:
    node = graph.producer(name, *_PRODUCTS, *_ON_SCORES)
    if node is None or not budget:
        return None
    if node.op in _PRODUCTS:
        return () if _is_between_activations(graph, node) else None
    for source in filter(lambda each: "float" in graph.tensor(each).dtype, node.inputs):
        if (earlier := _steps(graph, source, budget - 1)) is not None:
            return *earlier, (node, source)
    return None


def fusible_masks(editor: Editor) -> None:
    shifted: dict[str, tuple[str, str]] = {}
    for attention in attentions(editor.graph):
        masks = [(node, scores) for node, scores in attention.steps if node.op in ("Add", "Where")]
        selections = {node: _as_selection(editor, node, scores) for node, scores in masks}
        guard = _guard(editor, attention.softmax)
        # Without -inf, the guard has nothing to catch.
        if guard and all(each and math.isfinite(each.fill) for each in selections.values()):
            editor.instead_of(guard).op("Identity", guard.inputs[2], to=guard.outputs[0])
            guard = None
        for node, scores in masks:
            if guard and not selections[node] and node.op == "Add":
                _add_in_16_bits(editor, node, scores, shifted)
            else:
                _mask(editor, node, scores, selections[node], bool(guard))
        for node in (attention.softmax, guard) if guard else ():
            editor.ask(node, NARROW)


@dataclass(frozen=True)
class _Selection:
    """Keeps the scores where `condition` is `keeps_on`, and gives `fill` elsewhere."""

    condition: str
    keeps_on: bool
    fill: float


def _as_selection(editor: Editor, node: Node, scores: str) -> _Selection | None:
    if node.op == "Where":
        where, kept = node, [name == scores for name in node.inputs[1:]]
    elif found := editor.graph.producer(_other(node, scores), "Where"):
        where, kept = found, [editor.scalar(name) == 0 for name in found.inputs[1:]]
    else:
        return None
    fill = editor.scalar(where.inputs[2 if kept[0] else 1])
    if not any(kept) or fill is None or (node.op == "Add" and not fill <= _ABSORBS_ALL):
        return None
    return _Selection(where.inputs[0], kept[0], fill)


def _mask(
    editor: Editor, node: Node, scores: str, selection: _Selection | None, is_guarded: bool
) -> None:
    graph, result = editor.graph, node.outputs[0]
    if selection is None:
        if node.op == "Add":
            # In 16 bits, a large term would overflow, or round away the scores of a masked row.
            editor.ask(node, WIDE)
    elif _is_always(graph, selection.condition, selection.keeps_on) and (
        editor.is_shaped_like(scores, result)
    ):
        editor.instead_of(node).op("Identity", scores, to=result)
    else:
        patch, number = editor.instead_of(node), np.dtype(graph.tensor(scores).dtype).type
        # Given a Where of the scores and a guard, it takes seven kernels to pack the sequences.
        is_added = is_guarded and selection.fill == -math.inf
        choices = (number(0) if is_added else scores, number(selection.fill))
        operands = selection.condition, *choices[:: 1 if selection.keeps_on else -1]
        if is_added:
            patch.op("Add", scores, patch.op("Where", *operands), to=result, width=NARROW)
        else:
            patch.op("Where", *operands, to=result, width=NARROW if is_guarded else "")


def _add_in_16_bits(
    editor: Editor, node: Node, scores: str, shifted: dict[str, tuple[str, str]]
) -> None:
    """Softmax ignores a shift of a row, so the mask is shifted until its largest entry is zero.

    Where even that entry would have absorbed the scores, they are dropped.
    """
    patch, mask = editor.instead_of(node), _other(node, scores)
    tensor = editor.graph.tensor(mask)
    if tensor.dtype != "float32" or not tensor.rank:
        return
    if mask not in shifted:
        top = patch.reduce("ReduceMax", mask, [-1])
        lowest = np.finfo(np.float32).min
        level = patch.op("Where", patch.op("Less", top, lowest), lowest, top)
        shifted[mask] = patch.op("Greater", top, np.float32(_ABSORBS)), patch.op("Sub", mask, level)
    counts, offsets = shifted[mask]
    counted = patch.op("Where", counts, scores, np.float32(0))
    patch.op("Add", counted, offsets, to=node.outputs[0], width=NARROW)


def _guard(editor: Editor, softmax: Node) -> Node | None:
    weights = softmax.outputs[0]
    for node in editor.graph.readers(weights):
        test = node.op == "Where" and editor.graph.producer(node.inputs[0], "IsNaN")
        if test and test.inputs[0] == weights == node.inputs[2]:
            return node
    return None


def _is_always(graph: Graph, name: str, value: bool) -> bool:
    while earlier := graph.producer(name, "Expand", "Reshape", "Unsqueeze"):
        name = earlier.inputs[0]
    known = graph.constant(name)
    return known is not None and bool((known == value).all())


def _other(node: Node, name: str) -> str:
    return node.inputs[node.inputs[0] == name]
