"""Computes a tensor of a Loop's body for all the iterations at once.

That needs turns that do not depend on each other, as in EmbeddingBag's loop over its bags and
crop_and_resize's loop over its boxes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_graphsurgeon as gs

from trtsub.analysis.loop_counters import Counting
from trtsub.converters.control_flow.counted_loops import count_of_iterations
from trtsub.converters.control_flow.run_reductions import reduced_runs
from trtsub.converters.surgery import Decline, Operand, Rewrite
from trtsub.converters.vision.crops import cropped, crops_pictures
from trtsub.ir.index import Graph, Node
from trtsub.ir.op_facts import ELEMENTWISE, is_random

_REDUCTIONS = "ReduceMax", "ReduceMean", "ReduceSum"


@dataclass(frozen=True)
class Iterations:
    """A tensor of the body. Without a `rank`, it is the same in every iteration."""

    tensor: gs.Tensor
    # The rank of each iteration's own value. `tensor` has one more axis, first, for the iterations.
    rank: int | None = None


@dataclass(frozen=True)
class _Runs:
    """Each iteration has a run of the rows of `tensor`, which has no axis for the iterations."""

    tensor: gs.Tensor
    # The first row of each iteration's run, and the row after its last, each as [iterations, 1].
    bounds: tuple[gs.Tensor, gs.Tensor]
    most_rows: int


class AllIterations:
    """`body` has the Loop's nodes in the opset of `graph`, which is 18 or later."""

    def __init__(
        self, counting: Counting, body: Graph, graph: Rewrite, most_rows: Callable[[str], int]
    ) -> None:
        self._most_rows = most_rows
        self._counting, self._graph, self._op = counting, graph, graph.op
        self._count = count_of_iterations(counting, graph)
        self._scopes = [body]
        self._values: dict[str, Iterations | _Runs] = {}
        self._bounds: dict[tuple[str, str], tuple[gs.Tensor, gs.Tensor]] = {}

    def stacked(self, name: str) -> gs.Tensor:
        """Its values in all the iterations, along a new first axis."""
        value = self._value(name)
        if isinstance(value, _Runs):
            raise Decline(f"the size of '{name}' differs from iteration to iteration")
        if value.rank is not None:
            return value.tensor
        op = self._op
        shape = op("Concat", op("Unsqueeze", self._count, [0]), op("Shape", value.tensor), axis=0)
        return op("Expand", value.tensor, shape)

    def _value(self, name: str) -> Iterations | _Runs:
        if name not in self._values:
            node = self._producer(name)
            if node is None:
                self._values[name] = self._given(name)
            else:
                self._values.update(zip(node.writes, self._computed(node), strict=True))
        return self._values[name]

    def _producer(self, name: str) -> Node | None:
        return next(filter(None, (each.producer(name) for each in self._scopes)), None)

    def _rank(self, name: str) -> int:
        if (rank := self._scopes[0].tensor(name).rank) is not None:
            return rank
        # ONNX gives up on the rank after a Slice whose bounds have no known length.
        node, ranks = self._producer(name), list[int]()
        if node and node.op == "If":
            ranks = [
                self._rank(body.outputs[node.outputs.index(name)]) for body in node.bodies.values()
            ]
        elif node and node.op in ELEMENTWISE:
            ranks = [max(map(self._rank, node.reads))]
        elif node and (
            node.op == "Slice" or (node.op in _REDUCTIONS and node.attrs.get("keepdims", 1))
        ):
            ranks = [self._rank(node.inputs[0])]
        if len(set(ranks)) != 1:
            raise Decline(f"the rank of '{name}' is unknown")
        return ranks[0]

    def _given(self, name: str) -> Iterations:
        graph, op, body = self._graph, self._op, self._scopes[0]
        if (start := self._counting.start_of(name)) is not None:
            iterations = op(
                "Reshape", op("Range", 0, self._count, 1), [-1, *[1] * self._rank(name)]
            )
            iterations = graph.cast(iterations, body.tensor(name).dtype)
            return Iterations(
                op("Add", iterations, graph.given(start)) if start else iterations, self._rank(name)
            )
        if (outer := self._counting.constant_through(name)) is None:
            raise Decline(f"'{name}' is carried from iteration to iteration")
        # Raising the body's opset may have made constants that the model lacks.
        is_new = body.is_constant(outer) and body.tensor(outer).small
        return Iterations(
            gs.Constant("constant", np.asarray(body.constant(outer)))
            if is_new
            else graph.given(outer)
        )

    def _computed(self, node: Node) -> Sequence[Iterations | _Runs]:
        if node.qualified_op == "If":
            return [self._chosen(node, n) for n, name in enumerate(node.outputs) if name]
        if node.bodies or is_random(node):
            raise Decline(f"it does not cover a {node.op} in the body")
        values = [self._value(name) if name else None for name in node.inputs]
        if any(isinstance(each, _Runs) for each in values):
            return [self._on_runs(node, values)]
        given = [each if isinstance(each, Iterations) else None for each in values]
        varies = [each is not None and each.rank is not None for each in given]
        tensors = [each.tensor if each else None for each in given]
        if not any(varies):
            return list(map(Iterations, self._again(node, tensors)))
        if node.qualified_op in ELEMENTWISE:
            rank = self._rank(node.outputs[0])
            return [
                Iterations(
                    self._again(
                        node, [self._widened(each, rank) if each else None for each in given]
                    )[0],
                    rank,
                )
            ]
        if node.qualified_op == "Shape":
            return [Iterations(self._again(node, [self._op("Gather", tensors[0], 0)])[0])]
        if node.qualified_op == "Slice" and not varies[0]:
            return [self._sliced_by_iteration(node)]
        results = self._along_later_axes(node, tensors, varies)
        return [
            Iterations(each, self._rank(name))
            for each, name in zip(results, node.writes, strict=True)
        ]

    def _again(self, node: Node, inputs: Sequence[Operand], **changes: object) -> list[gs.Tensor]:
        attrs = node.attrs | changes
        return self._graph.node(node.qualified_op, *inputs, outputs=len(node.writes), **attrs)

    def _widened(self, value: Iterations, rank: int) -> gs.Tensor:
        """So that it broadcasts against values of that rank, iteration by iteration."""
        if value.rank is None or value.rank == rank:
            return value.tensor
        return self._op("Unsqueeze", value.tensor, list(range(1, 1 + rank - value.rank)))

    def _along_later_axes(
        self, node: Node, tensors: list[gs.Tensor | None], varies: list[bool]
    ) -> list[gs.Tensor]:
        op, kind, attrs = self._op, node.qualified_op, node.attrs

        def later(axes: Sequence[int]) -> list[int]:
            return [axis + (axis >= 0) for axis in axes]

        if kind == "Gather" and varies == [False, True] and attrs.get("axis", 0) == 0:
            self._refuse_in_a_branch(node)
            return self._again(node, tensors)
        if kind == "Concat":
            return self._again(
                node, list(map(self.stacked, node.inputs)), axis=later([attrs["axis"]])[0]
            )
        if kind == "Resize" and not varies[-1] and crops_pictures(node, self._scope_of(node)):
            return [self._crops(node, tensors, varies[0])]
        if varies[0] and not any(varies[1:]):
            if kind in ("Gather", "Split"):
                return self._again(node, tensors, axis=later([attrs.get("axis", 0)])[0])
            if kind == "Transpose" and "perm" in attrs:
                return self._again(node, tensors, perm=[0, *later(attrs["perm"])])
            if kind == "Reshape" and not attrs.get("allowzero"):
                return self._again(node, [tensors[0], op("Concat", [0], tensors[1], axis=0)])
            position = 3 if kind == "Slice" else 1
            axes = self._axes(node, position)
            if kind in ("Slice", "Squeeze", "Unsqueeze", *_REDUCTIONS) and axes:
                given = [*tensors, None][:position]
                return self._again(node, [*given, later(axes), *tensors[position + 1 :]])
        raise Decline(f"it does not cover the {node.op} '{node.name}' in the body")

    def _scope_of(self, node: Node) -> Graph:
        return next(each for each in self._scopes if each.producer(node.writes[0]))

    def _axes(self, node: Node, position: int) -> list[int]:
        """Empty if they are not known."""
        body = self._scopes[0]
        if node.op == "Slice" and not node.input(3):
            source = self._producer(node.inputs[1])
            is_one = source and source.op == "Slice" and self._takes_one_row(source)
            return list(range((body.tensor(node.inputs[1]).dims or (bool(is_one),))[0]))
        values = body.constant(node.input(position))
        return [] if values is None else list(values.ravel().tolist())

    def _takes_one_row(self, node: Node) -> bool:
        return self._counting.is_one_more(node.inputs[2], node.inputs[1])

    def _is_a_lookup(self, node: Node) -> bool:
        """Whether a Slice of one row becomes a Gather.

        Out of range, a Gather fails and a Slice is empty. A reduction accepts the empty one.
        """
        readers = self._scope_of(node).readers(node.outputs[0])
        return (
            self._takes_one_row(node)
            and self._counting.is_never_negative(node.inputs[1])
            and not any(each.op in _REDUCTIONS and self._axes(each, 1) == [0] for each in readers)
        )

    def _refuse_in_a_branch(self, node: Node) -> None:
        """Both branches run for all iterations, but the If may be what keeps an index in range."""
        if self._scope_of(node) is not self._scopes[0]:
            raise Decline(f"the {node.op} '{node.name}' looks up a row in some turns only")

    def _crops(
        self, node: Node, tensors: list[gs.Tensor | None], has_own_pictures: bool
    ) -> gs.Tensor:
        graph, op, pictures, sizes = self._graph, self._op, tensors[0], tensors[3]
        assert pictures is not None
        assert sizes is not None
        rois = self.stacked(node.inputs[1])
        if not has_own_pictures:
            crops = cropped(graph, pictures, op("Unsqueeze", rois, [0]), sizes, node.attrs)
            return op("Transpose", crops, perm=[2, 0, 1, 3, 4])
        # Each iteration's batch shares its box, so it can go with the channels.
        iterations, batch, channels, height, width = (
            graph.size(pictures, axis) for axis in range(5)
        )
        merged = graph.reshape(pictures, iterations, (batch, channels), height, width)
        crops = cropped(graph, merged, op("Unsqueeze", rois, [1]), sizes, node.attrs)
        return graph.reshape(
            crops, iterations, batch, channels, graph.size(crops, 3), graph.size(crops, 4)
        )

    def _sliced_by_iteration(self, node: Node) -> Iterations | _Runs:
        op, data, rank = self._op, self._value(node.inputs[0]).tensor, self._rank(node.inputs[0])
        if self._axes(node, 3) != [0] or (node.input(4) and self._axes(node, 4) != [1]):
            raise Decline(f"the Slice '{node.name}' is not a run of rows")
        if self._is_a_lookup(node):
            # Past the end, a Slice is empty. A runtime guard sends such a request to the CPU.
            self._refuse_in_a_branch(node)
            return Iterations(op("Gather", data, self.stacked(node.inputs[1])), rank)
        outer = self._counting.constant_through(node.inputs[0]) or node.inputs[0]
        # Slices of one run share their bounds, which tells later nodes that their rows line up.
        if (key := (node.inputs[1], node.inputs[2])) not in self._bounds:
            length = self._graph.size(data, 0)
            given = (self._graph.cast(self.stacked(name), np.int64) for name in key)
            from_0 = (op("Where", op("Less", e, 0), op("Add", e, length), e) for e in given)
            start, end = (op("Max", op("Min", each, length), 0) for each in from_0)
            self._bounds[key] = start, end
        return _Runs(data, self._bounds[key], self._most_rows(outer))

    def _on_runs(
        self, node: Node, values: Sequence[Iterations | _Runs | None]
    ) -> Iterations | _Runs:
        runs, kind = [each for each in values if isinstance(each, _Runs)], node.qualified_op
        others = (each for each in values if isinstance(each, Iterations))
        if all(each.bounds is runs[0].bounds for each in runs) and all(
            e.rank is None for e in others
        ):
            if kind in _REDUCTIONS and self._axes(node, 1) == [0]:
                return self._reduced(node, runs[0])
            rank = self._rank(node.outputs[0])
            pairs = zip(node.inputs, values, strict=True)
            keeps_rows = (
                (
                    kind == "Gather"
                    and values[1] is runs[0] is runs[-1]
                    and not node.attrs.get("axis")
                )
                or (kind == "Unsqueeze" and all(axis % rank for axis in self._axes(node, 1) or [0]))
                or (
                    kind in ELEMENTWISE
                    and all((self._rank(n) == rank) == isinstance(e, _Runs) for n, e in pairs if e)
                )
            )
            if keeps_rows:
                return replace(
                    runs[0], tensor=self._again(node, [e.tensor if e else None for e in values])[0]
                )
        raise Decline(
            f"it does not cover the {node.op} '{node.name}' on rows that differ by iteration"
        )

    def _reduced(self, node: Node, runs: _Runs) -> Iterations:
        graph, op, rank = self._graph, self._op, self._rank(node.inputs[0])
        number = np.dtype(self._scopes[0].tensor(node.inputs[0]).dtype).type
        if not issubclass(number, np.floating):
            raise Decline("it covers reductions of real numbers")
        keeps = node.attrs.get("keepdims", 1)
        neutral = number(-np.inf if node.op == "ReduceMax" else 0)
        rows = op("Flatten", runs.tensor)
        sums = reduced_runs(graph, rows, runs.bounds, runs.most_rows, neutral)
        if node.op == "ReduceMean":
            counts = op("Max", op("Sub", *runs.bounds[::-1]), 1)
            sums = op("Div", sums, graph.cast(counts, number))
        shape = op("Concat", [0, *[1] * keeps], op("Shape", runs.tensor, start=1), axis=0)
        return Iterations(op("Reshape", sums, shape), rank - (not keeps))

    def _chosen(self, node: Node, position: int) -> Iterations | _Runs:
        """Both branches run for all iterations, and each iteration takes the result of its own."""
        op, bodies = self._op, [node.bodies[key] for key in ("then_branch", "else_branch")]
        self._scopes += [self._scopes[0].body(each) for each in bodies]
        names = [each.outputs[position] for each in bodies]
        condition, (one, other) = self.stacked(node.inputs[0]), map(self._value, names)
        if isinstance(one, _Runs) and isinstance(other, _Runs) and one.tensor is other.tensor:
            is_one = op("Reshape", condition, [-1, 1])
            start, end = (
                op("Where", is_one, *e) for e in zip(one.bounds, other.bounds, strict=True)
            )
            return replace(one, bounds=(start, end))
        rank = self._rank(node.outputs[position])
        condition = op("Reshape", condition, [-1, *[1] * rank])
        return Iterations(op("Where", condition, *map(self.stacked, names)), rank)
