"""Tells whether a Softmax can get a row that is all -inf, and which mask would show that."""

import contextlib
import math
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from itertools import dropwhile

import numpy as np

from trtsub.analysis.growth import Growth
from trtsub.analysis.non_finite import is_a_scaling
from trtsub.backends.cpu import Cpu
from trtsub.errors import OptionError
from trtsub.ir.evaluating import evaluate
from trtsub.ir.index import Graph, Node, free_tensors, live_nodes
from trtsub.ir.op_facts import READS_SHAPE_ONLY
from trtsub.passes.tuning.attention import AttentionPattern, is_along_rows
from trtsub.shapes.symbolic.expressions import Evaluation, bounds, variables
from trtsub.shapes.symbolic.shapes import SymbolicShapes
from trtsub.values import Array, Feed

# Two numbers below this add up to -inf.
LOWEST = -1.7e38
_MASKING = "Add", "Sub", "Where"
# A mask is tried at no greater length.
_LONGEST = 2048


@dataclass(frozen=True)
class Mask:
    """What makes an attention's scores -inf."""

    tensor: str
    # For a condition: its value where a score stays. None for numbers that are added to the scores.
    keeps_on: bool | None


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


class FixedMasks:
    """Tries the masks that follow from sizes alone, as a causal one does, while compiling.

    That is at the engine's least sizes, and with each dimension in turn at its greatest.
    """

    def __init__(self, graph: Graph, sizes: SymbolicShapes, spared: Container[str]) -> None:
        """The inputs in `spared` are masks that need no watch."""
        self._graph, self._sizes, self._spared = graph, sizes, spared
        self._found: dict[Mask, bool] = {}

    def may_hide_a_row(self, mask: Mask) -> bool:
        if mask not in self._found:
            found = list(self._tried(mask.tensor))
            kept = (e > LOWEST if mask.keeps_on is None else e == mask.keeps_on for e in found)
            is_hiding = any(not np.atleast_1d(each).any(-1).all() for each in kept if each.size)
            self._found[mask] = is_hiding or not (found or self._is_spared(mask.tensor))
        return self._found[mask]

    def _is_spared(self, name: str) -> bool:
        nodes = live_nodes(self._graph.nodes, [name])
        return any(each in self._spared for each in (name, *free_tensors(nodes)))

    def _tried(self, name: str) -> Iterator[Array]:
        graph = self._graph
        if (value := graph.constant(name)) is not None:
            yield value
            return
        measured = {e.writes[0] for e in graph.nodes if e.op in READS_SHAPE_ONLY}
        nodes = live_nodes(graph.nodes, [name], measured)
        inputs = [each for each in free_tensors(nodes) if not graph.is_constant(each)]
        if not (nodes and measured.issuperset(inputs)):
            return
        self._sizes.follow(live_nodes(graph.nodes, inputs), graph)
        for feed in self._corners(inputs):
            part = graph.part(nodes, inputs, [name])
            # A request with such sizes fails in the model itself.
            with contextlib.suppress(OptionError):
                yield next(evaluate(Cpu(threads=1, optimize=False), part, [feed]))[name]

    def _corners(self, shapes: list[str]) -> Iterator[Feed]:
        graph = self._graph
        given = {name: self._sizes.values(name, graph) or [math.nan] for name in shapes}
        dims = (size for name in graph.inputs for size in self._sizes.dims(name, graph) or ())
        ends = {name: bounds(size) for size in dims for name in variables(size)}
        read = {name for sizes in given.values() for size in sizes for name in variables(size)}
        least = {name: low for name, (low, _) in ends.items()}
        for name in ("", *sorted(read.intersection(ends))):
            low, high = ends.get(name, (0, 0))
            at = Evaluation(least | {name: min(high, low + _LONGEST)})
            found = {each: np.array([*map(at, sizes)], float) for each, sizes in given.items()}
            if all(np.isfinite(each).all() for each in found.values()):
                # The result of Size is a scalar.
                yield {
                    n: e.astype(np.int64).reshape([-1][: graph.tensor(n).rank])
                    for n, e in found.items()
                }


@dataclass(frozen=True)
class MaskedRows:
    """Follows a Softmax's input back to its masks. The watch fills the sets as it goes forward."""

    of_the_request: Container[str]
    infinite: Container[str]
    growth: Growth
    fixed: FixedMasks
    # The results of the nodes that may overflow.
    overflowed: set[str] = field(default_factory=set)

    def is_a_mask(self, name: str, graph: Graph) -> bool:
        """Whether it may hold an infinity or the lowest number."""
        is_real = "float" in graph.tensor(name).dtype
        return is_real and (name in self.infinite or self.growth.size(name, graph) >= -LOWEST)

    def may_be_hidden(self, softmax: Node, graph: Graph) -> bool:
        scores = softmax.inputs[0]
        is_by_rows = is_along_rows(softmax, graph.tensor(scores).rank or 0)
        return not is_by_rows or self._may_hide_a_row(scores, graph)

    def _may_hide_a_row(self, name: str, graph: Graph) -> bool:
        if name not in self.of_the_request:
            return self.fixed.may_hide_a_row(Mask(name, None))
        if (node := graph.producer(name)) is None:
            return True
        masks = [each for each in node.inputs if self.is_a_mask(each, graph)]
        infinite = [each for each in masks if each in self.infinite]
        if name in self.overflowed:
            # A sum of two lowest numbers is -inf only where both masks hide a score.
            is_a_sum = node.op == "Add" and masks[1:] and not infinite
            return not is_a_sum or all(self._may_hide_a_row(each, graph) for each in masks)
        masks = [e for e in infinite or masks if node.op != "Max" or not graph.is_constant(e)]
        if len(masks) != 1:
            return True
        if node.op == "Where":
            condition, keeps_on = node.inputs[0], masks[0] == node.inputs[2]
            is_given = condition in self.of_the_request or masks[0] in self.of_the_request
            return is_given or self.fixed.may_hide_a_row(Mask(condition, keeps_on))
        last, own_last = ((graph.tensor(each).shape or (0,))[-1] for each in (masks[0], name))
        keeps_rows = node.op in ("Expand", "Reshape") and last == own_last
        is_passed = (
            keeps_rows or node.op in ("Add", "Cast", "Identity", "Max") or _shrinks(node, graph)
        )
        return not is_passed or self._may_hide_a_row(masks[0], graph)


def _shrinks(node: Node, graph: Graph) -> bool:
    """Whether it scales numbers down, so that the least finite one does not become -inf."""
    factor = (
        next(filter(None, map(graph.scalar, node.inputs)), 0) if is_a_scaling(node, graph) else 0
    )
    return factor >= 1 if node.op == "Div" else 0 < factor <= 1
