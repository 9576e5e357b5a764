"""Carries the columns through a graph, and takes the least and the most of each."""

import contextlib
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any

import numpy as np

from trtsub.ir.index import Graph, Node
from trtsub.ir.op_facts import READS_SHAPE_ONLY
from trtsub.ir.tensors import Tensor
from trtsub.shapes.inference.operators import OperatorError, Operators
from trtsub.shapes.symbolic import value_rules
from trtsub.shapes.symbolic.shape_rules import Call, NotKnown, SweptSize, output_dims
from trtsub.shapes.symbolic.shapes import named_dims
from trtsub.values import Array

_LONGEST_VALUE = 16
# For each dimension or value, its least and most, or None.
Extremes = list[tuple[int, int] | None]


class _Column:
    """One size, for each request. Equal sizes share a column, so repeated layers are
    followed once.
    """

    def __init__(self, size: SweptSize) -> None:
        self.size = size


@dataclass(frozen=True)
class _Swept:
    dims: tuple[_Column, ...] | None = None
    values: tuple[_Column, ...] | None = None


@dataclass(eq=False)
class _Scope:
    """The requests that reach a graph or a body, and that none of its nodes refuses."""

    valid: Any
    outer: "_Scope | None" = None
    extremes: dict[_Column, tuple[int, int] | None] = field(default_factory=dict)

    def requests(self) -> Any:
        return self.valid & self.outer.requests() if self.outer else self.valid


