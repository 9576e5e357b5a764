"""Finds the optimization profile that holds a request."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from trtsub.backends.protocol import within
from trtsub.bundle.manifest import EngineEntry, ProfileEntry
from trtsub.errors import listing
from trtsub.values import Value

_Shapes = list[tuple[int, ...]]


@dataclass(frozen=True)
class Miss:
    # Each input at fault, with "shape" or "values", and what was seen.
    inputs: list[tuple[str, str, tuple[int, ...]]]
    detail: str
    # For a decoder's step past its context: the tokens that the sequence would have.
    length: int | None = None


class Profiles:
    def __init__(self, engine: EngineEntry, inputs: Sequence[str]) -> None:
        only = ProfileEntry(shapes=engine.shapes, values=engine.values)
        self._profiles = list((engine.profiles or {"": only}).items())
        groups = (
            [dimension for dimension in group if dimension[0] in inputs] for group in engine.equal
        )
        self._inputs, self._equal = inputs, list(groups)
        self._sizes = [(name, inputs.index(name)) for name in engine.values]
        # Most requests have the shapes of the last.
        self._latest: tuple[_Shapes | None, list[Miss | None]] = None, []

    def first_that_holds(
        self, inputs: Sequence[Value], to_host: Callable[[Any], Any]
    ) -> int | Miss:
        shapes, (latest, misses) = [value.shape for value in inputs], self._latest
        if shapes != latest:
            misses = [self._by_shape(*each, shapes) for each in self._profiles]
            self._latest = shapes, misses
        if misses[0] is None and not self._sizes:
            return 0
        found = []
        for number, miss in enumerate(misses):
            for name, position in self._sizes if miss is None else ():
                seen = tuple(to_host(inputs[position]).ravel().tolist())
                miss = miss or _outside(*self._profiles[number], name, "values", seen)
            if miss is None:
                return number
            found.append(miss)
        faults = dict.fromkeys(each for miss in found for each in miss.inputs)
        return Miss(list(faults), "; ".join(dict.fromkeys(miss.detail for miss in found)))

    def _by_shape(self, label: str, profile: ProfileEntry, shapes: _Shapes) -> Miss | None:
        by_name = dict(zip(self._inputs, shapes, strict=True))
        for name, shape in by_name.items():
            if miss := _outside(label, profile, name, "shape", shape):
                return miss
        for group in self._equal:
            if len({by_name[name][axis] for name, axis in group}) > 1:
                tied = listing(name for name, _ in group)
                return Miss(
                    [(name, "shape", by_name[name]) for name, _ in group],
                    f"{tied} differ in a dimension that the model names alike",
                )
        return None


def _outside(
    label: str, profile: ProfileEntry, name: str, kind: str, seen: tuple[int, ...]
) -> Miss | None:
    points = (profile.shapes if kind == "shape" else profile.values)[name]
    if within(seen, points):
        return None
    low, _, high = map(list, points)
    detail = f"'{name}' has {kind} {list(seen)}, outside its range of {low} to {high}"
    return Miss([(name, kind, seen)], f"{detail} in profile '{label}'" if label else detail)
