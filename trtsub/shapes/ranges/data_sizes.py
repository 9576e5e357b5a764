"""Bounds for the sizes that depend on data: from the op, from samples, or from the user."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction

import numpy as np

from trtsub.analysis.work import MOST_ITERATIONS
from trtsub.backends.cpu import Cpu
from trtsub.ir.evaluating import evaluate
from trtsub.ir.index import Graph, Node, walk
from trtsub.ir.op_facts import DATA_SIZED, READS_SHAPE_ONLY, size_inputs
from trtsub.ir.tensors import Tensor
from trtsub.shapes.ranges.input_ranges import Range
from trtsub.shapes.ranges.samples import Samples
from trtsub.values import Array

# A size seen in the samples may be this many times smaller or larger in a request.
HEADROOM = 2
_LONGEST_SHAPE_TENSOR = 16


def bound_of_op(node: Node, output: str, tensors: Mapping[str, Tensor]) -> tuple[int, int] | None:
    """The least and the most that the one unknown dimension of the op's output can be."""
    if node.qualified_op == "Loop" and output in node.outputs[len(node.inputs) - 2 :]:
        count, starts = (tensors.get(node.input(n), Tensor()).value for n in (0, 1))
        if count is None or not 0 <= count.item() <= MOST_ITERATIONS:
            return None
        has_an_iteration = count.item() > 0 and (
            not node.input(1) or (starts is not None and starts.all())
        )
        return int(has_an_iteration), count.item()
    data = tensors[node.inputs[0]] if node.op in {*DATA_SIZED, "TopK"} else Tensor()
    if data.dims is None:
        return None
    axis = node.attrs.get("axis")
    along = data.size if axis is None else data.dims[axis]
    match node.qualified_op:
        case "NonZero":
            return 0, data.size
        case "Compress":
            return 0, min(along, tensors[node.inputs[1]].size)
        case "Unique":
            return min(1, along), along
        case "TopK":
            return 1, data.dims[-1 if axis is None else axis]
        case "NonMaxSuppression" if scores := tensors[node.inputs[1]].dims:
            most = tensors[node.inputs[2]].value if node.input(2) else None
            each = scores[2] if most is None else min(scores[2], max(0, int(most.item())))
            return 0, scores[0] * scores[1] * each
    return None


def size_sources(graph: Graph) -> dict[str, tuple[str, ...]]:
    """For each tensor that decides a shape from data, the tensors where that data becomes sizes.

    Bounding those, and not what is computed from them, keeps related sizes in step.
    """
    sources: dict[str, tuple[str, ...]] = {name: (name,) for name in graph.inputs}
    deciding = {}
    for node in walk(graph.nodes):
        for body in node.bodies.values():
            sources.update({name: (name,) for name in body.inputs})
        deciding.update({name: sources[name] for name in size_inputs(node) if name in sources})
        from_data = [name for name in node.reads if name in sources]
        if node.qualified_op in READS_SHAPE_ONLY or not from_data:
            continue
        inherited = tuple(dict.fromkeys(root for name in from_data for root in sources[name]))
        is_arithmetic = len(inherited) <= _LONGEST_SHAPE_TENSOR and all(
            _holds_sizes(name, graph) for name in from_data
        )
        for name in node.writes:
            sources[name] = inherited if is_arithmetic and not node.bodies else (name,)
    return deciding


def sized_by_data(graph: Graph) -> set[str]:
    """The tensors whose size may follow from values. A request can be outside their ranges."""
    deciding, found = size_sources(graph), set[str]()
    for node in walk(graph.nodes):
        decides = node.bodies or node.op in DATA_SIZED or deciding.keys() & size_inputs(node)
        if decides or not found.isdisjoint(node.reads):
            found.update(node.writes, *(body.inputs for body in node.bodies.values()))
    return found


