"""Holds some inputs to smaller numbers, where that spares the engine a test for overflow.

A test of an input costs little or nothing. A test after a layer costs a kernel.
"""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace

from trtsub.analysis.growth import FP32_MAX, broadcast_factor
from trtsub.ir.index import Graph, walk
from trtsub.ir.op_facts import COPY_FIRST_INPUT, ELEMENTWISE
from trtsub.shapes.symbolic.expressions import bounds
from trtsub.shapes.symbolic.shapes import SymbolicShapes
from trtsub.shapes.symbolic.value_bounds import Interval, ValueBounds

# Models multiply a mask by such a number, and no measurement.
_HIDING = 1e29
# Any input may be held to one of these. A model that needs the last enlarges it billions of times.
_LIMITS = 2**40, 2**32, 2**24
# A factor of several products may be held to one of these, if that spares as many tests.
_FACTOR_LIMITS, _SEVERAL = (2**16, 2**4, 2), 3


@dataclass(frozen=True)
class InputLimits:
    # The inputs that must hold only 0 and 1.
    masks: frozenset[str] = frozenset()
    # No value of these inputs may be larger than this.
    limits: dict[str, int] = field(default_factory=dict)
    # How large some other tensors get, while the masks hold only 0 and 1.
    factors: dict[str, float] = field(default_factory=dict)

    @property
    def sizes(self) -> dict[str, float]:
        return {**self.limits, **self.factors, **dict.fromkeys(self.masks, 1)}


def cheapest_limits(
    graph: Graph, inputs: Collection[str], count_tests: Callable[[InputLimits], int]
) -> InputLimits:
    """The widest limits with which the engine needs the fewest tests."""
    found = _additive_masks(graph, inputs)
    if not (count := count_tests(found)):
        return found
    numbers = [n for n in inputs if n not in found.masks]
    steps = [(numbers, _LIMITS, 1)]
    steps += [([name], _FACTOR_LIMITS, _SEVERAL) for name in _repeated_factors(graph, numbers)]
    for names, limits, least_saving in steps:
        tried = [replace(found, limits=found.limits | dict.fromkeys(names, e)) for e in limits]
        if (fewest := count_tests(tried[-1])) <= count - least_saving:
            found, count = next(each for each in tried if count_tests(each) <= fewest), fewest
    for name in found.limits:
        without = replace(found, limits={n: e for n, e in found.limits.items() if n != name})
        found = without if count_tests(without) <= count else found
    return found


def _additive_masks(graph: Graph, inputs: Collection[str]) -> InputLimits:
    """For (1 - mask) * lowest, which overflows unless the integers of the mask are 0 and 1."""
    found, factors = set[str](), dict[str, float]()
    values = ValueBounds(graph, SymbolicShapes({}))
    for node in (each for each in walk(graph.nodes) if each.qualified_op == "Mul"):
        for name, other in node.inputs, node.inputs[::-1]:
            if (constant := abs(graph.scalar(other) or 0)) < _HIDING:
                continue
            masks = [
                e for e in _sources(name, graph) if e in inputs and "int" in graph.tensor(e).dtype
            ]
            ends = values.assuming(dict.fromkeys(masks, Interval(0, 1))).of(name)
            size = max(abs(end) for each in ends for end in bounds(each))
            if size * constant <= FP32_MAX:
                found.update(masks)
                factors[name] = size
    return InputLimits(frozenset(found), factors=factors)


def _repeated_factors(graph: Graph, inputs: Collection[str]) -> list[str]:
    """The inputs that are broadcast into several products, as a mask is in each layer."""
    counts = Counter[str]()
    for node in (each for each in graph.nodes if each.qualified_op == "Mul"):
        sources = _sources(broadcast_factor(node, graph), graph)
        counts.update(sources if len(sources) == 1 else ())
    return [name for name in inputs if counts[name] >= _SEVERAL]


def _sources(name: str, graph: Graph) -> list[str]:
    """The numbers that the tensor is a copy of, or is computed from value by value."""
    found, pending, seen = [], [name], {""}
    while pending:
        if (name := pending.pop()) in seen or graph.is_constant(name):
            continue
        seen.add(name)
        if node := graph.producer(name, *COPY_FIRST_INPUT):
            pending.append(node.inputs[0])
        elif node := graph.producer(name, *ELEMENTWISE):
            pending += (each for each in node.reads if graph.tensor(each).dtype != "bool")
        else:
            found.append(name)
    return found
