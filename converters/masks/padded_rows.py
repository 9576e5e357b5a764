"""Writes the nodes of a region again, for a selection that is padded to the size of its mask."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from trtsub.converters.masks.regions import Regions
from trtsub.converters.masks.roles import Rows
from trtsub.converters.masks.rows import is_stretched
from trtsub.converters.surgery import Operand, Rewrite
from trtsub.ir.index import Node
from trtsub.ir.op_facts import REARRANGING

_INDEXED = "Gather", "GatherElements", "GatherND", "ScatterND"


@dataclass(frozen=True)
class _Selection:
    # For each padded row: its element of the flattened mask, and the selected row that it equals.
    elements: gs.Tensor
    originals: gs.Tensor
    is_real: gs.Tensor


class PaddedRows:
    def __init__(self, graph: Rewrite, regions: Regions) -> None:
        self._graph, self._regions, self._facts = graph, regions, regions.facts
        self._padded: dict[str, gs.Tensor] = {}
        self._results: dict[Hashable, list[gs.Tensor]] = {}
        self._masks: dict[Hashable, gs.Tensor] = {}
        self._selections: dict[Hashable, _Selection] = {}

    def repeat(self, node: Node, given: gs.Node) -> None:
        """`given` is graphsurgeon's form of the node."""
        # Exporters repeat a NonZero, and much of the arithmetic on sizes, for each use.
        key = node.kind, *(self._identity(name) for name in node.inputs)
        if key not in self._results:
            self._results[key] = self._repeated(node, given)
        self._padded.update(zip(node.outputs, self._results[key], strict=True))

    def _identity(self, name: str) -> Hashable:
        value = self._facts.graph.tensor(name).value
        if value is not None:
            return value.dtype, value.shape, value.tobytes()
        return id(self._padded[name]) if name in self._padded else name

    def _repeated(self, node: Node, given: gs.Node) -> list[gs.Tensor]:
        inputs = self._inputs(node, given)
        if node in self._regions.sources:
            return [self._source(node, inputs)]
        return self._graph.node(
            node.qualified_op, *inputs, outputs=len(node.outputs), **given.attrs
        )

    def scatter(self, node: Node, given: gs.Node) -> gs.Tensor:
        """Each row that only pads gets a spare position, since TensorRT may not write one twice."""
        graph, facts = self._graph, self._facts
        data, indices, updates = (self._padded.get(each.name, each) for each in given.inputs)
        rows, depth = facts.rows(node.inputs[1]), facts.fixed(node.inputs[1], -1)
        assert rows and depth
        selection, rank = self._selection(rows.mask), facts.rank(node.inputs[1]) - 1

        def size_and_index(axis: int) -> tuple[gs.Tensor, gs.Tensor]:
            size, index = graph.size(data, axis), graph.op("Gather", indices, axis, axis=rank)
            if self._is_found(node.inputs[1]):
                return size, index
            # In the flat table, a bad index would pass for one of another row. So it gets a value
            # that the engine finds: with the spare positions, the table is at most twice as long as
            # the data, and four times that length back lies before its start.
            index, beyond = self._wrapped(index, size), graph.op("Mul", -4, graph.op("Size", data))
            is_good = graph.op("Equal", index, self._clipped(index, size))
            return size, graph.op("Where", is_good, index, beyond)

        _, positions = size_and_index(0)
        for size, index in map(size_and_index, range(1, depth)):
            positions = graph.op("Add", graph.op("Mul", positions, size), index)
        table = graph.op("Flatten", data, axis=depth)
        end = graph.size(table, 0)
        spare = graph.op("Range", end, graph.op("Add", end, graph.op("Size", positions)), 1)
        spare = self._shaped_like(spare, positions)
        is_real = self._is_real(rows, rank)
        positions = graph.op("Reshape", graph.op("Where", is_real, positions, spare), [-1, 1])
        updates = self._fitted(updates, node.inputs[2], rows.axis, selection)
        updates = graph.op("Flatten", updates, axis=rank)
        table = graph.op(
            "ScatterND", graph.op("Concat", table, updates, axis=0), positions, updates
        )
        table = graph.op("Slice", table, [0], graph.op("Reshape", end, [1]), [0])
        return self._shaped_like(table, data)

    def _shaped_like(self, tensor: gs.Tensor, other: gs.Tensor) -> gs.Tensor:
        graph = self._graph
        allows_zero = 1 if graph.opset >= 14 else None
        return graph.op("Reshape", tensor, graph.op("Shape", other), allowzero=allows_zero)

    def _inputs(self, node: Node, given: gs.Node) -> list[gs.Tensor]:
        facts, pairs = self._facts, zip(node.inputs, given.inputs, strict=True)
        inputs = [self._padded.get(name, tensor) for name, tensor in pairs]
        indexed = facts.rows(node.inputs[1]) if node.op in _INDEXED else None
        if indexed and not self._is_found(node.inputs[1]):
            indices = self._within(node, inputs[0], inputs[1], indexed)
            inputs[:2] = self._never_empty(node, inputs[0]), indices
        rows = facts.rows(node.writes[0])
        if node.op == "Expand" and rows and is_stretched(node, facts, rows):
            axis = rows.axis - facts.rank(node.writes[0])
            inputs[0] = self._fitted(inputs[0], node.inputs[0], axis, self._selection(rows.mask))
        return inputs

    def _is_found(self, indices: str) -> bool:
        """Whether they are NonZero's own, which point at a selected element or else the first."""
        while node := self._facts.graph.producer(indices, *REARRANGING):
            indices = node.inputs[0]
        return self._facts.graph.producer(indices, "NonZero") is not None

    def _source(self, node: Node, inputs: list[gs.Tensor]) -> gs.Tensor:
        graph, mask = self._graph, self._regions.identity(self._regions.sources[node])
        if node.op == "ReduceSum":
            self._masks.setdefault(mask, inputs[0])
            size = graph.op("Size", inputs[0])
            return graph.op("Reshape", size, [1]) if self._facts.rank(node.writes[0]) else size
        self._masks.setdefault(mask, inputs[-1])
        elements = self._selection(mask).elements
        if node.op == "Compress":
            data = inputs[0] if "axis" in node.attrs else graph.op("Reshape", inputs[0], [-1])
            return graph.op("Gather", data, elements, axis=node.attrs.get("axis", 0))
        coordinates = []
        for axis in range(self._facts.rank(node.inputs[0]) - 1, 0, -1):
            size = self._at_least(graph.size(inputs[0], axis), 1)
            quotient = graph.op("Div", elements, size)
            coordinates.append(graph.op("Sub", elements, graph.op("Mul", quotient, size)))
            elements = quotient
        rows = (graph.op("Reshape", each, [1, -1]) for each in [*coordinates, elements][::-1])
        return graph.op("Concat", *rows, axis=0)

    def _selection(self, mask: Hashable) -> _Selection:
        if mask in self._selections:
            return self._selections[mask]
        graph, flat = self._graph, self._graph.op("Reshape", self._masks[mask], [-1])
        size = graph.size(flat, 0)
        # One more element, which is not selected, keeps an empty mask from being a special case.
        flags = graph.cast(graph.cast(flat, np.bool_), np.int32)
        flags = graph.op("Concat", flags, np.zeros(1, np.int32), axis=0)
        totals = graph.cast(graph.op("CumSum", flags, 0), np.int64)
        count = graph.op("Gather", totals, size)
        numbers = graph.op("Range", 0, graph.op("Add", size, 1), 1)
        behind = graph.op("Add", count, graph.op("Sub", numbers, totals))
        slots = graph.op("Where", graph.cast(flags, np.bool_), graph.op("Sub", totals, 1), behind)
        selected_first = graph.op("ScatterElements", numbers, slots, numbers)
        rows = graph.op("Range", 0, size, 1)
        originals = self._at_least(self._at_most(rows, graph.op("Sub", count, 1)), 0)
        elements = graph.op("Gather", selected_first, originals)
        is_real = graph.op("Less", rows, count)
        self._selections[mask] = _Selection(elements, originals, is_real)
        return self._selections[mask]

    def _fitted(self, tensor: gs.Tensor, name: str, axis: int, selection: _Selection) -> gs.Tensor:
        """A slice for each padded row, from a tensor that may have fewer, or none."""
        graph, rank = self._graph, self._facts.rank(name)
        last = self._at_least(graph.op("Sub", graph.size(tensor, axis), 1), 0)
        rows = self._facts.rows(name)
        if rows is None or rows.is_flattened:
            pads = [0] * rank + [int(n == axis % rank) for n in range(rank)]
            tensor = graph.op("Pad", tensor, pads)
        return graph.op("Gather", tensor, self._at_most(selection.originals, last), axis=axis)

    def _never_empty(self, node: Node, table: gs.Tensor) -> gs.Tensor:
        """When nothing is selected, the model may look up nothing in a table without entries."""
        facts, name = self._facts, node.inputs[0]
        points = facts.is_plain(name) and facts.ranges.shape(name)
        if not points:
            return table
        rank = len(points[0])
        if node.op == "GatherND":
            first = node.attrs.get("batch_dims", 0)
            axes = range(first, first + (facts.fixed(node.inputs[1], -1) or 0))
        else:
            first = node.attrs.get("axis", 0) % rank
            axes = range(first, first + 1)
        ends = [int(axis in axes and least == 0) for axis, least in enumerate(points[0])]
        return self._graph.op("Pad", table, [0] * rank + ends) if any(ends) else table

    def _within(self, node: Node, data: gs.Tensor, indices: gs.Tensor, rows: Rows) -> gs.Tensor:
        """A row that only pads may have a bad index. A real row's stays, to be found."""
        graph = self._graph
        if node.op.endswith("ND"):
            first, depth = node.attrs.get("batch_dims", 0), graph.op("Shape", indices)
            depth = graph.op("Add", graph.op("Gather", depth, [-1]), first)
            fixed = self._facts.fixed(node.inputs[1], -1)
            end = depth if fixed is None else [first + fixed]
            sizes = graph.op("Slice", graph.op("Shape", data), [first], end, [0])
        else:
            sizes = graph.size(data, node.attrs.get("axis", 0))
        indices = self._wrapped(graph.cast(indices, np.int64), sizes)
        is_real = self._is_real(rows, self._facts.rank(node.inputs[1]))
        return graph.op("Where", is_real, indices, self._clipped(indices, sizes))

    def _is_real(self, rows: Rows, rank: int) -> gs.Tensor:
        """Which rows are selected ones, shaped for a tensor of that rank."""
        shape = [-1] + [1] * (rank - rows.axis - 1)
        return self._graph.op("Reshape", self._selection(rows.mask).is_real, shape)

    def _clipped(self, indices: gs.Tensor, sizes: gs.Tensor) -> gs.Tensor:
        return self._at_least(self._at_most(indices, self._graph.op("Sub", sizes, 1)), 0)

    def _wrapped(self, indices: gs.Tensor, sizes: gs.Tensor) -> gs.Tensor:
        op = self._graph.op
        return op("Where", op("Less", indices, 0), op("Add", indices, sizes), indices)

    # Max and Min take integers only from opset 12.
    def _at_least(self, x: gs.Tensor, bound: Operand) -> gs.Tensor:
        return self._graph.op("Where", self._graph.op("Less", x, bound), bound, x)

    def _at_most(self, x: gs.Tensor, bound: Operand) -> gs.Tensor:
        return self._graph.op("Where", self._graph.op("Less", x, bound), x, bound)
