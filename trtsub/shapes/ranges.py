"""Derives the range of every tensor, by following the model at its min, opt and max inputs.

TensorRT wants each of a profile's three points to be one consistent request. Following three
concrete requests gives that, which bounding each tensor by itself would not. A sweep of the
requests between them then widens the sizes that peak elsewhere, such as a padding's.
"""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from trtsub.feeds import Port
from trtsub.graph.index import Body, Graph, Node, describe_initializer, walk
from trtsub.graph.op_facts import DATA_SIZED, size_inputs
from trtsub.graph.tensors import Tensor
from trtsub.shapes.data_sizes import DataSizes, bound_of_op, size_sources
from trtsub.shapes.inference import Inference
from trtsub.shapes.input_ranges import Range, pinned_by_samples
from trtsub.shapes.operators import OperatorError, Operators
from trtsub.shapes.sweep.following import Extremes, Sweep
from trtsub.shapes.sweep.requests import requests_within

_MIN, _OPT, _MAX = range(3)
Points = tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]


@dataclass(frozen=True)
class Ranges:
    probes: tuple[Mapping[str, Tensor], ...]
    # The ranges that all others derive from.
    given_shapes: Mapping[str, Range]
    given_values: Mapping[str, Range]
    # For each tensor without a range, why it has none.
    causes: Mapping[str, str]
    warnings: tuple[str, ...]
    sweep: Sweep

    def typical(self, name: str) -> Tensor:
        return self.probes[_OPT].get(name) or Tensor()

    def shape(self, name: str) -> Points | None:
        points = _span([probe.get(name, Tensor()).dims for probe in self.probes])
        return points and _widened(points, self.sweep.extremes(name, of_values=False))

    def values(self, name: str) -> Points | None:
        tensors = [probe.get(name, Tensor()) for probe in self.probes]
        if any(
            t.value is None or not t.dtype.startswith("int") or t.value.ndim > 1 for t in tensors
        ):
            return None
        points = _span([tuple(np.ravel(t.value).tolist()) for t in tensors])  # type: ignore[arg-type]
        return points and _widened(points, self.sweep.extremes(name, of_values=True))

    def with_ranks(self, graph: Graph) -> dict[str, Tensor]:
        """Its tensors, with each unknown rank filled in where the whole range agrees on it."""
        ranked, varying = dict(graph.tensors), set[str]()
        for node in walk(graph.nodes):
            if self._squeezes_at_times(node) or not varying.isdisjoint(node.reads):
                varying.update(name for name in node.writes if ranked[name].shape is None)
        for name, tensor in graph.tensors.items():
            if tensor.shape is None and name not in varying and (points := self.shape(name)):
                ranked[name] = replace(tensor, shape=(None,) * len(points[_OPT]))
        return ranked

    def _squeezes_at_times(self, node: Node) -> bool:
        is_blind = node.qualified_op == "Squeeze" and not (node.input(1) or "axes" in node.attrs)
        low, _, high = (is_blind and self.shape(node.inputs[0])) or ((), (), ())
        return any(
            least <= 1 <= most and least < most for least, most in zip(low, high, strict=True)
        )


def derive_ranges(
    graph: Graph,
    ports: Sequence[Port],
    inputs: Mapping[str, Range],
    sizes: DataSizes,
    operators: Operators,
) -> Ranges:
    sources = size_sources(graph)
    sizes.observe_values(list(dict.fromkeys(root for roots in sources.values() for root in roots)))
    probes = [_Probe(graph, operators, sizes, sources, point) for point in (_MIN, _OPT, _MAX)]
    warnings = pinned_by_samples(graph, inputs)
    for probe, label in zip(probes, ("min", "opt", "max"), strict=True):
        probe.follow(inputs)
        failed = next((node for node in graph.nodes if node.name in probe.failures), None)
        if failed and inputs and not probe.guessed:
            warnings.append(
                f"At the {label} shapes, node '{failed.name}' is invalid, so the range may be "
                f"wrong for this model: {probe.failures[failed.name]}"
            )
    followed = tuple(probe.tensors for probe in probes)
    sweep = Sweep(graph, followed, operators)
    values = {name: each for name, each in sizes.values.items() if name in graph.inputs}
    if requests := requests_within(inputs, values, ports):
        sweep.run(*requests)
    return Ranges(
        probes=followed,
        sweep=sweep,
        given_shapes={**inputs, **sizes.shapes},
        given_values=sizes.values,
        causes={name: cause for probe in probes for name, cause in probe.causes.items()},
        warnings=tuple(warnings),
    )


