"""Derives the range of every tensor, by following the model at its min, opt and max inputs.

TensorRT wants each of a profile's three points to be one consistent request. Following three
concrete requests gives that, which bounding each tensor by itself would not. A sweep of the
requests between them then widens the sizes that peak elsewhere, such as a padding's.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from trtsub.backends.protocol import Points
from trtsub.ir.index import Graph, Node, walk
from trtsub.ir.tensors import Tensor
from trtsub.requests.feeds import Port
from trtsub.shapes.inference.operators import Operators
from trtsub.shapes.ranges.data_sizes import DataSizes, sized_by_data
from trtsub.shapes.ranges.input_ranges import Range, pinned_by_samples
from trtsub.shapes.ranges.probe import OPT, follow_points
from trtsub.shapes.ranges.sweep import Extremes, Sweep
from trtsub.shapes.ranges.sweep_requests import requests_within
from trtsub.shapes.ranges.validity import check_points, first_fault


@dataclass(frozen=True)
class ProfileRanges:
    """The ranges in one optimization profile."""

    probes: tuple[Mapping[str, Tensor], ...]
    # The ranges that all others derive from.
    given_shapes: Mapping[str, Range]
    given_values: Mapping[str, Range]
    # For each tensor without a range, why it has none.
    causes: Mapping[str, str]
    warnings: tuple[str, ...]
    sweep: Sweep

    def shape(self, name: str) -> Points | None:
        points = _span([probe.get(name, Tensor()).dims for probe in self.probes])
        return points and _widened(points, self.sweep.extremes(name, of_values=False))

    def values(self, name: str) -> Points | None:
        tensors = [probe.get(name, Tensor()) for probe in self.probes]
        # A grid that a request gives may have a row for each picture.
        rank = 2 if name in self.given_values else 1
        if any(
            t.value is None or not t.dtype.startswith("int") or t.value.ndim > rank for t in tensors
        ):
            return None
        points = _span([tuple(np.ravel(t.value).tolist()) for t in tensors])  # type: ignore[arg-type]
        return points and _widened(points, self.sweep.extremes(name, of_values=True))


@dataclass(frozen=True)
class Ranges:
    """What holds in every profile. The first is the typical one, and gives each opt."""

    # The only one is called "", unless the user named some.
    profiles: Mapping[str, ProfileRanges]

    @property
    def first(self) -> ProfileRanges:
        return next(iter(self.profiles.values()))

    @property
    def probes(self) -> list[Mapping[str, Tensor]]:
        return [probe for each in self.profiles.values() for probe in each.probes]

    @cached_property
    def causes(self) -> dict[str, str]:
        return {n: cause for each in self.profiles.values() for n, cause in each.causes.items()}

    @property
    def warnings(self) -> list[str]:
        return [
            f"In profile '{name}': {warning}" if name else warning
            for name, each in self.profiles.items()
            for warning in each.warnings
        ]

    def typical(self, name: str) -> Tensor:
        return self.first.probes[OPT].get(name) or Tensor()

    def shape(self, name: str) -> Points | None:
        return spanning([each.shape(name) for each in self.profiles.values()])

    def values(self, name: str) -> Points | None:
        return spanning([each.values(name) for each in self.profiles.values()])

    def with_ranks(self, graph: Graph) -> dict[str, Tensor]:
        """Its tensors, with each unknown rank filled in where the whole range agrees on it.

        So is the last size of what the ops outside ONNX's domain read, which their converters need.
        """
        ranked, varying = dict(graph.tensors), set[str]()
        for node in walk(graph.nodes):
            if self._squeezes_at_times(node) or not varying.isdisjoint(node.reads):
                varying.update(name for name in node.writes if ranked[name].shape is None)
        for name, tensor in graph.tensors.items():
            if tensor.shape is None and name not in varying and (points := self.shape(name)):
                ranked[name] = replace(tensor, shape=(None,) * len(points[OPT]))
        read = {name for node in walk(graph.nodes) if node.domain for name in node.reads}
        for name in read and (read - sized_by_data(graph)):
            shape, points = ranked[name].shape, self.shape(name)
            if shape and points and len(shape) == len(points[0]) and points[0][-1] == points[2][-1]:
                ranked[name] = replace(ranked[name], shape=(*shape[:-1], points[0][-1]))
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
) -> ProfileRanges:
    probes = list(follow_points(graph, inputs, sizes, operators))
    doubts = check_points(graph, ports, inputs, probes, sizes.cpu)
    followed = tuple(probe.tensors for probe in probes)
    sweep = Sweep(graph, followed)
    values = {name: each for name, each in sizes.values.items() if name in graph.inputs}
    if requests := requests_within(inputs, values, ports):
        sweep.run(*requests)

    def takes(other: Mapping[str, Range]) -> bool:
        """A fault between two varying tensors may go away once the other one changes too."""
        _, typical = islice(follow_points(graph, other, sizes, operators), 2)
        fault = first_fault(graph, typical)
        return fault is None or sum(not graph.is_constant(each) for each in fault.node.reads) > 1

    return ProfileRanges(
        probes=followed,
        sweep=sweep,
        given_shapes={**sizes.shapes, **inputs},
        given_values=sizes.values,
        causes={name: cause for probe in probes for name, cause in probe.causes.items()},
        warnings=(*pinned_by_samples(ports, inputs, takes), *doubts),
    )


def spanning(ranges: Sequence[Sequence[Sequence[Any]] | None]) -> Points | None:
    """The range that holds them all, with the first one's opt. None if their lengths differ."""
    known = [each for each in ranges if each]
    return _span([point for each in known for point in each]) if all(ranges) else None


def _span(points: Sequence[Sequence[Any] | None]) -> Points | None:
    known = [point for point in points if point is not None]
    if len(known) < len(points) or len(set(map(len, known))) > 1:
        return None
    return tuple(map(min, *known)), tuple(known[OPT]), tuple(map(max, *known))


def _widened(points: Points, extremes: Extremes) -> Points:
    low, typical, high = points
    if len(extremes) != len(low):
        return points
    return (
        tuple(min(n, each[0]) if each else n for n, each in zip(low, extremes, strict=True)),
        typical,
        tuple(max(n, each[1]) if each else n for n, each in zip(high, extremes, strict=True)),
    )
