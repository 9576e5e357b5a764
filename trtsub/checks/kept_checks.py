"""Chooses the requests that a bundle keeps for an engine, and finds how far off its answers may be.

A session compares without onnx, so what rounding does to each output is measured here, once.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from trtsub.backends.cpu import Cpu
from trtsub.bundle.check_requests import CheckRequest, ExpectedOutput, pack, thinned
from trtsub.bundle.draft import Draft
from trtsub.checks.reference.original import Case, Original
from trtsub.checks.reference.recording import read_cases
from trtsub.options.precision import Precision
from trtsub.output_error import Measure, floor_for
from trtsub.values import Array, Feed, is_finite

_MOST_REQUESTS = 4
# The inputs of all the requests may take this much, or this share of the plan if that is more.
_USUAL_BYTES, _SHARE_OF_THE_PLAN = 1 << 20, 0.02
# A model with no smaller request keeps one of up to this size.
_MOST_BYTES = 64 << 20
# An engine may be this many times as far off as rounding takes the original. Which row rounding
# hits varies tenfold, while the error of a whole output varies little.
_WORST_ROW_MARGIN, _WHOLE_MARGIN = 10, 3
# An output that rounding moves by more than this, as a whole, cannot show a fault.
_MOST_NOISE = 0.3


def kept_requests(draft: Draft, cpu: Cpu, cases: Path, is_exact: bool, is_heavy: bool) -> bytes:
    """The file for the draft's only engine. It is empty if no request can check that."""
    manifest = draft.manifest
    (segment,) = manifest.program.segments
    lowered = None if is_exact else draft.read(str(segment.whole or segment.source))
    original = Original(draft.read(str(segment.original)), draft.path, cpu, lowered)
    usual = manifest.default_tolerance
    tolerance = min(max(manifest.tolerance, usual), _MOST_NOISE)
    measure = Measure(tolerance, floor=floor_for(usual))

    def other_answers(inputs: Feed) -> Iterator[Feed]:
        variants = original.variants(inputs) if is_exact else original.simulations(inputs)
        most_for_a_heavy_model = 2 if is_exact else 3
        yield from itertools.islice(variants, most_for_a_heavy_model if is_heavy else None)
        yield from (stepped for _, stepped in original.by_one_step(inputs))
        if manifest.build.precision is Precision.TF32:
            yield from original.with_rounded_operands(inputs, 10, 1.0)

    plan = draft.files[str(segment.plan)]
    assert isinstance(plan, Path)
    budget = max(_USUAL_BYTES, _SHARE_OF_THE_PLAN * plan.stat().st_size)
    most = max(_MOST_REQUESTS, len(segment.engine.profiles if segment.engine else ()))
    requests, recorded = [], read_cases(cases)
    if manifest.decoder:
        # A prompt's inputs have no cache, so this puts all the prompts before the later steps.
        recorded.sort(key=_input_bytes)
    for case in itertools.islice(_that_fit(recorded, budget), most):
        others = list(other_answers(case.inputs))
        steady = (name for name in case.expected if name not in original.amplified)
        found = {n: _expected(case.expected[n], [e[n] for e in others], measure) for n in steady}
        if outputs := {name: each for name, each in found.items() if each}:
            requests.append(CheckRequest(case.inputs, outputs))
    return pack(requests, segment) if requests else b""


def _that_fit(cases: Sequence[Case], budget: float) -> Iterator[Case]:
    """Never a user's sample. Nor one with a NaN, which an engine leaves to the fallback."""
    used = 0
    for case in cases:
        size = _input_bytes(case)
        is_usable = case.is_made_up and all(map(is_finite, case.inputs.values()))
        if is_usable and used + size <= (budget if used else _MOST_BYTES):
            used += size
            yield case


def _input_bytes(case: Case) -> int:
    return sum(np.asarray(each).nbytes for each in case.inputs.values())


def _expected(right: Array, others: Sequence[Array], measure: Measure) -> ExpectedOutput | None:
    # A made-up request may lie outside the model's domain, where a NaN means nothing.
    if not others or np.isnan(right).any() or any(each.shape != right.shape for each in others):
        return None
    values = thinned(right)
    worst, whole = np.max([measure.errors(thinned(each), values) for each in others], axis=0)
    if whole > _MOST_NOISE or worst == math.inf:
        return None
    limits = (max(measure.tolerance, e) for e in (_WORST_ROW_MARGIN * worst, _WHOLE_MARGIN * whole))
    return ExpectedOutput(right.shape, values, measure, (next(limits), next(limits)))
