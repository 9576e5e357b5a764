"""Tells while compiling whether a mask that follows from sizes alone can hide all of a row.

A causal mask is such a one. It compares positions with each other and with constants, so it keeps
its pattern once the sizes are past those constants. That makes a few small trials enough.
"""

import contextlib
import math
from collections.abc import Container, Iterator, Sequence

import numpy as np

from trtsub.backends.cpu import Cpu
from trtsub.errors import OptionError
from trtsub.ir.evaluating import evaluate
from trtsub.ir.index import Graph, Node, free_tensors, live_nodes
from trtsub.ir.op_facts import READS_SHAPE_ONLY, is_random
from trtsub.passes.runtime_guards.watchlist import Mask
from trtsub.shapes.symbolic.expressions import Evaluation, bounds, variables
from trtsub.shapes.symbolic.shapes import SymbolicShapes
from trtsub.values import Array, Feed

# Two numbers below this add up to -inf.
LOWEST = -1.7e38
# With these, a pattern may come and go as the sizes grow.
_PERIODIC = "Cos", "Div", "Mod", "Sin"
# A mask that would have to be tried at a greater size is watched in the engine.
_LARGEST_TRIAL = 4096
# A larger constant stands for no limit, or is the mask's own number.
_LARGEST_POSITION = 2**30


class FixedMasks:
    def __init__(self, graph: Graph, sizes: SymbolicShapes, spared: Container[str]) -> None:
        """The inputs in `spared` are masks that need no watch."""
        self._graph, self._sizes, self._spared = graph, sizes, spared
        self._found: dict[Mask, bool] = {}

    def may_hide_a_row(self, mask: Mask) -> bool:
        if (mask := self._simplest_form(mask)) not in self._found:
            found = list(self._tried(mask.tensor))
            kept = (
                e > np.float32(LOWEST) if mask.keeps_on is None else e == mask.keeps_on
                for e in found
            )
            is_hiding = any(not np.atleast_1d(each).any(-1).all() for each in kept if each.size)
            self._found[mask] = is_hiding or not (found or self._is_spared(mask.tensor))
        return self._found[mask]

    def _simplest_form(self, mask: Mask) -> Mask:
        """The condition of a Where between two numbers, which ONNX Runtime has in any precision."""
        graph, name = self._graph, mask.tensor
        while (cast := graph.producer(name, "Cast")) and "float" in graph.tensor(name).dtype:
            name = cast.inputs[0]
        if mask.keeps_on is None and (where := graph.producer(name, "Where")):
            first, second = map(graph.scalar, where.inputs[1:])
            if first is not None and second is not None and (first > LOWEST) != (second > LOWEST):
                return Mask(where.inputs[0], keeps_on=first > LOWEST)
        return mask

    def _is_spared(self, name: str) -> bool:
        nodes = live_nodes(self._graph.nodes, [name])
        return any(each in self._spared for each in (name, *free_tensors(nodes)))

    def _tried(self, name: str) -> Iterator[Array]:
        """Nothing if trials cannot tell."""
        graph = self._graph
        if (value := graph.constant(name)) is not None:
            yield value
            return
        measured = {each.writes[0] for each in graph.nodes if each.op in READS_SHAPE_ONLY}
        nodes = live_nodes(graph.nodes, [name], measured)
        inputs = [each for each in free_tensors(nodes) if not graph.is_constant(each)]
        is_regular = not any(each.op in _PERIODIC or is_random(each) for each in nodes)
        if not (nodes and is_regular and measured.issuperset(inputs)):
            return
        self._sizes.follow(live_nodes(graph.nodes, inputs), graph)
        part = graph.part(nodes, inputs, [name])
        for feed in self._trials(inputs, _past_the_constants(nodes, graph)):
            # A request with such sizes fails in the model itself.
            with contextlib.suppress(OptionError):
                yield next(evaluate(Cpu(threads=1, optimize=False), part, [feed]))[name]

    def _trials(self, shapes: Sequence[str], reach: float) -> Iterator[Feed]:
        """The least sizes, then each of them and all of them larger by `reach`."""
        graph = self._graph
        given = {name: self._sizes.values(name, graph) or [math.nan] for name in shapes}
        dims = (size for name in graph.inputs for size in self._sizes.dims(name, graph) or ())
        ends = {name: bounds(size) for size in dims for name in variables(size)}
        least = {name: low for name, (low, _) in ends.items()}
        most = {name: min(high, low + reach) for name, (low, high) in ends.items()}
        read = {name for sizes in given.values() for size in sizes for name in variables(size)}
        if not read <= ends.keys() or any(most[name] > _LARGEST_TRIAL for name in read):
            return
        for sizes in least, *(least | {name: most[name]} for name in sorted(read)), most:
            at = Evaluation(sizes)
            found = {name: np.array([*map(at, each)], float) for name, each in given.items()}
            if all(np.isfinite(each).all() for each in found.values()):
                # The result of Size is a scalar.
                yield {
                    name: each.astype(np.int64).reshape([-1][: graph.tensor(name).rank])
                    for name, each in found.items()
                }


def _past_the_constants(nodes: Sequence[Node], graph: Graph) -> float:
    """A size that is beyond any sum of the nodes' constants, and beyond any of their tables."""
    total = 8.0
    for name in filter(graph.is_constant, free_tensors(nodes)):
        tensor = graph.tensor(name)
        values = np.abs(np.asarray(0 if tensor.value is None else tensor.value, float))
        total += max(*(tensor.dims or ()), values[values < _LARGEST_POSITION].max(initial=0), 0)
    return total
