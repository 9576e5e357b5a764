"""Runs one plan as a session does, and compares it with what was recorded, all in the worker."""

import math
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from trtsub.backends.failures import FailureKind, kind_of
from trtsub.backends.protocol import Outcome, RunSettings
from trtsub.bundle.draft import Draft
from trtsub.checks.draft_sessions import for_all_kernels, open_draft
from trtsub.checks.error import TOLERANCES, error_between, error_in_any_order
from trtsub.checks.recording import Case, read_cases
from trtsub.checks.watching import Values
from trtsub.cpu import Cpu
from trtsub.errors import listing
from trtsub.runtime.fallbacks import OUT_OF_RANGE, Refused

# An engine may be this many times as far off as rounding alone takes the model.
_MARGIN = 3
# Swapped rows make a large error, but leave the values themselves far nearer than this.
_UNLIKE = 0.5
# 8 bits are checked against their own simulation, since their usual error would hide a fault.
_WIDEST = TOLERANCES["bf16"]


def check_engine(
    draft: Draft,
    cpu: Cpu,
    settings: RunSettings,
    file: Path,
    is_exact: bool,
    unrounded: bytes | None,
) -> int | Outcome:
    """How many requests it got right, or else how it failed.

    Unless it `is_exact`, the engine's ONNX is known to differ from the original nodes.
    """
    for each in for_all_kernels(draft.manifest, settings):
        found = _check(draft, cpu, each, read_cases(file), is_exact, unrounded)
        if isinstance(found, Outcome):
            break
    return found


def _check(
    draft: Draft,
    cpu: Cpu,
    settings: RunSettings,
    cases: list[Case],
    is_exact: bool,
    unrounded: bytes | None,
) -> int | Outcome:
    manifest, count = draft.manifest, 0
    precision = (
        "fp32" if is_exact and manifest.build.precision != "tf32" else manifest.build.precision
    )
    tolerance = TOLERANCES[precision] if TOLERANCES[precision] <= _WIDEST else TOLERANCES["fp16"]
    variants = cache(lambda: _variants(draft, cpu, is_exact, unrounded))
    smallest = min(cases, key=lambda case: sum(np.size(each) for each in case.inputs.values()))
    with open_draft(draft, cpu, settings) as session:
        # A request that repeats the last takes another path, which may be a CUDA graph.
        for number, case in enumerate((*cases, smallest, smallest)):
            try:
                results = session.run(None, case.inputs)
            except Refused as refusal:
                if refusal.cause == OUT_OF_RANGE:
                    continue
                kind = kind_of(refusal.detail, FailureKind.FAULT)
                return Outcome(f"it fails on {_described(case)}: {refusal.detail}", kind)
            for (name, wanted), got in zip(case.expected.items(), results, strict=True):
                error = _error(got, wanted, case.is_made_up)
                if error <= tolerance or name in manifest.random:
                    continue
                pairs = variants()(case.inputs, case.expected)
                beyond = error - tolerance
                if not any(_explains(e[name], o[name], beyond, got, wanted) for e, o in pairs):
                    difference = _difference(got, wanted, case.is_made_up)
                    return Outcome(
                        f"'{name}' {difference}, on {_described(case)}", FailureKind.WRONG
                    )
            count += number < len(cases)
    return count


def _variants(*arguments: Any) -> Callable[[Values, Values], Iterator[tuple[Values, Values]]]:
    # It loads onnx, which most checks never need.
    from trtsub.checks.noise import Variants

    return Variants(*arguments)


def _explains(variant: Any, origin: Any, error: float, got: Any, wanted: Any) -> bool:
    """Whether rounding, which takes `origin` to `variant`, could take `wanted` to `got`."""
    if error > _MARGIN * _error(variant, origin, True):
        return False
    noise = _MARGIN * error_in_any_order(variant, origin)
    return not max(_UNLIKE, noise) < error_in_any_order(got, wanted) < math.inf


def _error(got: Any, wanted: Any, finite_only: bool) -> float:
    """A made-up request may lie outside the model's domain, where NaN and infinity mean nothing."""
    if finite_only and "float" in wanted.dtype.name and np.shape(got) == wanted.shape:
        finite = np.isfinite(wanted)
        got, wanted = (got, wanted) if finite.all() else (got[finite], wanted[finite])
    return error_between(got, wanted)[1]


def _difference(got: Any, wanted: Any, finite_only: bool) -> str:
    kinds = [f"{each.dtype}{list(each.shape)}" for each in (got, wanted)]
    if kinds[0] != kinds[1]:
        return f"is {kinds[0]} where ONNX Runtime gives {kinds[1]}"
    error = _error(got, wanted, finite_only)
    if error == math.inf:
        return "differs from ONNX Runtime's in where it is finite or zero"
    if "float" in wanted.dtype.name:
        return f"is {error:.1%} off ONNX Runtime's"
    return f"differs from ONNX Runtime's in {error:.1%} of its values"


def _described(case: Case) -> str:
    shapes = (f"{name}{list(np.shape(value))}" for name, value in case.inputs.items())
    kind = "a made-up request" if case.is_made_up else "a sample"
    return f"{kind} with {listing(shapes, 3)}" if case.inputs else kind
