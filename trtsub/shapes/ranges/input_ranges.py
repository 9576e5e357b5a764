"""The range of each model input, from the user's `shapes` or `dims`, or from samples."""

import operator
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trtsub.errors import OptionError, listing, suggestion
from trtsub.ir.index import Graph
from trtsub.ir.patterns import matching_glob
from trtsub.ir.tensors import Tensor
from trtsub.requests.feeds import Port
from trtsub.shapes.ranges.dimensions import (
    LARGEST_SIZE,
    Derivation,
    Dimensions,
    MinOptMax,
    derive,
    is_affected,
)
from trtsub.shapes.ranges.samples import Samples

Dims = tuple[int, ...]


@dataclass(frozen=True)
class Range:
    """The min, opt and max of a shape, or of the values of a shape tensor."""

    points: tuple[tuple[Any, ...], ...]
    source: str
    # For an input: the axes that follow from other dimensions, and those that samples gave.
    derived: Mapping[int, Derivation] = field(default_factory=dict)
    sampled: tuple[int, ...] = ()

    @staticmethod
    def spanning(seen: Sequence[Sequence[Any]], samples: Samples) -> "Range":
        table = np.array(seen)
        points = (table.min(axis=0), table[samples.typical], table.max(axis=0))
        return Range(tuple(tuple(point.tolist()) for point in points), "samples")


@dataclass(frozen=True)
class Given:
    """The ranges that the user gave for one profile."""

    dims: Dimensions
    shapes: Mapping[str, Range]
    values: Mapping[str, Range] = field(default_factory=dict)
    # For the inputs whose `shapes` are only a default, the dims that override those.
    overriding: Mapping[str, Dimensions] = field(default_factory=dict)

    def overridden_by(self, own: "Given") -> "Given":
        return Given(
            {**self.dims, **own.dims},
            {**self.shapes, **own.shapes},
            {**self.values, **own.values},
            {name: own.dims for name in self.shapes if name not in own.shapes},
        )


class NoInputRange(Exception):
    def __init__(self, inputs: Sequence[str]) -> None:
        self.inputs = inputs


def read_ranges(option: str, given: Mapping[str, Any] | None, graph: Graph) -> dict[str, Range]:
    """Checks the `shapes` or `shape_values` option. A name wins, then the first glob."""
    if not isinstance(given, Mapping | None):
        raise OptionError(f"{option} maps names to ranges, as in {{'x': (min, opt, max)}}.")
    ranges = {}
    for key, value in (given or {}).items():
        for name in _named_by(option, key, graph):
            if name == key or not (name in ranges or name in (given or ())):
                tensor = graph.tensor(name)
                values_of = tensor if option == "shape_values" else None
                ranges[name] = Range(_points(f"{option} of '{name}'", value, values_of), option)
                if option == "shapes":
                    _check_shape(name, ranges[name].points, tensor)
    return ranges


def _named_by(option: str, key: str, graph: Graph) -> list[str]:
    if key in graph.tensors:
        return [key]
    if matches := [name for name in graph.inputs if matching_glob(name, [str(key)])]:
        return matches
    fault = "matches no input" if re.search(r"[*?[]", str(key)) else "is no input or tensor"
    raise OptionError(
        f"{option} names '{key}', which {fault} of the model."
        f"{suggestion(key, graph.inputs)} The inputs are: {listing(graph.inputs)}."
    )


def input_ranges(
    graph: Graph, ports: Sequence[Port], given: Given, samples: Samples
) -> dict[str, Range]:
    """Each dimension is from `shapes`, or else from `dims`, or else from the samples."""
    dynamic = [
        name
        for name in graph.inputs
        if not graph.tensor(name).sized
        and graph.tensor(name).container is None
        and graph.readers(name)
    ]
    sampled = _sampled([name for name in dynamic if name not in given.shapes], samples)
    elsewhere = sizes_by_label(ports, sampled) | sizes_by_label(ports, given.shapes)
    ranges, missing = {}, []
    for port in ports:
        name, base = port.name, given.shapes.get(port.name) or sampled.get(port.name)
        if name in dynamic or base:
            deciding = given.overriding.get(name, {}) if name in given.shapes else given.dims
            if found := _combined(port, base, deciding, given.dims, elsewhere):
                ranges[name] = found
            else:
                missing.append(name)
    if missing:
        raise NoInputRange(missing)
    return ranges


def sizes_by_label(ports: Sequence[Port], ranges: Mapping[str, Range]) -> dict[str, MinOptMax]:
    """The sizes of each named dimension. Where inputs disagree, the first input counts."""
    return {
        label: sizes
        for port in reversed(ports)
        if port.name in ranges
        for label, sizes in zip(port.shape or (), _axes(ranges[port.name]), strict=False)
        if isinstance(label, str)
    }


def _axes(found: Range) -> list[MinOptMax]:
    return list(zip(*found.points, strict=True))


def _sampled(names: Sequence[str], samples: Samples) -> dict[str, Range]:
    seen = [{name: feed[name].shape for name in names} for feed in (samples if names else ())]
    ranges = {}
    for name in names if seen else ():
        if len({len(shapes[name]) for shapes in seen}) > 1:
            raise OptionError(f"The samples give '{name}' different ranks. Give its shapes.")
        ranges[name] = Range.spanning([shapes[name] for shapes in seen], samples)
    return ranges


