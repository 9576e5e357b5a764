"""The range of each model input, from the user's `shapes` or from samples."""

import operator
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trtsub.errors import OptionError, listing, suggestion
from trtsub.feeds import Port
from trtsub.graph.index import Graph
from trtsub.graph.tensors import Tensor
from trtsub.shapes.samples import Samples

Dims = tuple[int, ...]


@dataclass(frozen=True)
class Range:
    """The min, opt and max of a shape, or of the values of a shape tensor."""

    points: tuple[tuple[Any, ...], ...]
    source: str

    @staticmethod
    def spanning(seen: Sequence[Sequence[Any]], samples: Samples) -> "Range":
        table = np.array(seen)
        points = (table.min(axis=0), table[samples.typical], table.max(axis=0))
        return Range(tuple(tuple(point.tolist()) for point in points), "samples")


def read_ranges(option: str, given: Mapping[str, Any] | None, graph: Graph) -> dict[str, Range]:
    """Checks the `shapes` or `shape_values` option."""
    if not isinstance(given, Mapping | None):
        raise OptionError(f"{option} maps names to ranges, as in {{'x': (min, opt, max)}}.")
    ranges = {}
    for name, value in (given or {}).items():
        if name not in graph.tensors:
            raise OptionError(
                f"{option} names '{name}', which is no input or tensor of the model."
                f"{suggestion(name, graph.inputs)} The inputs are: {listing(graph.inputs)}."
            )
        tensor = graph.tensor(name)
        points = _points(
            f"{option} of '{name}'", value, tensor if option == "shape_values" else None
        )
        if option == "shapes":
            _check_shape(name, points, tensor)
        ranges[name] = Range(points, option)
    return ranges


def input_ranges(graph: Graph, given: Mapping[str, Range], samples: Samples) -> dict[str, Range]:
    dynamic = [
        name
        for name in graph.inputs
        if not graph.tensor(name).sized
        and graph.tensor(name).container is None
        and graph.readers(name)
    ]
    missing = [name for name in dynamic if name not in given]
    if missing and not samples:
        raise OptionError(_ask_for_shapes(graph, missing, dynamic, given))
    seen = [{name: feed[name].shape for name in missing} for feed in (samples if missing else ())]
    ranges = {name: given[name] for name in graph.inputs if name in given}
    for name in missing:
        if len({len(shapes[name]) for shapes in seen}) > 1:
            raise OptionError(f"The samples give '{name}' different ranks. Give its shapes.")
        ranges[name] = Range.spanning([shapes[name] for shapes in seen], samples)
    return ranges


def pinned_by_samples(graph: Graph, ranges: Mapping[str, Range]) -> list[str]:
    warnings = []
    for name, found in ranges.items():
        low, _, high = found.points
        declared = graph.tensor(name).shape or (None,) * len(low)
        pinned = [
            f"dimension {axis} to {low[axis]}"
            for axis, size in enumerate(declared)
            if size is None and low[axis] == high[axis]
        ]
        if pinned and found.source == "samples":
            warnings.append(
                f"The samples pin {' and '.join(pinned)} of '{name}'. Other sizes will run on "
                "the CPU: add samples, or give shapes."
            )
    return warnings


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
    if any(size < 0 for size in low) or any(size >= 2**31 for size in high):
        raise OptionError(f"shapes of '{name}': each size must be from 0 to {2**31 - 1}.")
    if tensor.shape is None:
        return
    if len(low) != tensor.rank:
        raise OptionError(f"shapes of '{name}' has rank {len(low)}; the model's is {tensor.rank}.")
    for axis, size in enumerate(tensor.shape):
        if size is not None and not low[axis] == size == high[axis]:
            raise OptionError(f"shapes of '{name}': the model fixes dimension {axis} at {size}.")


def _ask_for_shapes(
    graph: Graph, missing: list[str], dynamic: list[str], given: Mapping[str, Range]
) -> str:
    def example(name: str, point: int) -> str:
        if name in given:
            return "x".join(map(str, given[name].points[point]))
        batch, other = ((1, 32), (1, 128), (4, 512))[point]
        shape = graph.tensor(name).shape or (None,)
        return "x".join(
            str((other if axis else batch) if size is None else size)
            for axis, size in enumerate(shape)
        )

    flags = " ".join(
        f"--{label}-shapes '{','.join(f'{name}:{example(name, point)}' for name in dynamic)}'"
        for point, label in enumerate(("min", "opt", "max"))
    )
    return (
        f"Input {listing(f'{name!r}' for name in missing)} has dynamic dimensions, and no range. "
        f"Give --samples, or edit the sizes in these flags (shapes= in Python):\n  {flags}"
    )


def equal_dimensions(
    shapes: Mapping[str, Sequence[Sequence[int]]], ports: Sequence[Port]
) -> dict[str, list[tuple[str, int]]]:
    """TensorRT takes equal names for equal sizes, which helps it fuse, but some names are lies."""
    uses = defaultdict(list)
    for port in ports:
        for axis, label in enumerate(port.shape or () if port.name in shapes else ()):
            if isinstance(label, str) and re.match(r"(?!none|unk|dyn)[a-z]", label, re.IGNORECASE):
                uses[label].append((port.name, axis))
    groups = {}
    for label, places in uses.items():
        (low, _, high), *others = {tuple(p[axis] for p in shapes[name]) for name, axis in places}
        if low < high and not others and len({name for name, _ in places}) == len(places) > 1:
            groups[label] = places
    return groups
