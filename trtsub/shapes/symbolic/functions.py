"""The functions that sizes pass through, on numbers and on NumPy arrays with an entry per request.

They have the names of ONNX's ops. Every number is a float64, and NaN is one that is not known.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any

import ml_dtypes
import numpy as np


def _broadcast(one: Any, other: Any) -> Any:
    return np.where((one == 1) | (np.isnan(one) & (other != 1)), other, one)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "Cast": np.asarray,
    "Ceil": np.ceil,
    "Clip": lambda x, low=-np.inf, high=np.inf: np.clip(x, low, high),
    "Div": np.divide,
    "Equal": np.equal,
    "Floor": np.floor,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Log": np.log,
    "Max": lambda *all_: reduce(np.maximum, all_),
    "Min": lambda *all_: reduce(np.minimum, all_),
    "Mod": np.mod,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Pow": np.power,
    "Reciprocal": np.reciprocal,
    "Relu": lambda x: np.maximum(x, 0),
    "Round": np.round,
    "Sign": np.sign,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Where": lambda condition, *both: np.where(
        np.isnan(condition), np.nan, np.where(condition, *both)
    ),
    "Xor": np.logical_xor,
    # These three are no ops. The first is the size that dimensions broadcast to.
    "Broadcast": lambda *all_: reduce(_broadcast, all_),
    "FloorDiv": lambda a, b: np.floor(np.divide(a, b)),
    "Fmod": np.fmod,
}


def limits_of(dtype: str) -> tuple[float, float]:
    if "int" in dtype:
        limits = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
        return int(limits.min), int(limits.max)
    return (0, 1) if dtype == "bool" else (-np.inf, np.inf)


def computed(function: str, dtype: str, *operands: Any) -> Any:
    """The result, rounded as its type would round it."""
    numbers = [np.asarray(each, float) for each in operands]
    with np.errstate(all="ignore"):
        result = np.asarray(FUNCTIONS[function](*numbers), float)
        if function in ("Broadcast", "Where"):
            # An operand that is not chosen need not be known.
            return result
        if "int" in dtype:
            # What an overflow gives differs between backends.
            lowest, highest = limits_of(dtype)
            fits = (lowest <= result) & (result <= highest)
            result = np.where(fits, np.trunc(result), np.nan)
        else:
            result = result.astype(dtype).astype(float)
    return np.where(reduce(np.logical_or, map(np.isnan, numbers)), np.nan, result)