def _holds_sizes(name: str, graph: Graph) -> bool:
    """Exporters also choose between sizes, as PyTorch does for each -1 of an expand."""
    tensor = graph.tensor(name)
    # A grid for each picture: its frames, its height and its width.
    if (tensor.dtype, tensor.shape) == ("int64", (None, 3)) and name in graph.inputs:
        return True
    is_short = tensor.sized and tensor.size <= _LONGEST_SHAPE_TENSOR
    return is_short and tensor.dtype in ("bool", "int32", "int64")


@dataclass
class DataSizes:
    """The user's ranges of inner tensors, joined by those that the samples show."""

    graph: Graph
    samples: Samples
    cpu: Cpu
    shapes: dict[str, Range]
    values: dict[str, Range]
    _tried: set[str] = field(default_factory=set)

    def observe_values(self, names: Sequence[str]) -> None:
        for name, seen in self._observe([n for n in names if n not in self.values]).items():
            if len({array.shape for array in seen}) == 1 and seen[0].size <= _LONGEST_SHAPE_TENSOR:
                found = Range.spanning([array.ravel().tolist() for array in seen], self.samples)
                everywhere = [True] * seen[0].size
                is_input = name in self.graph.inputs
                self.values[name] = found if is_input else _with_headroom(found, everywhere)

    def fitted_to_grids(self, inputs: Mapping[str, Range]) -> dict[str, Range]:
        """Widens each sampled size that counts the cells of a grid, which another input gives.

        The tallest grid and the widest are seldom in one sample, but an engine's max has both.
        The cells are taken to be the product of each row of the grid, summed over the rows.
        """
        roots = {root for each in size_sources(self.graph).values() for root in each}
        grids = [e for e in self.graph.inputs if e in roots and _holds_sizes(e, self.graph)]
        fitted = dict(inputs)
        self.observe_values(grids)
        for grid in (each for each in grids if each in self.values):
            shape = np.shape(self.samples[0][grid]) or (1,)
            sizes = {np.size(e[grid]) for e in self.samples} | {len(self.values[grid].points[0])}
            if len(sizes) > 1:
                continue
            corners = [int(np.reshape(e, shape).prod(-1).sum()) for e in self.values[grid].points]
            cells = [int(np.reshape(e[grid], shape).prod(-1).sum()) for e in self.samples]
            if min(cells) < 1 or corners[0] == corners[2]:
                continue
            for name, given in inputs.items():
                points = np.array(fitted[name].points)
                for axis in given.sampled:
                    seen = (feed[name].shape[axis] for feed in self.samples)
                    ratio, *others = set(map(Fraction, seen, cells))
                    # If all have as many cells, any size that they share would be a multiple.
                    if not others and (ratio == 1 or len(set(cells)) > 1):
                        low, _, high = (math.ceil(ratio * each) for each in corners)
                        points[::2, axis] = min(low, points[0, axis]), max(high, points[2, axis])
                fitted[name] = replace(given, points=tuple(map(tuple, points.tolist())))
        return fitted

    def observed_shape(self, name: str, inferred: Tensor) -> Range | None:
        if name not in self._tried:
            self._tried.add(name)
            seen = self._observe([name]).get(name, [])
            if len({array.ndim for array in seen}) == 1:
                found = Range.spanning([array.shape for array in seen], self.samples)
                unknown = [size is None for size in inferred.shape or [None] * seen[0].ndim]
                self.shapes[name] = _with_headroom(found, unknown)
        return self.shapes.get(name)

    def _observe(self, names: Sequence[str]) -> dict[str, list[Array]]:
        graph = self.graph
        names = [name for name in names if name in graph.inputs or graph.producer(name)]
        if not names or not self.samples:
            return {}
        runs = list(evaluate(self.cpu, graph.part(graph.nodes, graph.inputs, names), self.samples))
        return {name: [run[name] for run in runs] for name in names}


def _with_headroom(found: Range, where: Sequence[bool]) -> Range:
    low, typical, high = found.points
    return Range(
        (
            tuple(
                math.ceil(n / HEADROOM) if on and n > 0 else n
                for n, on in zip(low, where, strict=True)
            ),
            typical,
            tuple(n * HEADROOM if on and n > 0 else n for n, on in zip(high, where, strict=True)),
        ),
        "samples, with headroom",
    )