class Sweep:
    """`probes` are the same graph at the min, opt and max, which give each tensor's rank."""

    def __init__(
        self, graph: Graph, probes: Sequence[Mapping[str, Tensor]], operators: Operators
    ) -> None:
        self._graph, self._probes, self._operators = graph, probes, operators
        self._columns: dict[bytes, _Column] = {}
        self._swept: dict[str, _Swept] = {}
        self._scopes: dict[str, _Scope] = {}
        self._known: dict[Hashable, tuple[list[_Swept], Any]] = {}

    def run(
        self, dims: Mapping[str, Sequence[SweptSize]], values: Mapping[str, Sequence[SweptSize]]
    ) -> None:
        """Follows the graph, given the dimensions and the values of its inputs in each request."""
        scope = _Scope(np.True_)
        for name in {*dims, *values}:
            given = self._shared(dims[name]) if name in dims else self._of(name).dims
            self._swept[name] = _Swept(
                given, self._shared(values[name]) if name in values else None
            )
        with np.errstate(all="ignore"):
            self._follow(self._graph.nodes, scope)

    def extremes(self, name: str, of_values: bool) -> Extremes:
        swept, scope = self._swept.get(name), self._scopes.get(name)
        columns = (swept.values if of_values else swept.dims) if swept and scope else None
        for column in columns or ():
            assert scope
            if column not in scope.extremes:
                sizes, requests = np.broadcast_arrays(column.size, scope.requests())
                seen = sizes[requests & (np.abs(sizes) < 2**53)]
                scope.extremes[column] = (int(seen.min()), int(seen.max())) if seen.size else None
        return [scope.extremes[column] for column in columns or () if scope]

    def _follow(self, nodes: Iterable[Node], scope: _Scope) -> None:
        for node in nodes:
            if node.bodies:
                results = self._control_flow(node, scope)
            else:
                key = (
                    node.kind,
                    *(self._of(name) for name in node.inputs if name),
                    *map(self._seen, node.writes),
                )
                if key not in self._known:
                    self._known[key] = self._outputs(node)
                results, faults = self._known[key]
                if faults is not None:
                    scope.valid = scope.valid & ~faults
            self._swept.update(zip(node.writes, results, strict=True))
            self._scopes.update(dict.fromkeys(node.writes, scope))

    def _control_flow(self, node: Node, scope: _Scope) -> list[_Swept]:
        condition = self._of(node.inputs[0]).values if node.op == "If" else None
        chosen = condition[0].size if condition else np.nan
        for key, body in node.bodies.items():
            inner = _Scope(np.not_equal(chosen, key != "then_branch"), scope)
            self._swept.update({name: _Swept(self._guessed(name, node)) for name in body.inputs})
            self._scopes.update(dict.fromkeys(body.inputs, inner))
            self._follow(body.nodes, inner)
        if not condition:
            return [_Swept(self._guessed(name, node)) for name in node.writes]

        def either(one: Any, other: Any) -> tuple[_Column, ...] | None:
            if one is None or other is None or len(one) != len(other):
                return None
            pairs = zip(one, other, strict=True)
            return self._shared(np.where(chosen, a.size, b.size) for a, b in pairs)

        branches = (map(self._of, node.bodies[k].outputs) for k in ("then_branch", "else_branch"))
        return [
            _Swept(either(one.dims, other.dims), either(one.values, other.values))
            for name, one, other in zip(node.outputs, *branches, strict=True)
            if name
        ]

    def _outputs(self, node: Node) -> tuple[list[_Swept], Any]:
        call = Call(node, partial(self._sizes, node, "dims"), partial(self._sizes, node, "values"))
        ruled = [dims for name, dims in zip(node.outputs, output_dims(call), strict=False) if name]
        shapes = list(map(self._shared, ruled)) or self._without_a_rule(node)
        faults = [*call.faults, *(each.size < 0 for dims in shapes for each in dims or ())]
        is_faulty = reduce(np.logical_or, faults, np.False_)
        values: Sequence[Any] = [None] * len(shapes)
        if all(self._is_small(name) for name in node.writes):
            with contextlib.suppress(NotKnown, OperatorError):
                values = self._values(node, call) or values
        return list(map(_Swept, shapes, values)), is_faulty if is_faulty.any() else None

    def _without_a_rule(self, node: Node) -> list[Any]:
        """ONNX's schemas carry named dimensions through most ops."""
        given: dict[str, Any] = {
            name: dims and [int(c.size) if _is_number(c.size) else c for c in dims]
            for name in node.reads
            for dims in [self._of(name).dims]
        }
        found, shapes = named_dims(node, self._graph, given), []
        for n, name in enumerate(node.writes):
            dims = guessed = self._guessed(name, node)
            if guessed and found and (named := found[n]) and len(named) == len(guessed):
                dims = tuple(
                    guess if each is None else self._column(each) if isinstance(each, int) else each
                    for each, guess in zip(named, guessed, strict=True)
                )
            shapes.append(dims)
        return shapes

    def _guessed(self, name: str, node: Node) -> tuple[_Column, ...] | None:
        """Each dimension as a linear function of an input's, if it is one at the three probes."""
        inputs = [
            (axis, np.array(seen), column)
            for read in node.reads
            for axis, (seen, column) in enumerate(
                zip(self._seen(read) or (), self._of(read).dims or (), strict=False)
            )
        ]

        def guess(axis: int, seen: Array) -> SweptSize:
            near = sorted(inputs, key=lambda each: each[0] != axis)
            for _, theirs, column in near:
                if (theirs == seen).all() and (np.ptp(seen) or not _is_number(column.size)):
                    return column.size
            for _, theirs, column in near:
                if rise := theirs[2] - theirs[0]:
                    line = partial(np.interp, xp=theirs[::2], fp=seen[::2])
                    slope = (seen[2] - seen[0]) / rise
                    if slope and line(theirs[1]) == seen[1]:
                        found = seen[0] + slope * (column.size - theirs[0])
                        return np.where(found % 1 == 0, found, np.nan)
            return np.nan if np.ptp(seen) else seen[0]

        static = self._graph.tensor(name).shape
        if (probed := self._seen(name)) is None:
            return (
                None if static is None else self._shared(np.nan if n is None else n for n in static)
            )
        fixed = static or [None] * len(probed)
        return self._shared(
            guess(axis, np.array(seen)) if size is None else size
            for axis, (seen, size) in enumerate(zip(probed, fixed, strict=False))
        )

    def _values(self, node: Node, call: Call) -> list[tuple[_Column, ...]] | None:
        op, result = node.qualified_op, self._probes[1][node.writes[0]]
        if op in READS_SHAPE_ONLY:
            dims = call.dims(0)[node.attrs.get("start") : node.attrs.get("end")]
            return [self._shared(dims if op == "Shape" else [reduce(np.multiply, dims, 1.0)])]
        if op in value_rules.MOVES:
            return self._moved(node)
        if op in value_rules.REDUCTIONS and result.size == 1 and call.values(0):
            step = partial(value_rules.computed, value_rules.REDUCTIONS[op], False, result.dtype)
            return [self._shared([reduce(step, call.values(0))])]
        if not value_rules.has_function(node):
            return None
        step = partial(value_rules.computed, op, bool(node.attrs.get("fmod")), result.dtype)
        operands = np.broadcast(*(self._arranged(name) for name in node.inputs))
        return [self._shared(step(*(each.size for each in together)) for together in operands)]

    def _moved(self, node: Node) -> list[tuple[_Column, ...]]:
        """The values after an op that only rearranges them. ONNX Runtime runs it on their
        positions.
        """
        pool: list[_Column] = []
        tensors = {}
        for position, name in enumerate(node.inputs):
            if name and name not in tensors:
                columns = self._arranged(name)
                if position == 0 or node.op == "Concat":
                    value = np.arange(len(pool), len(pool) + columns.size).reshape(columns.shape)
                    tensors[name] = Tensor.of_array(value)
                    pool += columns.ravel().tolist()
                elif all(_is_number(each.size) for each in columns.flat):
                    tensors[name] = self._probes[1][name]
                else:
                    raise NotKnown
        results = [each.value for each in self._operators.run(node, tensors)]
        if any(each is None for each in results):
            raise NotKnown
        return [tuple(pool[n] for n in np.ravel(each)) for each in results]  # type: ignore[arg-type]

    def _arranged(self, name: str) -> Array:
        values, typical = self._of(name).values, self._probes[1].get(name)
        if values is None or typical is None or typical.dims is None or typical.size != len(values):
            raise NotKnown
        return np.array(values, object).reshape(typical.dims)

    def _sizes(self, node: Node, kind: str, position: int) -> list[SweptSize]:
        if (columns := getattr(self._of(node.input(position)), kind)) is None:
            raise NotKnown
        return [each.size for each in columns]

    def _of(self, name: str) -> _Swept:
        """A tensor that no node has written is a constant, or an input of one shape."""
        if name not in self._swept:
            tensor = self._probes[1].get(name, Tensor())
            is_known = tensor.value is not None and self._is_small(name)
            self._swept[name] = _Swept(
                None if tensor.dims is None else self._shared(tensor.dims),
                self._shared(np.ravel(tensor.value)) if is_known else None,  # type: ignore[arg-type]
            )
        return self._swept[name]

    def _seen(self, name: str) -> tuple[tuple[int, ...], ...] | None:
        """Each dimension at the min, opt and max."""
        shapes: list[Any] = [probe.get(name, Tensor()).dims for probe in self._probes]
        is_ranked = None not in shapes and len(set(map(len, shapes))) == 1
        return tuple(zip(*shapes, strict=True)) if is_ranked else None

    def _is_small(self, name: str) -> bool:
        tensor, seen = self._probes[1].get(name, Tensor()), self._seen(name)
        is_number = tensor.dtype.startswith(("bool", "float16", "float32", "float64", "int"))
        is_fixed = seen is not None and all(len(set(each)) == 1 for each in seen)
        return is_number and is_fixed and tensor.size <= _LONGEST_VALUE and not tensor.exotic

    def _shared(self, sizes: Iterable[SweptSize]) -> tuple[_Column, ...]:
        return tuple(map(self._column, sizes))

    def _column(self, size: SweptSize) -> _Column:
        size = np.asarray(size, float)
        if size.ndim and ((size == size[0]).all() or np.isnan(size).all()):
            size = size[0, ...]
        return self._columns.setdefault(size.tobytes(), _Column(size[()]))


def _is_number(size: SweptSize) -> bool:
    return not np.ndim(size) and not np.isnan(size)
