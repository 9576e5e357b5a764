"""Arithmetic on the small tensors that hold sizes."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from trtsub.ir.index import Node

# Ops that only rearrange their first input, or for Concat, all.
MOVES = frozenset(
    """Concat Expand Flatten Gather Identity Reshape Slice Split Squeeze Tile Transpose
    Unsqueeze""".split()  # noqa: SIM905
)
REDUCTIONS = {"ReduceMax": "Max", "ReduceMin": "Min", "ReduceProd": "Mul", "ReduceSum": "Add"}

_FUNCTIONS: dict[str, Callable[..., Any]] = {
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
    "Where": np.where,
    "Xor": np.logical_xor,
}


def has_function(node: Node) -> bool:
    return node.qualified_op in _FUNCTIONS and all(node.inputs) and "min" not in node.attrs


def computed(op: str, is_fmod: bool, dtype: str, *operands: Any) -> Any:
    """One element, for each request, rounded as its type would."""
    result = np.asarray((np.fmod if is_fmod else _FUNCTIONS[op])(*operands), float)
    result = np.trunc(result) if "int" in dtype else result.astype(dtype).astype(float)
    return np.where(reduce(np.logical_or, map(np.isnan, operands)), np.nan, result)
