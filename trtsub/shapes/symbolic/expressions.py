"""Sizes as polynomials of the unknown ones, so that equal expressions compare equal."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import product


@dataclass(frozen=True, order=True)
class Variable:
    name: str
    least: int = field(default=0, compare=False)
    most: int = field(default=2**62, compare=False)


_Term = tuple[tuple[Variable, ...], int]


@dataclass(frozen=True)
class Polynomial:
    """A size that depends on a variable. Arithmetic that gives a constant returns an int."""

    terms: tuple[_Term, ...]

    def __add__(self, other: "Size") -> "Size":
        return _sum((*self.terms, *_terms(other)))

    def __mul__(self, other: "Size") -> "Size":
        return _sum(((*a, *b), m * n) for (a, m), (b, n) in product(self.terms, _terms(other)))

    def __sub__(self, other: "Size") -> "Size":
        return self + other * -1

    def __rsub__(self, other: "Size") -> "Size":
        return self * -1 + other

    __radd__, __rmul__ = __add__, __mul__


Size = int | Polynomial


def unknown(name: str, least: int = 0, most: int = 2**62) -> Size:
    """Some size within these bounds, which are not negative."""
    return least if least == most else Polynomial((((Variable(name, least, most),), 1),))


def least(size: Size) -> int:
    """A number that the size is never below."""
    return sum(
        factor * math.prod(each.least if factor > 0 else each.most for each in unknowns)
        for unknowns, factor in _terms(size)
    )


def variables(size: Size) -> set[str]:
    return {each.name for unknowns, _ in _terms(size) for each in unknowns}


def evaluated(size: Size, values: Mapping[str, int]) -> int:
    return sum(
        factor * math.prod(values[each.name] for each in unknowns)
        for unknowns, factor in _terms(size)
    )


def quotient(size: Size, divisor: Size) -> Size | None:
    """The size over the divisor, or None unless each term divides exactly."""
    if len(_terms(divisor)) != 1:
        (_, top), (_, bottom) = (_terms(each)[-1] if each else ((), 0) for each in (size, divisor))
        return top // bottom if bottom and divisor * (top // bottom) == size else None
    ((unknowns, factor),) = _terms(divisor)
    terms = []
    for own, coefficient in _terms(size):
        if coefficient % factor or Counter(unknowns) - Counter(own):
            return None
        terms.append((tuple((Counter(own) - Counter(unknowns)).elements()), coefficient // factor))
    return _sum(terms)


def _terms(size: Size) -> tuple[_Term, ...]:
    if isinstance(size, Polynomial):
        return size.terms
    return (((), size),) if size else ()


def _sum(terms: Iterable[_Term]) -> Size:
    factors: Counter[tuple[Variable, ...]] = Counter()
    for unknowns, factor in terms:
        factors[tuple(sorted(unknowns))] += factor
    kept = sorted(each for each in factors.items() if each[1])
    return Polynomial(tuple(kept)) if any(each for each, _ in kept) else factors[()]
