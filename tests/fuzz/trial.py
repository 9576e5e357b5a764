"""Compiles one case, runs its requests, and says how that went."""

import contextlib
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

import trtsub
from tests.network import Undefined, Untranslated, parsed_session
from trtsub.backends.cpu import Cpu
from trtsub.checks.compare.comparison import Inconclusive, Mismatch, compare
from trtsub.checks.compare.tolerances import Tolerances
from trtsub.checks.reference.original import Case, Original
from trtsub.options.precision import Precision
from trtsub.runtime.fallbacks import UNSAFE_VALUES, Refused

OUTCOMES = ("ok", "wrong", "crash", "refused", "fell back", "untranslated")
LANES = {
    "openvino": {"backend": "openvino"},
    "parsed": {"backend": "tensorrt-rtx", "optimization_level": 0, "target": "8.9"},
}


@dataclass(frozen=True)
class Result:
    outcome: str
    detail: str = ""
    nodes: int = 0
    offloaded: int = 0
    inconclusive: int = 0  # Outputs that rounding decides.

    @property
    def kind(self):
        """What shrinking must keep: the outcome, and the start of an error without its names."""
        words = self.detail.split() if self.outcome not in ("wrong", "fell back") else []
        return self.outcome, [word for word in words if word.rstrip(":").isalpha()][:4]


def trial(case, lane):
    options = {"shapes": case.shapes, "cpu_nodes": list(case.cpu_nodes), **LANES[lane]}
    with tempfile.TemporaryDirectory() as folder:
        bundle = Path(folder, "model.trtsub")
        try:
            report = trtsub.compile(case.model, bundle, offload="all", cache_dir=False, **options)
        except Exception as error:
            return Result("crash", _told(error))
        original = Original(case.model.SerializeToString(), Path(folder), Cpu(threads=1))
        # ONNX Runtime's optimizer has faults of its own.
        cases = [Case(f, original.run(f, optimize=False), original=original) for f in case.requests]
        result = _served(cases, _sessions(bundle, lane))
    totals = report.to_dict()
    offloaded = round(totals["nodes"] * totals["offloaded_nodes"])
    return replace(result, nodes=totals["nodes"], offloaded=offloaded)


def _sessions(bundle, lane):
    if lane == "parsed":
        yield parsed_session(bundle)
    else:
        yield trtsub.load(bundle, threads=1, cache_dir=False)
        yield trtsub.load(bundle, cache_dir=False)


def _served(cases, sessions):
    inconclusive = 0
    try:
        for session in sessions:
            with session:
                results = [_answer(session, case) for case in cases]
                stats = session.stats()
            for index, case in enumerate(cases):
                for name, found in _compared(*results[index], case).items():
                    if isinstance(found, Mismatch):
                        return Result("wrong", f"request {index}: {name} {found.note}")
                    inconclusive += isinstance(found, Inconclusive)
            for name, counts in stats.items():
                # Integers that an engine cannot hold, and a NaN that it would lose, are meant to.
                meant = counts.get("fallbacks", {}).get("unsafe_values", 0)
                if counts["kind"] == "engine" and counts["cpu_runs"] > meant:
                    return Result("fell back", f"{name}: {counts['fallbacks']} {counts['missed']}")
    except Exception as error:
        return Result("untranslated" if _untranslated(error) else "refused", _told(error))
    return Result("ok", inconclusive=inconclusive)


def _answer(session, case):
    """The outputs, and whether a fallback gave some of them."""

    def fallbacks():
        return sum(sum(each["fallbacks"].values()) for each in session.stats().values())

    before = fallbacks()
    try:
        outputs = session.run(None, case.inputs)
    except Refused as refusal:
        # The lane of parsed networks has no fallback. Only a NaN or an infinity may ask for one.
        is_unusual = any(not np.abs(e).max(initial=0) < 1e3 for e in case.inputs.values())
        if refusal.cause == UNSAFE_VALUES and is_unusual:
            return {}, True
        raise
    return dict(zip(case.expected, outputs, strict=True)), fallbacks() > before


def _compared(got, has_fallen_back, case):
    """A fallback runs with ONNX Runtime's optimizer, as a user's own session does."""
    with contextlib.suppress(trtsub.RequestError):
        if got and has_fallen_back:
            case = Case(case.inputs, case.original.run(case.inputs), original=case.original)
    return compare(got, case, Tolerances(Precision.FP32.tolerance))


def _untranslated(error):
    while error and not isinstance(error, Untranslated | Undefined):
        error = error.__cause__ or error.__context__
    return error is not None


def _told(error):
    cause = error.__cause__ if _untranslated(error.__cause__) else error
    return f"{type(cause).__name__}: {' '.join(str(cause).split())}"[:400]
