"""Chooses the requests: each one, or else the ends and corners of the ranges, and a sample."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from trtsub.requests.feeds import Port
from trtsub.shapes.ranges.input_ranges import Range, equal_dimensions
from trtsub.values import Array

Bounds = tuple[float, float]
_RUN = 4096
_MOST = 4 * _RUN


def requests_within(
    shapes: Mapping[str, Range], values: Mapping[str, Range], ports: Sequence[Port]
) -> tuple[dict[str, list[Any]], dict[str, list[Any]]] | None:
    """The dimensions and the values of the inputs. None if there is only one request."""
    groups = equal_dimensions([{name: each.points for name, each in shapes.items()}], ports)
    labels = {dimension: label for label, dimensions in groups.items() for dimension in dimensions}
    derived = {(n, axis): how for n, each in shapes.items() for axis, how in each.derived.items()}
    terms = {name: sizes for how in derived.values() for name, sizes in how.sizes.items()}
    for port in ports:
        ranged = zip(*shapes[port.name].points, strict=True) if port.name in shapes else ()
        for axis, (label, sizes) in enumerate(zip(port.shape or (), ranged, strict=False)):
            if isinstance(label, str) and terms.get(label) == sizes:
                labels[port.name, axis] = label
    variables: dict[Hashable, Bounds] = {}

    def variable(key: Hashable, low: float, high: float) -> Hashable:
        variables.update({key: (low, high)} if low < high else {})
        return key if low < high else low

    def keys(name: str, given: Range, is_shape: bool) -> list[Hashable]:
        found: list[Hashable] = []
        for n, (low, _, high) in enumerate(zip(*given.points, strict=True)):
            key = labels.get((name, n), (name, n)) if is_shape else (name, n, "value")
            found.append((name, n) if n in given.derived else variable(key, low, high))
        return found

    dims = {name: keys(name, each, True) for name, each in shapes.items()}
    values_keys = {name: keys(name, each, False) for name, each in values.items()}
    term_keys = {name: variable(name, low, high) for name, (low, _, high) in terms.items()}
    if not variables:
        return None
    drawn = _columns(variables)
    term_sizes = {name: drawn.get(key, key) for name, key in term_keys.items()}
    for dimension, how in derived.items():
        low, _, high = how.points
        # A difference may leave its range, and then the request never reaches an engine.
        drawn[dimension] = np.clip(how.formula.at(term_sizes), low, high)
    return (
        {name: [drawn.get(key, key) for key in each] for name, each in dims.items()},
        {name: [drawn.get(key, key) for key in each] for name, each in values_keys.items()},
    )


def _columns(variables: Mapping[Hashable, Bounds]) -> dict[Hashable, Array]:
    spans = [(low, high) for low, high in variables.values()]
    are_whole = all(isinstance(each, int) for span in spans for each in span)
    if are_whole and math.prod(high - low + 1 for low, high in spans) <= _MOST:
        grid = np.meshgrid(*(np.arange(low, high + 1.0) for low, high in spans))
        return {key: each.ravel() for key, each in zip(variables, grid, strict=True)}
    random, steps = np.random.default_rng(0), np.arange(_RUN)

    def drawn(low: float, high: float) -> Array:
        """Random sizes, with a quarter at each end of the range, so that corners are
        sampled too.
        """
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
