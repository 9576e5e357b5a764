"""Bounds the values of a tensor of any size, in terms of the graph's sizes.

That proves an index to be in range: an ArgMax over n classes is at most n - 1, whatever it reads.
"""

import copy
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, cast

import numpy as np

from trtsub.ir.index import Graph, Node, walk
from trtsub.ir.op_facts import COPY_FIRST_INPUT, ELEMENTWISE, RESHAPING
from trtsub.shapes.symbolic.arithmetic import NotKnown, applied, result_bounds, whole
from trtsub.shapes.symbolic.expressions import (
    LARGEST_SIZE,
    Polynomial,
    Scalar,
    Size,
    bounds,
    is_whole,
    least,
)
from trtsub.shapes.symbolic.functions import FUNCTIONS, limits_of
from trtsub.shapes.symbolic.shapes import SymbolicShapes

_MOST_NODES_BACK = 64
# An axis this short may hold coordinates, each with bounds of its own.
_MOST_COORDINATES = 8
_COPIES = COPY_FIRST_INPUT | frozenset(
    "Compress GatherElements GatherND ReduceMax ReduceMin Split Tile TopK Unique".split()  # noqa: SIM905
)


class Interval(NamedTuple):
    low: Scalar
    high: Scalar


class Entry(NamedTuple):
    """The values at one position along one axis, such as the column of NMS that has the boxes."""

    # It counts from the last axis, which is -1.
    axis: int
    position: int


