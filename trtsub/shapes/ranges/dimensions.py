"""The `dims` option: ranges by the names that a model gives its dimensions."""

import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trtsub.errors import OptionError, listing, suggestion
from trtsub.requests.feeds import Port
from trtsub.shapes.ranges.formulas import Formula

# The min, opt and max of one dimension.
MinOptMax = tuple[int, int, int]
Dimensions = Mapping[str, MinOptMax | Formula]
LARGEST_SIZE = 2**31 - 1


@dataclass(frozen=True)
class Derivation:
    """A formula, and the sizes of each name in it."""

    formula: Formula
    sizes: dict[str, MinOptMax]

    @property
    def points(self) -> list[float]:
        return np.broadcast_to(self.formula.at(self.sizes), 3).tolist()  # type: ignore[no-any-return]


def labels_of(ports: Iterable[Port]) -> list[str]:
    found = (each for port in ports for each in port.shape or () if isinstance(each, str))
    return list(dict.fromkeys(found))


def formula_in(label: str) -> Formula | None:
    """The formula that a dimension's name spells, or None if it is a plain name."""
    formula = Formula.parse(label)
    return formula if formula and formula.names and not label.isidentifier() else None


def read_dims(given: Mapping[str, Any] | None, ports: Sequence[Port]) -> Dimensions:
    """Reads the `dims` option. The result's keys are spelled as the model spells them."""
    if not isinstance(given, Mapping | None):
        raise OptionError("dims maps names to ranges, as in {'batch': (min, opt, max)}.")
    labels = labels_of(ports)
    parts = (name for each in labels if (found := formula_in(each)) for name in found.names)
    known = list(dict.fromkeys((*labels, *parts)))
    spellings = {"".join(name.split()): name for name in known}

    def spelled(typed: str, about: str) -> str:
        name = typed if typed in known else spellings.get("".join(typed.split()))
        if name is None:
            rest = f"The names are: {listing(known)}." if known else "It names none: give shapes."
            raise OptionError(
                f"{about} names '{typed}', which is no dimension of the model's inputs."
                f"{suggestion(typed, known)} {rest}"
            )
        return name

    dims: dict[str, MinOptMax | Formula] = {}
    for typed, value in (given or {}).items():
        name = spelled(str(typed), "dims")
        if name in dims:
            raise OptionError(f"dims gives '{name}' twice.")
        dims[name] = _range(f"dims of '{name}'", value)
    for name, own in dims.items():
        for each in _written_out(own, dims, (name,)).names if isinstance(own, Formula) else ():
            spelled(each, f"dims of '{name}'")
    return dims


def derive(label: str, dims: Dimensions, elsewhere: Mapping[str, MinOptMax]) -> Derivation | None:
    """How a dimension follows from `dims`. A name that those lack is taken from `elsewhere`."""
    own = dims.get(label) or formula_in(label)
    if not isinstance(own, Formula) or not is_affected(label, dims):
        return None
    formula = _written_out(own, dims, (label,))
    known = {**elsewhere, **{n: each for n, each in dims.items() if isinstance(each, tuple)}}
    if not known.keys() >= {*formula.names}:
        return None
    found = Derivation(formula, {name: known[name] for name in formula.names})
    low, typical, high = found.points
    if not 0 <= low <= typical <= high <= LARGEST_SIZE:
        raise OptionError(
            f"dims make '{label}' {low:.0f} at the min, {typical:.0f} at the opt and {high:.0f} at "
            f"the max, which is no range of sizes. Give '{label}' a range of its own."
        )
    return found


def is_affected(label: str, dims: Dimensions) -> bool:
    formula = formula_in(label)
    return label in dims or (formula is not None and any(name in dims for name in formula.names))


def _written_out(formula: Formula, dims: Dimensions, within: tuple[str, ...]) -> Formula:
    if again := next((name for name in formula.names if name in within), None):
        raise OptionError(f"dims of '{again}' is computed from itself.")
    return formula.replacing(
        {
            name: _written_out(inner, dims, (*within, name))
            for name in formula.names
            if isinstance(inner := dims.get(name), Formula)
        }
    )


def _range(about: str, value: Any) -> MinOptMax | Formula:
    if isinstance(value, str) and (formula := Formula.parse(value)) and formula.names:
        return formula
    try:
        if isinstance(value, str):
            sizes = [int(each) for each in re.split("[:/]", value)]
        else:
            sizes = [_whole(each) for each in (value if np.ndim(value) else [value])]
        if not 1 <= len(sizes) <= 3:
            raise ValueError
    except (TypeError, ValueError):
        raise OptionError(
            f"{about} must be a size, MIN:MAX or MIN:OPT:MAX in whole numbers, or a formula of "
            f"other names, such as past+sequence. Got {value!r}."
        ) from None
    low, typical, high = (*sizes, sizes[-1], sizes[-1])[:3]
    if not low <= typical <= high:
        fault = "min is above max" if low > high else "opt is not between min and max"
        raise OptionError(f"{about}: {fault} (min {low}, opt {typical}, max {high}).")
    if low < 0 or high > LARGEST_SIZE:
        raise OptionError(f"{about}: each size must be from 0 to {LARGEST_SIZE}.")
    return low, typical, high


def _whole(value: Any) -> int:
    if isinstance(value, bool):
        raise TypeError
    return operator.index(value)
