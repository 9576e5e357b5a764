"""Puts the masks of attention into forms that TensorRT fuses, whatever a masked row must give.

TensorRT-RTX 1.7 fuses MatMul, Softmax, MatMul with any Adds and Wheres before the Softmax, in
either width. PyTorch follows the Softmax with a guard, Where(IsNaN(p), 0, p), for rows that are all
-inf. That fuses only if the Softmax and the guard are both in 16 bits, and may not build otherwise.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from trtsub.ir.index import Graph, Node, Width
from trtsub.passes.tuning.editor import Editor

_PRODUCTS = "MatMul", "Einsum"
_ON_SCORES = "Add", "Cast", "Div", "Identity", "Max", "Mul", "Reshape", "Sub", "Tanh", "Where"
_ON_WEIGHTS = "Cast", "Dropout", "Identity", "Mul", "Reshape", "Where"
_MOST_STEPS = 12
# In float32, adding this leaves nothing of any score that 16 bits can hold.
_ABSORBS_ALL = -(2.0**40)
# Adding this leaves nothing of a score below 16, and only rounding noise of a larger one.
ABSORBS = -(2.0**29)


@dataclass(frozen=True)
class AttentionPattern:
    # From the product of the queries and keys on: each node, with its input that holds the scores.
    steps: tuple[tuple[Node, str], ...]
    softmax: Node
    # That of the queries and keys, and that of the weights and values.
    products: tuple[Node, Node]


def attentions(graph: Graph) -> Iterator[AttentionPattern]:
    for node in graph.nodes:
        is_softmax = node.qualified_op == "Softmax"
        last = _product_with_values(graph, node.outputs[0], _MOST_STEPS) if is_softmax else None
        if last and (steps := _steps(graph, node.inputs[0], _MOST_STEPS)) is not None:
            first = graph.producer(steps[0][1] if steps else node.inputs[0])
            assert first
            yield AttentionPattern(steps, node, (first, last))


def _product_with_values(graph: Graph, weights: str, budget: int) -> Node | None:
    for reader in graph.readers(weights) if budget else ():
        if _is_between_activations(graph, reader):
            return reader
        is_passed = reader.op in _ON_WEIGHTS
        if is_passed and (found := _product_with_values(graph, reader.outputs[0], budget - 1)):
            return found
    return None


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
    """Rewrites each attention's masks. A row that is all mask still gives what it gave."""
    shifted: dict[str, tuple[str, str]] = {}
    # Two Softmax nodes may share their steps.
    shared: dict[Node, str] = {}
    for attention in attentions(editor.graph):
        if not is_self_contained(editor, attention):
            shared.update(attention.steps)
            continue
        steps = [(n, scores) for n, scores in attention.steps if not _only_scales(editor, n)]
        last = attention.steps[-1] if attention.steps and steps == [attention.steps[-1]] else None
        selection = last and _as_selection(editor, *last)
        guard = nan_guard(editor, attention.softmax)
        # Without -inf, the guard has nothing to catch.
        if guard and (not steps or (selection and math.isfinite(selection.fill))):
            editor.instead_of(guard).op("Identity", guard.inputs[2], into=guard.outputs[0])
            guard = None
        if last and selection:
            _select(editor, *last, selection, is_guarded=bool(guard))
        elif guard and last and _adds_float32(editor, *last):
            _add_in_16_bits(editor, *last, shifted)
        else:
            _widen_sums(editor, steps)
            if guard:
                _guard_the_result(editor, guard)
            continue
        for node in (attention.softmax, guard) if guard else ():
            editor.ask(node, Width.NARROW)
    _widen_sums(editor, shared.items())


def _widen_sums(editor: Editor, steps: Iterable[tuple[Node, str]]) -> None:
    """In 16 bits, a large term would overflow, or round away a masked row's scores."""
    for node, _ in steps:
        if node.op in ("Add", "Sub"):
            editor.ask(node, Width.WIDE)


def is_along_rows(softmax: Node, rank: int) -> bool:
    """Whether it normalizes only the last axis of its input, which has that rank."""
    return softmax.attrs.get("axis", 1 if softmax.opset < 13 else -1) in (-1, rank - 1)


def is_self_contained(editor: Editor, attention: AttentionPattern) -> bool:
    """Whether the scores serve only this Softmax, which takes each row by itself."""
    softmax, graph = attention.softmax, editor.graph
    scores = [*(name for _, name in attention.steps), softmax.inputs[0]]
    return (
        is_along_rows(softmax, len(editor.dims(scores[-1]) or ()))
        and all(sum(each.op != "Shape" for each in graph.readers(name)) == 1 for name in scores)
        and set(graph.outputs).isdisjoint(scores)
        and not editor.is_pinned(attention.products[0])
    )