class ValueBounds:
    def __init__(self, graph: Graph, sizes: SymbolicShapes) -> None:
        self._graph, self._sizes = graph, sizes
        self._makers: dict[str, Node] = {}
        for node in walk(graph.nodes):
            self._makers.update(dict.fromkeys(node.writes, node))
            self._makers.update((e.inputs[0], node) for e in node.bodies.values() if e.inputs)
        self._found: dict[tuple[str, Entry | None], Interval] = {}
        self._depth = 0

    def of(self, name: str, entry: Entry | None = None) -> Interval:
        """With nothing known, the limits of its type."""
        if (name, entry) not in self._found:
            self._depth += 1
            try:
                self._found[name, entry] = self._of(name, entry)
            except NotKnown:
                self._found[name, entry] = Interval(*limits_of(self._graph.tensor(name).dtype))
            self._depth -= 1
        return self._found[name, entry]

    def assuming(self, given: Mapping[str, Interval]) -> "ValueBounds":
        """The bounds that hold while these tensors are within those."""
        narrowed = copy.copy(self)
        narrowed._found = {(name, None): each for name, each in given.items()}
        return narrowed

    def dims(self, name: str) -> tuple[Size, ...]:
        if (dims := self._sizes.dims(name, self._graph)) is None:
            raise NotKnown
        return dims

    def _of(self, name: str, entry: Entry | None) -> Interval:
        if entry and (-entry.axis > len(self.dims(name)) or self.dims(name)[entry.axis] == 1):
            return self.of(name)
        if (value := self._graph.constant(name)) is not None:
            return _of_numbers(value.take(entry.position, entry.axis) if entry else value)
        values = self._sizes.values(name, self._graph)
        if values and all(bounds(each)[0] > -LARGEST_SIZE for each in values):
            array = np.array(values, object).reshape(cast("Any", self.dims(name)))
            chosen = array.take([entry.position], entry.axis) if entry else array
            return _union(Interval(each, each) for each in chosen.flat)
        if (node := self._makers.get(name)) is None or self._depth > _MOST_NODES_BACK:
            raise NotKnown
        if sizes := self._axis_sizes(name, node):
            axis = {"NonMaxSuppression": -1, "NonZero": -2}.get(node.op)
            sizes = [sizes[entry.position]] if entry and entry.axis == axis else sizes
            return _union(Interval(0, each - 1) for each in sizes)
        if node.op.startswith("Reduce") and not least(math.prod(self.dims(node.inputs[0]))) > 0:
            # The maximum of no values is the lowest number of its type.
            raise NotKnown
        if node.qualified_op in _COPIES and (name == node.outputs[0] or node.op == "Split"):
            return _union(self.of(node.inputs[0], e) for e in self._copied(name, node, entry))
        return self._of_result(name, node, entry)

    def _axis_sizes(self, name: str, node: Node) -> list[Size]:
        """If the tensor holds positions: the sizes of the axes that they count along."""
        match node.qualified_op:
            case "ArgMax" | "ArgMin":
                return [self.dims(node.inputs[0])[node.attrs.get("axis", 0)]]
            case "TopK" if name == node.outputs[1]:
                return [self.dims(node.inputs[0])[node.attrs.get("axis", -1)]]
            case "NonZero":
                return list(self.dims(node.inputs[0]))
            case "NonMaxSuppression":
                return [*self.dims(node.inputs[1])[:2], self.dims(node.inputs[0])[1]]
            case "Loop" if node.input(0) and name not in node.writes:
                return [cast("Size", self.of(node.inputs[0]).high)]
        return []

    def _copied(self, name: str, node: Node, entry: Entry | None) -> list[Entry | None]:
        """The entries of the node's first input that the values come from. None is all of it."""
        given, dims = (
            self._sizes.dims(node.inputs[0], self._graph),
            self._sizes.dims(name, self._graph),
        )
        if not given or dims is None:
            return [None]
        if node.op == "Transpose" and entry:
            order = node.attrs.get("perm", range(len(dims))[::-1])
            return [entry._replace(axis=order[entry.axis] - len(dims))]
        if picked := self._picked(name, node, given):
            is_in_order = len(dims) == len(given) and entry and entry.axis == picked[0].axis
            return [picked[entry.position]] if entry and is_in_order else [*picked]
        is_last = entry and entry.axis == -1 and dims[-1] == given[-1]
        is_another_axis = node.attrs.get("axis", 0) % len(given) < len(given) - 1
        keeps_the_last_axis = node.op in (*RESHAPING, "Expand") or (
            node.op == "Gather" and is_another_axis
        )
        return [entry if is_last and keeps_the_last_axis else None]

    def _picked(self, name: str, node: Node, given: tuple[Size, ...]) -> list[Entry]:
        """The coordinates that a Gather, a Slice or a Split with constant arguments takes."""
        axis, values = node.attrs.get("axis", 0), [self._graph.constant(e) for e in node.inputs]
        if node.op == "Gather" and values[1] is not None:
            chosen: Any = values[1].ravel()
        elif node.op == "Split":
            sizes = [self.dims(each)[axis] for each in node.writes[: node.writes.index(name) + 1]]
            chosen = slice(sum(sizes[:-1]), sum(sizes))
        elif node.op == "Slice" and len(values) > 3:
            if any(each is None or each.size != 1 for each in values[1:]):
                return []
            start, end, axis, *step = (cast("Any", each).item() for each in values[1:])
            chosen = slice(start, end, *step)
        else:
            return []
        if given[axis] not in range(2, _MOST_COORDINATES + 1):
            return []
        try:
            positions = np.arange(given[axis])[chosen].tolist()
        except (IndexError, TypeError):
            return []
        return [Entry(axis % len(given) - len(given), each) for each in positions]

    def _of_result(self, name: str, node: Node, entry: Entry | None) -> Interval:
        op, dtype = node.qualified_op, self._graph.tensor(name).dtype
        if op == "ConstantOfShape":
            return _of_numbers(np.asarray(node.attrs.get("value", 0.0)))
        if op == "Concat":
            return self._of_concat(name, node, entry)
        if op == "If":
            position = node.outputs.index(name)
            return _union(self.of(each.outputs[position], entry) for each in node.bodies.values())
        if op == "Where":
            return self._of_choice(node, entry)
        if op == "Range":
            start, end, step = map(self.of, node.inputs)
            last = applied("Sub", dtype, end.high, int("int" in dtype))
            if bounds(step.low)[0] > 0:
                return Interval(start.low, last)
            if bounds(step.high)[1] < 0:
                return Interval(applied("Add", dtype, end.low, int("int" in dtype)), start.high)
        # An old Clip has its limits as attributes.
        if op not in FUNCTIONS or not all(node.inputs) or node.attrs.keys() & {"min", "max"}:
            raise NotKnown
        first, *others = (self.of(each, entry) for each in node.inputs)
        if op == "Clip":
            for function, limit in zip(("Max", "Min"), others, strict=False):
                first = _of_arithmetic(function, dtype, [first, limit])
            return first
        if node.attrs.get("fmod") and bounds(first.low)[0] < 0:
            raise NotKnown
        return _of_arithmetic(op, dtype, [first, *others])

    def _of_choice(self, where: Node, entry: Entry | None) -> Interval:
        """In Where(x < limit, x, f(x)), each side knows which values of x it gets."""
        test = self._makers.get(where.inputs[0])
        x, limit = test.inputs if test and test.qualified_op == "Less" else ("", "")
        if "int" not in (dtype := self._graph.tensor(x).dtype) or not self._is_pointwise_in(
            where, x
        ):
            return _union(self.of(each, entry) for each in where.inputs[1:])
        (low, high), (least_limit, most_limit) = self.of(x), self.of(limit)
        below = Interval(low, applied("Min", dtype, high, applied("Sub", dtype, most_limit, 1)))
        above = Interval(applied("Max", dtype, low, least_limit), high)
        sides = zip(where.inputs[1:], (below, above), strict=True)
        return _union(self.assuming({x: each}).of(side) for side, each in sides)

    def _is_pointwise_in(self, where: Node, x: str) -> bool:
        """Whether each of its values reads only the value of x in the same place, if any."""
        pending, seen = list(where.inputs[1:]), {x}
        while pending:
            if (name := pending.pop()) in seen or not (node := self._makers.get(name)):
                continue
            seen.add(name)
            if node.op in ELEMENTWISE and node.op != "Where":
                pending += node.reads
            elif node.op == "Expand":
                pending.append(node.inputs[0])
            elif node.op != "ConstantOfShape":
                return False
        return True

    def _of_concat(self, name: str, node: Node, entry: Entry | None) -> Interval:
        rank = len(self.dims(name))
        if not entry or entry.axis % rank != node.attrs["axis"] % rank:
            return _union(self.of(each, entry) for each in node.inputs)
        for each in node.inputs:
            if not isinstance(size := self.dims(each)[entry.axis], int):
                break
            if entry.position < size:
                return self.of(each, entry)
            entry = entry._replace(position=entry.position - size)
        raise NotKnown