class _Probe(Inference):
    """Inference for one request. Where data decides a size, it takes that point of its range."""

    def __init__(
        self,
        graph: Graph,
        operators: Operators,
        sizes: DataSizes,
        sources: Mapping[str, tuple[str, ...]],
        point: int,
    ) -> None:
        super().__init__(operators, dict(graph.tensors))
        self.causes: dict[str, str] = {}
        self.guessed = False
        self._graph, self._sizes, self._sources, self._point = graph, sizes, sources, point

    def follow(self, inputs: Mapping[str, Range]) -> None:
        for name in self._graph.defaults:
            self.tensors[name] = describe_initializer(self._graph.initializers[name])
        for name in self._graph.inputs:
            tensor = self.tensors[name]
            if name in inputs:
                tensor = replace(tensor, shape=inputs[name].points[self._point])
            self.tensors[name] = self._with_given_value(name, tensor)
        self.run(self._graph.nodes)

    def outputs_of(self, node: Node) -> Sequence[Tensor]:
        static = [self._graph.tensor(name) for name in node.writes]
        if not node.bodies and all(t.sized and not t.small for t in static):
            return static
        outputs = super().outputs_of(node)
        if not all(tensor.sized for tensor in outputs):
            outputs = self._by_trial(node) or outputs
        return [
            self._with_given_value(name, self._bounded(node, name, known, tensor))
            for name, known, tensor in zip(node.writes, static, outputs, strict=True)
        ]

    def either(self, one: Tensor, other: Tensor) -> Tensor:
        if one.dims is None or other.dims is None or one.rank != other.rank:
            return super().either(one, other)
        pick = min if self._point == _MIN else max
        return Tensor(one.dtype, tuple(map(pick, one.dims, other.dims)))

    def _body(self, body: Body, inputs: Sequence[Tensor]) -> list[Tensor]:
        ranged = []
        for name, tensor in zip(body.inputs, inputs, strict=True):
            if given := self._sizes.shapes.get(name):
                tensor = Tensor(tensor.dtype, given.points[self._point])
            elif not tensor.sized:
                self.causes[name] = f"'{name}' changes shape from turn to turn; give its shapes"
            ranged.append(tensor)
        return super()._body(body, ranged)

    def _by_trial(self, node: Node) -> Sequence[Tensor] | None:
        """Runs an op that ONNX has no shape rule for, unless data decides its size."""
        if (
            not (node.bodies or node.op in DATA_SIZED)
            and all(self.tensors[name].sized for name in node.reads)
            and all(self.tensors[name].value is not None for name in size_inputs(node))
        ):
            with contextlib.suppress(OperatorError):
                results = self.operators.run(node, self.tensors)
                # ONNX Runtime accepts some nodes that the schema does not, and has the last word.
                self.failures.pop(node.name, None)
                return [
                    replace(self._graph.tensor(name), items=result.items)
                    if result.shape is None
                    else result
                    for name, result in zip(node.writes, results, strict=True)
                ]
        return None

    def _bounded(self, node: Node, name: str, static: Tensor, tensor: Tensor) -> Tensor:
        if tensor.sized or static.sized:
            return tensor if tensor.sized else static
        inherited = next((self.causes[read] for read in node.reads if read in self.causes), None)
        given = self._sizes.shapes.get(name)
        bound = None if given or inherited else bound_of_op(node, self.tensors)
        if bound and (shape := _filled(node, tensor, self.tensors, bound[self._point != _MIN])):
            self.guessed = True
            return Tensor(tensor.dtype, shape)
        if not (given or inherited or tensor.container or node.name in self.failures):
            given = self._sizes.observed_shape(name, tensor)
        if given:
            self.guessed = True
            points = given.points[self._point]
            known = tensor.shape if tensor.rank == len(points) else None
            pairs = zip(known or points, points, strict=True)
            return Tensor(static.dtype, tuple(b if a is None else a for a, b in pairs))
        self.causes[name] = inherited or self._cause(node, name)
        return tensor if tensor.dtype else static

    def _cause(self, node: Node, name: str) -> str:
        if node.name in self.failures:
            return f"node '{node.name}' is invalid within the range: {self.failures[node.name]}"
        for deciding in size_inputs(node):
            if self.tensors[deciding].value is None and deciding in self._sources:
                return (
                    f"a size depends on the values of '{self._sources[deciding][0]}'; "
                    "give samples, or shape_values for that tensor"
                )
        return f"the shape of '{name}' depends on the data; give samples, or shapes for that tensor"

    def _with_given_value(self, name: str, tensor: Tensor) -> Tensor:
        given = self._sizes.values.get(name)
        if given is None or tensor.dims is None or tensor.size != len(given.points[_OPT]):
            return tensor
        self.guessed = True
        value = np.array(given.points[self._point], tensor.dtype).reshape(tensor.dims)
        return replace(tensor, value=value)


def _filled(
    node: Node, tensor: Tensor, tensors: Mapping[str, Tensor], size: int
) -> tuple[int, ...] | None:
    """The op's output shape, with `size` for the dimension that data decides."""
    data = list(tensors[node.inputs[0]].dims or ())
    axis: Any = node.attrs.get("axis", -1 if node.op == "TopK" else None)
    if node.op == "TopK" or (axis is not None and node.op == "Compress"):
        data[axis] = size
        return tuple(data)
    shape = (None,) if node.op == "Compress" else tensor.shape
    if shape is None or shape.count(None) != 1:
        return None
    return tuple(size if dim is None else dim for dim in shape)


def _span(points: Sequence[Sequence[Any] | None]) -> Points | None:
    known = [point for point in points if point is not None]
    if len(known) < len(points) or len(set(map(len, known))) > 1:
        return None
    return tuple(map(min, *known)), tuple(known[_OPT]), tuple(map(max, *known))


def _widened(points: Points, extremes: Extremes) -> Points:
    low, typical, high = points
    if len(extremes) != len(low):
        return points
    return (
        tuple(min(n, each[0]) if each else n for n, each in zip(low, extremes, strict=True)),
        typical,
        tuple(max(n, each[1]) if each else n for n, each in zip(high, extremes, strict=True)),
    )
