"""The one measure of error."""

from typing import Any

import numpy as np

TOLERANCES = {"fp32": 1e-3, "tf32": 5e-3, "fp16": 1e-2, "bf16": 5e-2, "int8": 1e-1, "fp8": 1e-1}
TOLERANCES |= {f"{each}+fp16": TOLERANCES[each] for each in ("int8", "fp8")}
ATOL = 1e-5


def error_between(out: Any, ref: Any, atol: float = ATOL) -> tuple[float, float]:
    """The error, and the least tolerance that passes it. Both are infinite for unlike shapes.

    Floats pass when ‖out - ref‖ ≤ tolerance · ‖ref‖ + atol · √n, and their error is
    ‖out - ref‖ / ‖ref‖. For other types, both figures are the share of mismatches.
    """
    if isinstance(ref, list | dict):
        if type(out) is not type(ref) or len(out) != len(ref):
            return np.inf, np.inf
        keys = ref if isinstance(ref, dict) else range(len(ref))
        found = [error_between(out[key], ref[key], atol) for key in keys] or [(0.0, 0.0)]
        return max(each[0] for each in found), max(each[1] for each in found)
    out, ref = np.asarray(out), np.asarray(ref)
    if out.shape != ref.shape or out.dtype != ref.dtype:
        return np.inf, np.inf
    if "float" not in ref.dtype.name:
        mismatches = float(np.mean(out != ref)) if ref.size else 0.0
        return mismatches, mismatches
    out, ref = out.astype(np.float64).ravel(), ref.astype(np.float64).ravel()
    finite = np.isfinite(ref)
    if not np.array_equal(out[~finite], ref[~finite], equal_nan=True):
        return np.inf, np.inf
    distance, size = np.linalg.norm(out[finite] - ref[finite]), np.linalg.norm(ref[finite])
    if not np.isfinite(distance):
        return np.inf, np.inf
    beyond = max(0.0, distance - atol * np.sqrt(ref.size))
    if size == 0:
        return (np.inf, np.inf) if beyond else (0.0, 0.0)
    return float(distance / size), float(beyond / size)


def error_in_any_order(out: Any, ref: Any, atol: float = ATOL) -> float:
    """The least tolerance that passes if rows may swap places, also with one that was cut off."""
    out, ref = np.asarray(out), np.asarray(ref)
    if "float" in ref.dtype.name or out.shape != ref.shape or not ref.size:
        return error_between(np.sort(out, axis=None), np.sort(ref, axis=None), atol)[1]
    return float(max(np.mean(~np.isin(out, ref)), np.mean(~np.isin(ref, out))))