def _of_numbers(values: Any) -> Interval:
    if not values.size or values.dtype.kind not in "bfiu" or np.isnan(values).any():
        raise NotKnown
    number = float if values.dtype.kind == "f" else int
    return Interval(number(values.min()), number(values.max()))


def _union(intervals: Iterable[Interval]) -> Interval:
    lows, highs = zip(*intervals, strict=True)
    if all(map(is_whole, (*lows, *highs))):
        return Interval(whole("Min", *lows), whole("Max", *highs))
    return Interval(min(bounds(each)[0] for each in lows), max(bounds(each)[1] for each in highs))


def _of_arithmetic(op: str, dtype: str, operands: list[Interval]) -> Interval:
    spans = [(bounds(low)[0], bounds(high)[1]) for low, high in operands]
    (low, high), (lowest, highest) = result_bounds(op, dtype, spans), limits_of(dtype)
    ends = [end for each in operands for end in each]
    is_of_sizes = "int" in dtype and any(isinstance(each, Polynomial) for each in ends)
    is_positive = all(first >= 0 for first, _ in spans) and (op == "Mul" or spans[-1][0] > 0)
    # Sizes fit in 64 bits, although their bounds may not show that. A request's integers need not.
    are_small = all(abs(each) < LARGEST_SIZE for each in ends if isinstance(each, int))
    never_wraps = op in ("Max", "Min", "Mod") or (dtype == "int64" and are_small)
    fits = never_wraps or (lowest < low and high < highest)
    if is_of_sizes and fits and all(map(is_whole, ends)):
        first, last = operands[0], operands[-1]
        if op == "Neg":
            return Interval(applied(op, dtype, first.high), applied(op, dtype, first.low))
        if op in ("Add", "Cast", "Max", "Min") or (op == "Mul" and is_positive):
            return Interval(*(applied(op, dtype, *each) for each in zip(*operands, strict=True)))
        if op == "Sub" or (op == "Div" and is_positive):
            pairs = (first.low, last.high), (first.high, last.low)
            return Interval(*(applied(op, dtype, *each) for each in pairs))
        if op == "Mod" and is_positive:
            return Interval(0, applied("Sub", dtype, last.high, 1))
    if (
        "int" in dtype
        and op in ("Add", "Cast", "Mul", "Sub")
        and not lowest < low <= high < highest
    ):
        raise NotKnown
    return Interval(low, high - 1 if op == "Mod" and "int" in dtype and not low else high)
