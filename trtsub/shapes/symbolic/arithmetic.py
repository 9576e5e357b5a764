"""Applies functions to expressions, and simplifies the result as far as their bounds allow."""

import math
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any, cast

from trtsub.shapes.symbolic.expressions import (
    Bounds,
    Formula,
    Polynomial,
    Scalar,
    Size,
    bounds,
    formula_of,
    is_whole,
    least,
    quotient,
    result_of,
    sum_of,
    terms,
)
from trtsub.shapes.symbolic.functions import computed, limits_of

# Each is monotonic in each operand, so its extremes lie at the ends of their bounds.
_MONOTONIC = frozenset(
    "Add Cast Ceil Clip Floor Log Max Min Mul Neg Relu Round Sqrt Sub".split()  # noqa: SIM905
)
# The order of their operands does not matter, and neither does a repeat.
_OF_A_SET = "Broadcast", "Max", "Min"
# float64 holds every whole number up to this.
_EXACT = 2**53


class NotKnown(Exception):
    """A rank or a value that a rule needs is not known."""


def applied(function: str, dtype: str, *operands: Scalar) -> Scalar:
    if function in _OF_A_SET:
        operands = _as_a_set(function, operands)
    is_exact = "float" not in dtype and all(map(is_whole, operands))
    found = _EXACTLY[function](*operands) if is_exact and function in _EXACTLY else None
    if found is not None and _fits(found, dtype):
        return cast("Size", found)
    if any(isinstance(each, Polynomial) for each in operands):
        formula = Formula(function, dtype, operands)
        return result_of(formula, _bounds_of(formula))
    number = float(computed(function, dtype, *operands))
    if "float" in dtype and not math.isnan(number):
        return number
    if not all(abs(each) < _EXACT for each in (number, *(bounds(e)[0] for e in operands))):
        raise NotKnown
    return int(number)


def whole(function: str, *operands: Scalar) -> Size:
    """A function whose result is a size."""
    return cast("Size", applied(function, "int64", *operands))


def truth(function: str, *operands: Scalar) -> Size:
    """A function whose result is 0 or 1."""
    return cast("Size", applied(function, "bool", *operands))


def ceil_div(size: Size, divisor: int) -> Size:
    return whole("FloorDiv", size + (divisor - 1), divisor)


def is_at_most(one: Size, other: Size, slack: Size = 0) -> bool:
    """Whether that holds for every request in which `slack` is not negative."""
    if least(other - one) >= 0 or least(other - one - slack) >= 0:
        return True
    for factors, coefficient in terms(difference := other - one):
        formula = factors[0].formula if len(factors) == 1 else None
        if formula and formula.function in _OF_A_SET:
            # A maximum is each of its operands or more, and is one of them. So is a minimum.
            rest = difference - sum_of([(factors, coefficient)])
            needs_one = formula.function == ("Max" if coefficient > 0 else "Min")
            sizes = (rest + cast("Size", each) * coefficient for each in formula.operands)
            return (any if needs_one else all)(is_at_most(0, each, slack) for each in sizes)
    return False


def _as_a_set(function: str, operands: tuple[Scalar, ...]) -> tuple[Scalar, ...]:
    found: set[Scalar] = set()
    for each in operands:
        inner = formula_of(each)
        found.update(inner.operands if inner and inner.function == function else [each])
    if function == "Broadcast" and len(found) > 1:
        found.discard(1)
    return tuple(sorted(found, key=repr))


def _fits(size: Size, dtype: str) -> bool:
    (low, high), (lowest, highest) = bounds(size), limits_of(dtype)
    # Sizes fit in 64 bits, although the bounds of their products may not show that. Large
    # coefficients come from other arithmetic, such as a hash's.
    is_of_sizes = dtype == "int64" and all(abs(n) < 2**32 for e, n in terms(size) if e)
    return lowest <= low <= high <= highest or (is_of_sizes and low <= highest and high >= lowest)


def _bounds_of(formula: Formula) -> Bounds:
    return result_bounds(formula.function, formula.dtype, [*map(bounds, formula.operands)])


