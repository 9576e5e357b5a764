"""Evaluates each size for thousands of requests at once, to find those that peak inside a range.

A column is a float64 array with a size for each request, or one number if all agree. NaN is a size
that is not known.
"""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from trtsub.ir.index import Graph, Node
from trtsub.ir.tensors import Tensor
from trtsub.shapes.symbolic.arithmetic import NotKnown, applied
from trtsub.shapes.symbolic.expressions import (
    LARGEST_SIZE,
    Evaluation,
    Scalar,
    unknown,
    unknown_real,
)
from trtsub.shapes.symbolic.shapes import SymbolicShapes, numbers_in
from trtsub.values import Array

Column = Any
# For each dimension or value, its least and most, or None.
Extremes = list[tuple[int, int] | None]


@dataclass(eq=False)
class _Scope:
    """The requests that reach a graph or a body, and that none of its nodes refuses."""

    valid: Any
    outer: "_Scope | None" = None
    # The conditions and the dimensions that `valid` has been narrowed by.
    conditions: set[Scalar] = field(default_factory=set)
    sizes: set[Scalar] = field(default_factory=set)
    extremes: dict[Scalar, tuple[int, int] | None] = field(default_factory=dict)

    def requests(self) -> Any:
        return self.valid & self.outer.requests() if self.outer else self.valid


