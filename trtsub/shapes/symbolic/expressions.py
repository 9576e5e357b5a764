"""Sizes as expressions, in a form in which most equal ones compare equal.

An expression is a polynomial. Each of its variables is an unknown size, or the result of a function
that no polynomial stands for, such as the division in the size after a Conv with strides.
"""

import hashlib
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

from trtsub.shapes.symbolic.functions import computed

# No dimension is larger. Exporters write more than this for "to the end".
LARGEST_SIZE = 2**62
# A product beyond these is not multiplied out, so that no graph can make expressions explode.
_MOST_TERMS, _HIGHEST_DEGREE = 64, 12
Bounds = tuple[float, float]


class Formula(NamedTuple):
    function: str
    dtype: str
    operands: "tuple[Scalar, ...]"


@dataclass(frozen=True, order=True)
class Variable:
    name: str
    bounds: Bounds = field(compare=False, repr=False)
    is_whole: bool = field(compare=False, repr=False)
    # The names of the unknowns that it depends on.
    unknowns: frozenset[str] = field(compare=False, repr=False)
    formula: Formula | None = field(default=None, compare=False, repr=False)


_Term = tuple[tuple[Variable, ...], int]


@dataclass(frozen=True)
class Polynomial:
    """A size that depends on a variable. Arithmetic that gives a constant returns an int."""

    terms: tuple[_Term, ...]

    def __add__(self, other: "Size") -> "Size":
        return sum_of((*self.terms, *terms(other)))

    def __mul__(self, other: "Size") -> "Size":
        pairs = [((*a, *b), m * n) for (a, m), (b, n) in product(self.terms, terms(other))]
        is_large = len(pairs) > _MOST_TERMS or any(len(e) > _HIGHEST_DEGREE for e, _ in pairs)
        if is_large and isinstance(other, Polynomial):
            return result_of(Formula("Mul", "int64", (self, other)), (-(2**63), 2**63))
        return sum_of(pairs)

    def __sub__(self, other: "Size") -> "Size":
        return self + other * -1

    def __rsub__(self, other: "Size") -> "Size":
        return self * -1 + other

    __radd__, __rmul__ = __add__, __mul__

    @cached_property
    def bounds(self) -> Bounds:
        spans = []
        for factors, coefficient in self.terms:
            ends: list[float] = [coefficient]
            for each in factors:
                ends = [a * b for a in (min(ends), max(ends)) for b in each.bounds]
            spans.append((min(ends), max(ends)))
        return sum(low for low, _ in spans), sum(high for _, high in spans)


Size = int | Polynomial
# An element of a tensor that computes sizes. A real one is a float, or a lone variable.
Scalar = Size | float


def unknown(name: str, least: int = 0, most: int = LARGEST_SIZE) -> Size:
    """Some whole number within these bounds."""
    return (
        least if least == most else _alone(Variable(name, (least, most), True, frozenset([name])))
    )


def unknown_real(name: str, least: float, most: float) -> Scalar:
    return _alone(Variable(name, (least, most), False, frozenset([name])))


def result_of(formula: Formula, within: Bounds) -> Polynomial:
    """It is named by a digest, so that comparing two costs the same however deep they are."""
    name = hashlib.blake2b(repr(formula).encode(), digest_size=12).hexdigest()
    unknowns = frozenset[str]().union(*map(variables, formula.operands))
    return _alone(Variable(name, within, "float" not in formula.dtype, unknowns, formula))


def formula_of(scalar: Scalar) -> Formula | None:
    """Its formula, if it is just the result of one."""
    match terms(scalar) if isinstance(scalar, Polynomial) else ():
        case (((variable,), 1),):
            return variable.formula
    return None


def bounds(scalar: Scalar) -> Bounds:
    return scalar.bounds if isinstance(scalar, Polynomial) else (scalar, scalar)


def least(size: Size) -> float:
    """A number that the size is never below."""
    return bounds(size)[0]


def variables(scalar: Scalar) -> set[str]:
    """The names of the unknowns that it depends on."""
    return {name for each in _factors(scalar) for name in each.unknowns}


def is_whole(scalar: Scalar) -> bool:
    return not isinstance(scalar, float) and all(each.is_whole for each in _factors(scalar))


def has_no_formula(size: Size) -> bool:
    """Whether sums and products of unknowns give it."""
    return not any(each.formula for each in _factors(size))


def quotient(size: Size, divisor: Size) -> Size | None:
    """The size over the divisor, or None unless each term divides exactly."""
    if len(terms(divisor)) != 1:
        (_, top), (_, bottom) = (terms(each)[-1] if each else ((), 0) for each in (size, divisor))
        return top // bottom if bottom and divisor * (top // bottom) == size else None
    ((factors, coefficient),) = terms(divisor)
    divided = []
    for own, multiple in terms(size):
        if multiple % coefficient or Counter(factors) - Counter(own):
            return None
        left = Counter(own) - Counter(factors)
        divided.append((tuple(left.elements()), multiple // coefficient))
    return sum_of(divided)


class Evaluation:
    """Evaluates expressions, where each unknown is a number, or an array of them.

    One that is missing from `values` is NaN. Each formula is computed once.
    """

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = dict(values)

    def __call__(self, scalar: Scalar) -> Any:
        if not isinstance(scalar, Polynomial):
            return scalar
        return sum(n * math.prod(map(self._value, factors)) for factors, n in scalar.terms)

    def _value(self, variable: Variable) -> Any:
        if variable.formula and variable.name not in self.values:
            function, dtype, operands = variable.formula
            self.values[variable.name] = computed(function, dtype, *map(self, operands))
        return self.values.get(variable.name, math.nan)


def evaluated(size: Size, values: Mapping[str, int]) -> int:
    return int(Evaluation(values)(size))


def terms(size: Size) -> tuple[_Term, ...]:
    if isinstance(size, Polynomial):
        return size.terms
    return (((), size),) if size else ()


def sum_of(given: Iterable[_Term]) -> Size:
    coefficients: Counter[tuple[Variable, ...]] = Counter()
    for factors, coefficient in given:
        coefficients[tuple(sorted(factors))] += coefficient
    kept = sorted(each for each in coefficients.items() if each[1])
    return Polynomial(tuple(kept)) if any(each for each, _ in kept) else coefficients[()]


def _alone(variable: Variable) -> Polynomial:
    return Polynomial((((variable,), 1),))


def _factors(scalar: Scalar) -> list[Variable]:
    return [e for each, _ in scalar.terms for e in each] if isinstance(scalar, Polynomial) else []