def result_bounds(function: str, dtype: str, spans: Sequence[Bounds]) -> Bounds:
    """The least and the most that the function gives for operands within these bounds."""
    lowest, highest = limits_of(dtype)
    is_positive_divisor = function in ("Div", "FloorDiv", "Mod") and spans[1][0] > 0
    if function in ("Broadcast", "Where"):
        ends = [end for span in spans[function == "Where" :] for end in span]
        return min(ends), max(ends)
    if function == "Abs" and spans[0][0] > lowest:
        return max(spans[0][0], -spans[0][1], 0), max(map(abs, spans[0]))
    if function == "Mod" and is_positive_divisor:
        return 0, spans[1][1]
    if dtype == "bool" or not (function in _MONOTONIC or is_positive_divisor) or len(spans) > 4:
        return lowest, highest
    corners = computed(function, dtype, *zip(*product(*spans), strict=True))
    low, high = float(corners.min()), float(corners.max())
    if math.isnan(low):
        return lowest, highest
    if "float" in dtype:
        return low, high
    return (
        int(min(low, _EXACT)) if low > -_EXACT else lowest,
        int(max(high, -_EXACT)) if high < _EXACT else highest,
    )


def _is_at_least(one: Size, other: Size) -> int | None:
    return 1 if least(one - other) >= 0 else 0 if least(other - one) > 0 else None


def _equal(one: Size, other: Size) -> int | None:
    return 1 if one == other else 0 if least(one - other) > 0 or least(other - one) > 0 else None


def _largest(*sizes: Size) -> Size | None:
    return next((one for one in sizes if all(least(one - other) >= 0 for other in sizes)), None)


def _smallest(*sizes: Size) -> Size | None:
    return next((one for one in sizes if all(least(other - one) >= 0 for other in sizes)), None)


def _broadcast(*sizes: Size) -> Size | None:
    """In a request that is valid, each of them is 1 or the result."""
    certain = [each for each in sizes if least(each) > 1 or len(sizes) == 1]
    return min(certain, key=lambda each: isinstance(each, Polynomial), default=None)


def _floor_div(size: Size, divisor: Size) -> Size | None:
    """The divisor's multiples are taken out, so that (n - 1) // 2 + 1 is (n + 1) // 2."""
    if (exact := quotient(size, divisor)) is not None or not isinstance(divisor, int):
        return exact
    if divisor < 1:
        return None
    outside = sum_of((e, n // divisor) for e, n in terms(size) if not e or not n % divisor)
    inside = size - outside * divisor
    if isinstance(inside, int):
        return outside
    formula = Formula("FloorDiv", "int64", (inside, divisor))
    return outside + result_of(formula, _bounds_of(formula))


def _div(size: Size, divisor: Size) -> Size | None:
    """ONNX rounds toward zero."""
    return _floor_div(size, divisor) if least(size) >= 0 else quotient(size, divisor)


def _where(condition: Size, one: Size, other: Size) -> Size | None:
    if isinstance(condition, int):
        return one if condition else other
    return one if one == other else None


# What a function gives for whole numbers, or None if it takes a formula to say.
_EXACTLY: dict[str, Callable[..., Any]] = {
    "Add": lambda a, b: a + b,
    "Broadcast": _broadcast,
    "Cast": lambda a: a,
    "Div": _div,
    "Equal": _equal,
    "FloorDiv": _floor_div,
    "Greater": lambda a, b: _is_at_least(a, b + 1),
    "GreaterOrEqual": _is_at_least,
    "Less": lambda a, b: _is_at_least(b, a + 1),
    "LessOrEqual": lambda a, b: _is_at_least(b, a),
    "Max": _largest,
    "Min": _smallest,
    "Mul": lambda a, b: a * b,
    "Neg": lambda a: a * -1,
    "Or": lambda a, b: 1 if 1 in (a, b) else a if b == 0 else b if a == 0 else None,
    "Sub": lambda a, b: a - b,
    "Where": _where,
}
