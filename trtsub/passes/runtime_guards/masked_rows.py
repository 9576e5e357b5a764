"""Tells whether a Softmax can get a row that is all -inf, and which mask would show that."""

import math
from collections.abc import Container
from itertools import dropwhile

from trtsub.analysis.non_finite import is_a_scaling
from trtsub.ir.index import Graph, Node
from trtsub.passes.runtime_guards.fixed_masks import LOWEST, FixedMasks
from trtsub.passes.runtime_guards.watchlist import Mask, Watchlist
from trtsub.passes.tuning.attention import AttentionPattern, is_along_rows

_MASKING = "Add", "Sub", "Where"


def only_mask(attention: AttentionPattern, graph: Graph, infinite: Container[str]) -> Mask | None:
    """The mask, if nothing else is added to the scores, and its rows are the Softmax's."""
    steps = list(dropwhile(lambda step: step[0].op not in _MASKING, attention.steps))
    rank = graph.tensor(attention.softmax.inputs[0]).rank or 0
    if not steps or steps[0][1] in infinite or not is_along_rows(attention.softmax, rank):
        return None
    (first, scores), *later = steps
    if not all(node.op in ("Cast", "Identity") or _shrinks(node, graph) for node, _ in later):
        return None
    other = first.inputs[-2 if first.inputs[-1] == scores else -1]
    if first.op == "Add":
        found = Mask(other, None)
    elif first.op == "Where" and graph.scalar(other) == -math.inf:
        found = Mask(first.inputs[0], keeps_on=first.inputs[1] == scores)
    else:
        return None
    return found if graph.tensor(found.tensor).rank else None


def is_a_mask(name: str, graph: Graph, found: Watchlist) -> bool:
    """Whether it may hold an infinity or the lowest number."""
    is_real = "float" in graph.tensor(name).dtype
    return is_real and (name in found.infinite or found.growth.peak(name, graph) >= -LOWEST)


def may_be_hidden(softmax: Node, graph: Graph, found: Watchlist, fixed: FixedMasks) -> bool:
    """Follows the Softmax's input back to its masks."""

    def may_hide_a_row(name: str) -> bool:
        if name not in found.of_the_request:
            return fixed.may_hide_a_row(Mask(name, None))
        if (node := graph.producer(name)) is None:
            return True
        masks = [each for each in node.inputs if is_a_mask(each, graph, found)]
        infinite = [each for each in masks if each in found.infinite]
        if name in found.overflowed:
            # A sum of two lowest numbers is -inf only where both masks hide a score.
            is_a_sum = node.op == "Add" and masks[1:] and not infinite
            return not is_a_sum or all(map(may_hide_a_row, masks))
        masks = [e for e in infinite or masks if node.op != "Max" or not graph.is_constant(e)]
        if len(masks) != 1:
            return True
        if node.op == "Where":
            mask = Mask(node.inputs[0], keeps_on=masks[0] == node.inputs[2])
            is_given = not found.of_the_request.isdisjoint((mask.tensor, *masks))
            return is_given or fixed.may_hide_a_row(mask)
        return not _keeps_the_rows(node, masks[0], graph) or may_hide_a_row(masks[0])

    scores = softmax.inputs[0]
    return not is_along_rows(softmax, graph.tensor(scores).rank or 0) or may_hide_a_row(scores)


def _keeps_the_rows(node: Node, mask: str, graph: Graph) -> bool:
    """Whether its result is hidden just where that input is."""
    if node.op in ("Expand", "Reshape"):
        given, made = ((graph.tensor(each).shape or (0,))[-1] for each in (mask, node.writes[0]))
        return given == made
    return node.op in ("Add", "Cast", "Identity", "Max") or _shrinks(node, graph)


def _shrinks(node: Node, graph: Graph) -> bool:
    """Whether it scales numbers down, so that the least finite one does not become -inf."""
    factor = (
        next(filter(None, map(graph.scalar, node.inputs)), 0) if is_a_scaling(node, graph) else 0
    )
    return factor >= 1 if node.op == "Div" else 0 < factor <= 1
