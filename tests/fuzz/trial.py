"""Compiles one case, runs its requests, and says how that went."""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import trtsub
from tests.fuzz.case import answers
from tests.fuzz.comparing import difference, unsteady
from tests.network import Undefined, Untranslated, parsed_session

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
    excused: int = 0  # Mismatches that rounding explains.

    @property
    def kind(self):
        """What shrinking must keep: the outcome, and the start of an error without its names."""
        words = self.detail.split() if self.outcome not in ("wrong", "fell back") else []
        return self.outcome, [word for word in words if word.rstrip(":").isalpha()][:4]


def trial(case, lane):
    expected = answers(case.model, case.requests)
    options = {"shapes": case.shapes, "cpu_nodes": list(case.cpu_nodes), **LANES[lane]}
    with tempfile.TemporaryDirectory() as folder:
        bundle = Path(folder, "model.trtsub")
        try:
            report = trtsub.compile(case.model, bundle, offload="all", cache_dir=False, **options)
        except Exception as error:
            return Result("crash", _told(error))
        result = _served(case, expected, _sessions(bundle, lane))
    totals = report.to_dict()
    offloaded = round(totals["nodes"] * totals["offloaded_nodes"])
    return replace(result, nodes=totals["nodes"], offloaded=offloaded)


def _sessions(bundle, lane):
    if lane == "parsed":
        yield parsed_session(bundle)
    else:
        yield trtsub.load(bundle, threads=1, cache_dir=False)
        yield trtsub.load(bundle, cache_dir=False)


def _served(case, expected, sessions):
    excused = 0
    try:
        for session in sessions:
            with session:
                results = [session.run(None, feed) for feed in case.requests]
                stats = session.stats()
            for index, feed in enumerate(case.requests):
                faults = _faults(case.model, results[index], expected[index])
                real = sorted(faults.keys() - unsteady(case.model, feed)) if faults else []
                if real:
                    return Result("wrong", f"request {index}: {real[0]} {faults[real[0]]}")
                excused += len(faults)
            for name, counts in stats.items():
                if counts["kind"] == "engine" and counts["cpu_runs"]:
                    return Result("fell back", f"{name}: {counts['fallbacks']} {counts['missed']}")
    except Exception as error:
        return Result("untranslated" if _untranslated(error) else "refused", _told(error))
    return Result("ok", excused=excused)


def _faults(model, results, expected):
    triples = zip(model.graph.output, results, expected, strict=True)
    return {info.name: fault for info, got, right in triples if (fault := difference(got, right))}


def _untranslated(error):
    while error and not isinstance(error, Untranslated | Undefined):
        error = error.__cause__ or error.__context__
    return error is not None


def _told(error):
    cause = error.__cause__ if _untranslated(error.__cause__) else error
    return f"{type(cause).__name__}: {' '.join(str(cause).split())}"[:400]
