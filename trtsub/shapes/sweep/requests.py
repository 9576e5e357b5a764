"""Chooses the requests: each one, or else the ends and corners of the ranges, and a sample."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from trtsub.feeds import Port
from trtsub.graph.tensors import Array
from trtsub.shapes.input_ranges import Range, equal_dimensions

Bounds = tuple[float, float]
_RUN = 4096
_MOST = 4 * _RUN


def requests_within(
    shapes: Mapping[str, Range], values: Mapping[str, Range], ports: Sequence[Port]
) -> tuple[dict[str, list[Any]], dict[str, list[Any]]] | None:
    """The dimensions and the values of the inputs. None if there is only one request."""
    groups = equal_dimensions({name: each.points for name, each in shapes.items()}, ports)
    labels = {place: label for label, places in groups.items() for place in places}
    variables: dict[Hashable, Bounds] = {}

    def keys(name: str, given: Range, is_shape: bool) -> list[Hashable]:
        found = []
        for n, (low, _, high) in enumerate(zip(*given.points, strict=True)):
            key = labels.get((name, n), (name, n)) if is_shape else (name, n, "value")
            found.append(key if low < high else low)
            variables.update({key: (low, high)} if low < high else {})
        return found

    dims = {name: keys(name, each, True) for name, each in shapes.items()}
    sizes = {name: keys(name, each, False) for name, each in values.items()}
    if not variables:
        return None
    drawn = _columns(variables)
    return (
        {name: [drawn.get(key, key) for key in each] for name, each in dims.items()},
        {name: [drawn.get(key, key) for key in each] for name, each in sizes.items()},
    )


def _columns(variables: Mapping[Hashable, Bounds]) -> dict[Hashable, Array]:
    spans = [(low, high) for low, high in variables.values()]
    are_whole = all(isinstance(each, int) for span in spans for each in span)
    if are_whole and math.prod(high - low + 1 for low, high in spans) <= _MOST:
        grid = np.meshgrid(*(np.arange(low, high + 1.0) for low, high in spans))
        return {key: each.ravel() for key, each in zip(variables, grid, strict=True)}
    random, steps = np.random.default_rng(0), np.arange(_RUN)

    def drawn(low: float, high: float) -> Array:
        """A quarter lie at each end, which gives the corners."""
        found = np.clip(low + (high - low) * random.uniform(-0.5, 1.5, _RUN), low, high)
        rounds = isinstance(low, int) or random.random(_RUN) < 0.5
        return np.clip(np.where(rounds, found.round(), found), low, high)

    # Dimensions with one range often have to be equal, so most requests move them together.
    together = {span: drawn(*span) for span in dict.fromkeys(spans)}
    return {
        key: np.concatenate(
            [
                np.minimum(low + steps, high),
                np.maximum(high - steps, low),
                together[low, high],
                drawn(low, high),
            ]
        ).astype(float)
        for key, (low, high) in variables.items()
    }
