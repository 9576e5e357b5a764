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
# The ranges that a mask of integers may be held to.
_MASK_RANGES = (0, 2**63 - 1), (0, 2**24), (0, 1)
# Any input may be held to this, which a timestamp in milliseconds is below.
_LIMITS: tuple[int, ...] = (2**42,)
# A picture or a signal has no such features, and a deep network enlarges it by much.
_LIMITS_OF_SIGNALS = 2**42, 2**32, 2**24
# For an input that is a factor of this many products or more.
_LIMITS_OF_FACTORS, _LEAST_PRODUCTS = (2**16, 2**8), 3


@dataclass(frozen=True)
class InputLimits:
    # The least and the greatest integers that these inputs may hold.
    masks: dict[str, tuple[int, int]] = field(default_factory=dict)
    # How large the tensors that are made of them get.
    factors: dict[str, float] = field(default_factory=dict)
    # No value of these inputs may be larger than this.
    limits: dict[str, int] = field(default_factory=dict)

    @property
    def peaks(self) -> dict[str, float]:
        return {**self.limits, **self.factors, **{n: most for n, (_, most) in self.masks.items()}}


def cheapest_limits(
    graph: Graph, inputs: Collection[str], count_tests: Callable[[InputLimits], int]
) -> InputLimits:
    """The widest limits with which the engine needs the fewest tests."""
    found = _additive_masks(graph, inputs)
    if not (count := count_tests(found)):
        return found
    numbers = [n for n in inputs if n not in found.masks]
    signals = [name for name in numbers if (graph.tensor(name).rank or 0) > 2]
    steps = [(numbers, _LIMITS), (signals, _LIMITS_OF_SIGNALS)]
    for names, limits in *steps, (_repeated_factors(graph, numbers), _LIMITS_OF_FACTORS):
        tried = [replace(found, limits=found.limits | dict.fromkeys(names, e)) for e in limits]
        if names and count and (fewest := count_tests(tried[-1])) < count:
            found, count = next(each for each in tried if count_tests(each) <= fewest), fewest
    for name in found.limits:
        without = replace(found, limits={n: e for n, e in found.limits.items() if n != name})
        found = without if count_tests(without) <= count else found
    return found


def _additive_masks(graph: Graph, inputs: Collection[str]) -> InputLimits:
    """For (1 - mask) * lowest: the widest range of the mask in which that does not overflow."""
    found, values = InputLimits(), ValueBounds(graph, SymbolicShapes({}))
    for node in (each for each in walk(graph.nodes) if each.qualified_op == "Mul"):
        for name, other in node.inputs, node.inputs[::-1]:
            if (constant := abs(graph.scalar(other) or 0)) < _HIDING:
                continue
            sources = (each for each in _sources(name, graph) if each in inputs)
            masks = [each for each in sources if "int" in graph.tensor(each).dtype]
            for ranges in {}, *(dict.fromkeys(masks, each) for each in _MASK_RANGES):
                ends = values.assuming({n: Interval(*e) for n, e in ranges.items()}).of(name)
                peak = max(abs(end) for each in ends for end in bounds(each))
                if peak * constant <= FP32_MAX:
                    found.masks.update(
                        {n: min(e, found.masks.get(n, e)) for n, e in ranges.items()}
                    )
                    found.factors[name] = peak
                    break
    return found


def _repeated_factors(graph: Graph, inputs: Collection[str]) -> list[str]:
    """The inputs that are broadcast into several products, as a mask is in each layer."""
    counts = Counter[str]()
    for node in (each for each in graph.nodes if each.qualified_op == "Mul"):
        sources = _sources(broadcast_factor(node, graph), graph)
        counts.update(sources if len(sources) == 1 else ())
    return [name for name in inputs if counts[name] >= _LEAST_PRODUCTS]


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