def _only_scales(editor: Editor, node: Node) -> bool:
    """Whether it leaves finite scores finite."""
    factors = (editor.graph.scalar(name) for name in node.inputs[node.op == "Div" :])
    is_scaling = node.op in ("Div", "Mul") and any(1e-4 < abs(each or 0) < 1e4 for each in factors)
    return is_scaling or node.op in ("Identity", "Reshape", "Tanh")


@dataclass(frozen=True)
class _Selection:
    """Keeps the scores where `condition` is `keeps_on`, and gives `fill` elsewhere."""

    condition: str
    keeps_on: bool
    fill: float


def _as_selection(editor: Editor, node: Node, scores: str) -> _Selection | None:
    if node.op == "Where":
        where, kept = node, [name == scores for name in node.inputs[1:]]
    elif node.op == "Add" and (found := editor.graph.producer(_other(node, scores), "Where")):
        where, kept = found, [editor.graph.scalar(name) == 0 for name in found.inputs[1:]]
    else:
        return None
    fill = editor.graph.scalar(where.inputs[2 if kept[0] else 1])
    ranks = {len(editor.dims(name) or ()) for name in (scores, node.outputs[0])}
    if not any(kept) or fill is None or len(ranks) > 1:
        return None
    is_exact = node.op == "Where" or fill <= _ABSORBS_ALL
    return _Selection(where.inputs[0], kept[0], fill) if is_exact and fill < 0 else None


def _select(editor: Editor, node: Node, scores: str, mask: _Selection, is_guarded: bool) -> None:
    patch, result = editor.instead_of(node), node.outputs[0]
    number = np.dtype(editor.graph.tensor(scores).dtype).type
    choices = number(0) if is_guarded else scores, number(mask.fill)
    operands = mask.condition, *choices[:: 1 if mask.keeps_on else -1]
    hides_nothing = _is_always(editor.graph, mask.condition, mask.keeps_on)
    if hides_nothing and editor.is_shaped_like(scores, result):
        patch.op("Identity", scores, into=result)
    elif is_guarded:
        # Given a Where of the scores and a guard, it takes seven kernels to pack the sequences.
        patch.op("Add", scores, patch.op("Where", *operands), into=result, width=Width.NARROW)
    else:
        patch.op("Where", *operands, into=result)


def _adds_float32(editor: Editor, node: Node, scores: str) -> bool:
    mask = editor.graph.tensor(_other(node, scores)) if node.op == "Add" else None
    return bool(mask and mask.dtype == "float32" and mask.rank)


def _add_in_16_bits(
    editor: Editor, node: Node, scores: str, shifted: dict[str, tuple[str, str]]
) -> None:
    """Softmax ignores a shift of a row, so the mask is shifted until its largest entry is zero.

    Where even that entry would have absorbed the scores, they are dropped.
    """
    patch, mask = editor.instead_of(node), _other(node, scores)
    if mask not in shifted:
        top = patch.reduce("ReduceMax", mask, [-1])
        lowest = np.finfo(np.float32).min
        level = patch.op("Where", patch.op("Less", top, lowest), lowest, top)
        shifted[mask] = patch.op("Greater", top, np.float32(ABSORBS)), patch.op("Sub", mask, level)
    counts, offsets = shifted[mask]
    counted = patch.op("Where", counts, scores, np.float32(0))
    patch.op("Add", counted, offsets, into=node.outputs[0], width=Width.NARROW)


def nan_guard(editor: Editor, softmax: Node) -> Node | None:
    weights = softmax.outputs[0]
    for node in editor.graph.readers(weights):
        test = node.op == "Where" and editor.graph.producer(node.inputs[0], "IsNaN", "Not")
        if test and test.op == "Not":
            # A converter may have spelled it as a number that is not equal to itself.
            test = editor.graph.producer(test.inputs[0], "Equal")
        if test and test.reads == (weights,) and node.inputs[2] == weights:
            is_plain = editor.graph.scalar(node.inputs[1]) == 0
            return node if is_plain and editor.is_shaped_like(weights, node.outputs[0]) else None
    return None


def _guard_the_result(editor: Editor, guard: Node) -> None:
    """A row of weights is all NaN or has none, and so is its result. This costs a kernel."""
    product = editor.only_reader(guard.outputs[0], "MatMul")
    if product and product.inputs[0] == guard.outputs[0] != product.inputs[1]:
        y = editor.instead_of(product).op("MatMul", guard.inputs[2], product.inputs[1])
        patch, zero = editor.instead_of(guard), np.zeros((), editor.graph.tensor(y).dtype)
        patch.op("Where", patch.op("IsNaN", y), zero, y, into=product.outputs[0])


def _is_always(graph: Graph, name: str, value: bool) -> bool:
    while earlier := graph.producer(name, "Expand", "Reshape", "Unsqueeze"):
        name = earlier.inputs[0]
    known = graph.constant(name)
    return known is not None and bool((known == value).all())


def _other(node: Node, name: str) -> str:
    return node.inputs[node.inputs[0] == name]