def _combined(
    port: Port,
    base: Range | None,
    deciding: Dimensions,
    dims: Dimensions,
    elsewhere: Mapping[str, MinOptMax],
) -> Range | None:
    """`base`, but for the dimensions that `deciding` affects. None if one has no range."""
    if port.shape is None and base is None:
        return None
    labels = port.shape or [None] * (len(base.points[0]) if base else 0)
    axes: list[Dims] = []
    sources, derived, sampled = set(), {}, []
    for axis, label in enumerate(labels):
        if isinstance(label, int):
            axes.append((label,) * 3)
            continue
        is_named = label is not None and is_affected(label, deciding)
        if is_named and isinstance(sizes := dims.get(str(label)), tuple):
            axes.append(sizes)
            sources.add("dims")
        elif is_named and (found := derive(str(label), dims, elsewhere)):
            axes.append(tuple(map(int, found.points)))
            sources.add("dims")
            derived[axis] = found
        elif base:
            axes.append(_axes(base)[axis])
            sources.add(base.source)
            sampled += [axis] * (base.source == "samples")
        else:
            return None
    if base and not sources:
        return base
    points = tuple(tuple(sizes[point] for sizes in axes) for point in range(3))
    return Range(points, " and ".join(sorted(sources)), derived, tuple(sampled))


def pinned_by_samples(
    ports: Sequence[Port], ranges: Mapping[str, Range], takes: Callable[[dict[str, Range]], bool]
) -> list[str]:
    """A warning for each dimension with one size in the samples, if the model `takes` another."""
    pinned = defaultdict(list)
    for port in ports:
        for axis in ranges[port.name].sampled if port.name in ranges else ():
            low, _, high = _axes(ranges[port.name])[axis]
            if low == high:
                pinned[(port.shape and port.shape[axis]) or axis, low].append((port.name, axis))

    def doubled(dimensions: Sequence[tuple[str, int]]) -> dict[str, Range]:
        changed = dict(ranges)
        for name, axis in dimensions:
            points = ((*e[:axis], 2 * e[axis], *e[axis + 1 :]) for e in changed[name].points)
            changed[name] = Range(tuple(points), "samples")
        return changed

    return [
        f"The samples pin dimension {label!r} to {size}, in "
        f"{listing((repr(name) for name, _ in dimensions), 3)}. Other sizes will run on the CPU: "
        f"add samples, or give {'dims' if isinstance(label, str) else 'shapes'}."
        for (label, size), dimensions in pinned.items()
        if takes(doubled(dimensions))
    ]


def _points(about: str, value: Any, values_of: Tensor | None) -> tuple[tuple[Any, ...], ...]:
    fractional = values_of is not None and values_of.dtype.startswith("float")
    number: Callable[[Any], Any] = float if fractional else operator.index
    try:
        table = np.array(value, object)
        if values_of is not None and values_of.size == 1 and table.shape in ((), (3,)):
            table = table.reshape(-1, 1)
        rows = np.broadcast_to(table, (3, table.shape[-1]))
        points = tuple(tuple(number(size) for size in row) for row in rows)
    except (TypeError, ValueError, IndexError) as error:
        raise OptionError(
            f"{about} must be whole numbers: one list, or (min, opt, max) of equal length. "
            f"Got {value!r}."
        ) from error
    if values_of is not None and values_of.sized and len(points[0]) != values_of.size:
        raise OptionError(f"{about} needs {values_of.size} values, not {len(points[0])}.")
    for axis, (low, typical, high) in enumerate(zip(*points, strict=True)):
        if not low <= typical <= high:
            fault = "min is above max" if low > high else "opt is not between min and max"
            raise OptionError(
                f"{about}: {fault} in position {axis} (min {low}, opt {typical}, max {high})."
            )
    return points


def _check_shape(name: str, points: Sequence[Dims], tensor: Tensor) -> None:
    low, _, high = points
    if any(size < 0 for size in low) or any(size > LARGEST_SIZE for size in high):
        raise OptionError(f"shapes of '{name}': each size must be from 0 to {LARGEST_SIZE}.")
    if tensor.shape is None:
        return
    if len(low) != tensor.rank:
        raise OptionError(f"shapes of '{name}' has rank {len(low)}; the model's is {tensor.rank}.")
    for axis, size in enumerate(tensor.shape):
        if size is not None and not low[axis] == size == high[axis]:
            raise OptionError(f"shapes of '{name}': the model fixes dimension {axis} at {size}.")


def equal_dimensions(
    profiles: Sequence[Mapping[str, Sequence[Sequence[int]]]], ports: Sequence[Port]
) -> dict[str, list[tuple[str, int]]]:
    """TensorRT takes equal names for equal sizes, which helps it fuse.

    But exporters reuse names such as `unk` for unrelated sizes.
    """
    uses = defaultdict(list)
    for port in ports:
        for axis, label in enumerate(port.shape or () if port.name in profiles[0] else ()):
            if isinstance(label, str) and re.match(r"(?!none|unk|dyn)[a-z]", label, re.IGNORECASE):
                uses[label].append((port.name, axis))
    groups = {}
    for label, dimensions in uses.items():
        sizes, *others = {
            tuple(point[axis] for shapes in profiles for point in shapes[name])
            for name, axis in dimensions
        }
        varies = len(set(sizes)) > 1
        if varies and not others and len({name for name, _ in dimensions}) == len(dimensions) > 1:
            groups[label] = dimensions
    return groups