class Sweep:
    """`probes` are the same graph at the min, opt and max. They fill in what no rule gives."""

    def __init__(self, graph: Graph, probes: Sequence[Mapping[str, Tensor]]) -> None:
        self._graph, self._probes = graph, probes
        self._shapes, self._column = SymbolicShapes({}), Evaluation({})
        self._unknowns: dict[bytes, Scalar] = {}
        self._scopes: dict[str, _Scope] = {}

    def run(
        self, dims: Mapping[str, Sequence[Column]], values: Mapping[str, Sequence[Column]]
    ) -> None:
        """Follows the graph, given the dimensions and the values of its inputs in each request."""
        for name in (*self._graph.inputs, *self._graph.defaults):
            typical = self._probes[1].get(name, Tensor())
            given = self._sizes(dims[name]) if name in dims else typical.dims
            if name in values:
                numbers = [self._scalar(each, "float" in typical.dtype) for each in values[name]]
                self._shapes.define(name, given, numbers)
            else:
                value = typical.value
                self._shapes.define(name, given, None if value is None else numbers_in(value))
        with np.errstate(all="ignore"):
            self._follow(self._graph.nodes, _Scope(np.True_))

    def extremes(self, name: str, of_values: bool) -> Extremes:
        if (scope := self._scopes.get(name)) is None:
            return []
        scalars = (self._shapes.values if of_values else self._shapes.dims)(name, self._graph)
        for each in scalars or ():
            if each not in scope.extremes:
                column = np.asarray(self._column(each), float)
                sizes, requests = np.broadcast_arrays(column, scope.requests())
                seen = sizes[requests & (np.abs(sizes) < 2**53)]
                scope.extremes[each] = (int(seen.min()), int(seen.max())) if seen.size else None
        return [scope.extremes[each] for each in scalars or ()]

    def _follow(self, nodes: Iterable[Node], scope: _Scope) -> None:
        for node in nodes:
            for each in {*self._shapes.follow_one(node, self._graph)} - scope.conditions:
                scope.conditions.add(each)
                scope.valid = scope.valid & (self._column(each) != 0)
            if node.bodies:
                self._follow_bodies(node, scope)
            for name in node.writes:
                self._complete(name, node, scope)

    def _follow_bodies(self, node: Node, scope: _Scope) -> None:
        shapes, graph = self._shapes, self._graph
        condition = shapes.values(node.inputs[0], graph) if node.op == "If" else None
        chosen = self._column(condition[0]) if condition else np.nan
        for key, body in node.bodies.items():
            # A condition that is not known is NaN, with which a request reaches both branches.
            reaches_the_body = np.not_equal(chosen, 0 if key == "then_branch" else 1)
            inner = _Scope(reaches_the_body, scope)
            for name in body.inputs:
                self._complete(name, node, inner)
            self._follow(body.nodes, inner)
        if not condition:
            return

        def either(dtype: str, one: Any, other: Any) -> Any:
            if one is not None and other is not None and len(one) == len(other):
                with contextlib.suppress(NotKnown):
                    return tuple(map(partial(applied, "Where", dtype, condition[0]), one, other))
            return None

        branches = (node.bodies[key].outputs for key in ("then_branch", "else_branch"))
        for name, *both in zip(node.outputs, *branches, strict=True):
            dims = either("int64", *(shapes.dims(each, graph) for each in both))
            values = either(graph.tensor(name).dtype, *(shapes.values(e, graph) for e in both))
            shapes.define(name, dims, values)

    def _complete(self, name: str, node: Node, scope: _Scope) -> None:
        """Guesses the sizes that no rule gives, and drops requests in which one is negative."""
        self._scopes[name], dims = scope, self._shapes.dims(name, self._graph)
        for each in self._shapes.values(name, self._graph) or ():
            # Evaluating them in order keeps the recursion shallow.
            self._column(each)
        if dims is not None and scope.sizes.issuperset(dims):
            return
        seen = self._seen(name)
        if dims is None and seen is not None:
            dims = tuple(unknown(f"{name}:{axis}") for axis in range(len(seen)))
        completed = list(dims or ())
        for axis, size in enumerate(completed):
            column = np.asarray(self._column(size), float)
            is_new = size not in scope.sizes and seen and len(seen) == len(completed)
            if is_new and seen and np.isnan(column).any():
                guess = self._guessed(axis, np.array(seen[axis]), node)
                column = np.where(np.isnan(column), guess, column)
                completed[axis] = size if np.isnan(column).all() else self._sizes([column])[0]
            scope.valid = scope.valid & ~(column < 0)
        scope.sizes.update(completed)
        self._shapes.define(name, None if dims is None else tuple(completed))

    def _guessed(self, axis: int, seen: Array, node: Node) -> Column:
        """A dimension as a linear function of an input's, if it is one at the three probes."""
        inputs = [
            (own != axis, np.array(theirs), self._column(size))
            for name in node.reads
            for own, (theirs, size) in enumerate(
                zip(
                    self._seen(name) or (), self._shapes.dims(name, self._graph) or (), strict=False
                )
            )
        ]
        inputs.sort(key=lambda each: each[0])
        for _, theirs, column in inputs:
            if (theirs == seen).all() and (np.ptp(seen) or np.ndim(column) or np.isnan(column)):
                return column
        for _, theirs, column in inputs:
            if rise := theirs[2] - theirs[0]:
                slope = (seen[2] - seen[0]) / rise
                if slope and np.interp(theirs[1], theirs[::2], seen[::2]) == seen[1]:
                    found = seen[0] + slope * (column - theirs[0])
                    return np.where(found % 1 == 0, found, np.nan)
        return np.nan if np.ptp(seen) else seen[0]

    def _seen(self, name: str) -> tuple[tuple[int, ...], ...] | None:
        """Each dimension at the min, opt and max."""
        shapes: list[Any] = [probe.get(name, Tensor()).dims for probe in self._probes]
        is_ranked = None not in shapes and len(set(map(len, shapes))) == 1
        return tuple(zip(*shapes, strict=True)) if is_ranked else None

    def _sizes(self, columns: Iterable[Column]) -> tuple[Any, ...]:
        return tuple(self._scalar(each, is_real=False) for each in columns)

    def _scalar(self, given: Column, is_real: bool) -> Scalar:
        """A number if the column has just one, or else the unknown that stands for the column."""
        column = np.asarray(given, float)
        low, high = float(column.min()), float(column.max())
        if low == high:
            return low if is_real else int(low)
        if (key := column.tobytes() + bytes([is_real])) not in self._unknowns:
            name = f"column {len(self._unknowns)}"
            low, high = (-LARGEST_SIZE, LARGEST_SIZE) if np.isnan(low) else (low, high)
            self._unknowns[key] = (
                unknown_real(name, low, high) if is_real else unknown(name, int(low), int(high))
            )
            self._column.values[name] = column
        return self._unknowns[key]
