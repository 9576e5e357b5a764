"""Guesses at ranges by widening the shapes of a few requests, as far as inference takes them."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from trtsub.ir.index import Graph, walk
from trtsub.ir.tensors import Tensor
from trtsub.requests.feeds import Port
from trtsub.shapes.inference.graphs import Inference
from trtsub.shapes.inference.operators import Operators
from trtsub.shapes.ranges.input_ranges import Given, Range
from trtsub.values import Value

InputShapes = Mapping[str, tuple[int, ...]]
# An input and an axis. Those of a group have been equal in every request.
_Dimension = tuple[str, int]
_Group = frozenset[_Dimension]
_Sizes = dict[_Dimension, int]

# The least that a first axis is given headroom for.
_BATCH = 32
# To try in turn: a multiple of the largest size seen, and the least headroom on any other axis.
_HEADROOMS = (4, 1024), (4, 512), (4, 128), (2, 32)
# No tensor may grow past this, unless it has been a sixteenth of that size already.
_MOST_BYTES = 1 << 30
_MOST_NAMES = 6


def guesses_by_request(
    graph: Graph,
    ports: Sequence[Port],
    operators: Operators,
    requests: Sequence[Mapping[str, Value]],
    earlier: Sequence[InputShapes],
) -> Iterator[Given]:
    """From the most headroom to the least. The shapes in `earlier` stay in range, and get none."""
    widening = _Widening(graph, ports, operators, requests, earlier)
    for factor, length in _HEADROOMS:
        if shapes := widening.ranges(factor, length):
            yield Given({}, shapes)


class _Widening:
    def __init__(
        self,
        graph: Graph,
        ports: Sequence[Port],
        operators: Operators,
        requests: Sequence[Mapping[str, Value]],
        ends: Sequence[InputShapes],
    ) -> None:
        self._graph, self._operators = graph, operators
        dynamic = (n for n in graph.inputs if not graph.tensor(n).sized and graph.readers(n))
        tensors = [name for name in dynamic if graph.tensor(name).container is None]
        ranks = {name: {np.ndim(each[name]) for each in requests} for name in tensors}
        self.ranks = {name: found.pop() for name, found in ranks.items() if len(found) == 1}
        self._real = sorted(
            (self._sizes({n: np.shape(r[n]) for n in self.ranks}) for r in requests), key=_total
        )
        self._all = sorted(
            [*self._real, *(self._sizes(e) for e in ends if self.ranks.keys() <= e.keys())],
            key=_total,
        )
        self.typical = self._real[len(self._real) // 2]
        # An input of one shape may hold sizes, such as a sample rate.
        self._values = {
            name: Tensor.of_array(np.asarray(value, graph.tensor(name).dtype))
            for name, value in requests[0].items()
            if name in graph.inputs
            and graph.tensor(name).small
            and "int" in graph.tensor(name).dtype
        }
        followed = [self._follow(each) for each in (self._real[0], self._real[-1])]
        self._usual_failures = followed[0][0] | followed[1][0]
        self._most_bytes = max(_MOST_BYTES, 16 * followed[1][1])
        declared = {port.name: port.shape for port in ports}
        groups = self._grouped(declared)
        self._sums = self._find_sums(groups, declared)
        self._groups = [each for each in groups if each not in self._sums]

    def shape(self, name: str, sizes: _Sizes) -> tuple[int, ...]:
        return tuple(sizes[name, axis] for axis in range(self.ranks[name]))

    def ranges(self, factor: int, length: int) -> dict[str, Range]:
        points = self._lowest(), self.typical, self._highest(factor, length)
        if any(not low <= points[1][at] <= points[2][at] for at, low in points[0].items()):
            return {}
        return {
            n: Range(tuple(self.shape(n, each) for each in points), "shapes") for n in self.ranks
        }

    def _highest(self, factor: int, length: int) -> _Sizes:
        sizes = self._all[-1]
        # First all that has been seen, then the headroom, so that no group takes another's share.
        for has_headroom in False, True:
            for group in self._groups:
                dimension = min(group)
                seen = max(each[dimension] for each in self._all)
                floor = length if any(axis for _, axis in group) else _BATCH
                wanted = max(floor, factor * max(each[dimension] for each in self._real))
                powers = (1 << n for n in range(wanted.bit_length(), -1, -1) if 1 << n < wanted)
                targets = [wanted, *powers] if has_headroom else [seen]
                sizes = self._moved(sizes, group, [n for n in targets if n > sizes[dimension]])
        return sizes

    def _lowest(self) -> _Sizes:
        sizes = self._all[0]
        for group in self._groups:
            dimension = min(group)
            seen = min(each[dimension] for each in self._all)
            targets = [*(1 << n for n in range(seen.bit_length())), seen]
            sizes = self._moved(sizes, group, [n for n in targets if n < sizes[dimension]])
        return sizes

    def _moved(self, sizes: _Sizes, group: _Group, targets: Sequence[int]) -> _Sizes:
        """With the group at the first target that the model takes, and others in step at need."""
        for target in targets:
            step = target - sizes[min(group)]
            for dimensions in self._companies(group):
                tried = sizes | {dimension: sizes[dimension] + step for dimension in dimensions}
                for total, parts in self._sums.items():
                    tried |= dict.fromkeys(total, sum(tried[min(each)] for each in parts))
                if min(tried.values()) >= 0 and self._is_valid(tried):
                    return tried
        return sizes

    def _companies(self, group: _Group) -> Iterator[_Group]:
        """A mask's length may be the sum of two others, and names may not tell what is tied."""
        alike = (each for each in self._groups if self._series(each) == self._series(group))
        pairs = (group | other for other in self._groups)
        yield from dict.fromkeys([group, frozenset().union(*alike), *pairs])

    def _grouped(self, declared: Mapping[str, Any]) -> list[_Group]:
        by_name: dict[Any, set[_Dimension]] = defaultdict(set)
        by_size: dict[Any, set[_Dimension]] = defaultdict(set)
        for name, axis in self.typical:
            label = declared[name][axis] if declared[name] is not None else None
            if not isinstance(label, int):
                series = self._series(frozenset({(name, axis)}))
                by_name[label, axis == 0, series].add((name, axis))
                by_size[axis == 0, series].add((name, axis))
        groups = map(frozenset, (by_name if len(by_name) <= _MOST_NAMES else by_size).values())
        # Lengths vary more than batches do, so they get their headroom first.
        return sorted(groups, key=lambda group: (min(axis for _, axis in group) == 0, min(group)))

    def _find_sums(
        self, groups: Sequence[_Group], declared: Mapping[str, Any]
    ) -> dict[_Group, tuple[_Group, _Group]]:
        """Lengths such as a mask's. A model may index it, and then no shape shows the tie."""
        lengths = {each: np.array(self._series(each)) for each in groups if min(each)[1]}
        sums: dict[_Group, tuple[_Group, _Group]] = {}
        for total, seen in lengths.items():
            name, axis = min(total)
            is_named = re.search(r"\+|total", str(declared[name] and declared[name][axis]))
            others = (each for each in lengths if each != total and each not in sums)
            for one, other in itertools.combinations(others, 2):
                # With an empty cache, each of two equal lengths is the other's sum.
                is_shown = np.ptp(lengths[one]) and np.ptp(lengths[other])
                if (is_named or is_shown) and (seen == lengths[one] + lengths[other]).all():
                    sums[total] = one, other
        return sums

    def _series(self, group: _Group) -> tuple[int, ...]:
        return tuple(each[min(group)] for each in self._real)

    def _is_valid(self, sizes: _Sizes) -> bool:
        failures, largest = self._follow(sizes)
        return failures <= self._usual_failures and largest <= self._most_bytes

    def _follow(self, sizes: _Sizes) -> tuple[set[str], int]:
        """The nodes that refuse such a request, and the bytes of the largest tensor in it."""
        graph = self._graph
        given = {n: replace(graph.tensor(n), shape=self.shape(n, sizes)) for n in self.ranks}
        inference = Inference(self._operators, {**graph.tensors, **self._values, **given})
        inference.run(graph.nodes)
        known = inference.tensors
        written = {e.name: [known[n] for n in e.writes if n in known] for e in walk(graph.nodes)}
        # ONNX lets a window that is too large give a size of 0 or less.
        empty = {n for n, each in written.items() if any(min(t.dims or [1]) < 1 for t in each)}
        largest = max((t.nbytes for each in written.values() for t in each), default=0)
        return {*inference.failures, *empty}, largest

    def _sizes(self, shapes: InputShapes) -> _Sizes:
        return {(name, axis): n for name in self.ranks for axis, n in enumerate(shapes[name])}


def _total(sizes: _Sizes) -> int:
    return sum(sizes.values())
