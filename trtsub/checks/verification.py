"""`trtsub.verify`: compares each segment, and the whole, with the original model."""

import copy
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

from trtsub.backends.protocol import Runtime
from trtsub.bundle.reading import Bundle, PathLike
from trtsub.checks.error import ATOL, error_between
from trtsub.checks.findings import (
    FAILED,
    NOT_CHECKED,
    NOT_COMPARABLE,
    PASSED,
    Finding,
    Verification,
)
from trtsub.checks.reference import Reference, Values
from trtsub.checks.requests import requests_for
from trtsub.checks.simulation import SourceRuntime
from trtsub.runtime.engines import open_runtime
from trtsub.runtime.executor import Executor
from trtsub.runtime.fallbacks import OUT_OF_RANGE, OVERRIDDEN
from trtsub.runtime.loading import read_run_options
from trtsub.runtime.schedule import Step
from trtsub.runtime.session import Session, watched_run
from trtsub.settings import positive_number
from trtsub.shapes.samples import SamplesLike

# An error may be this many times the model's own, and still be put down to rounding.
_NOISE_MARGIN = 4


def verify(
    bundle: PathLike,
    feeds: SamplesLike = None,
    *,
    tolerance: float | None = None,
    atol: float = ATOL,
    device: int = 0,
    driver: str = "cuda-bindings",
    op_libraries: Iterable[PathLike] = (),
    plugin_libraries: Iterable[PathLike] = (),
) -> Verification:
    """Runs the plans where it can, and otherwise the ONNX that they were built from."""
    opened = Bundle(bundle)
    manifest = opened.manifest
    allowed = manifest.tolerance if tolerance is None else positive_number("tolerance", tolerance)
    atol = atol and positive_number("atol", atol)
    cpu, settings = read_run_options(device, driver, 0, op_libraries, plugin_libraries, None)
    has_engines = any(segment.engine for segment in manifest.program.walk())
    real = open_runtime(opened, settings, "silent") if has_engines else None
    runtime: Runtime = real or SourceRuntime(opened, cpu)
    ran = "plan" if real else "onnx" if has_engines else "cpu"
    judge = _Judge(Reference(opened, cpu), set(manifest.random), allowed, atol, ran)
    count = 0
    with Session(opened, cpu, lambda: runtime, "silent", 1) as session:
        for feed in requests_for(manifest, feeds):
            judge.request(session, feed)
            count += 1
    description = {
        "plan": f"The plans ran on {runtime.description}.",
        "onnx": "There is no GPU, so no plan ran. In each engine's place, ONNX Runtime ran the "
        "ONNX that the builder was given.",
        "cpu": "The bundle has no engine. ONNX Runtime ran its segments.",
    }[ran] + (" The request was made up, at the opt shapes." if feeds is None else "")
    if ran == "onnx" and manifest.build.precision not in ("fp32", "tf32"):
        description += f" This is a simulation of {manifest.build.precision}."
    return Verification(
        ran, description, allowed, count, judge.outputs, dict(judge.segments), dict(judge.fallbacks)
    )


class _Judge:
    def __init__(
        self, reference: Reference, random: set[str], tolerance: float, atol: float, ran: str
    ) -> None:
        self.outputs: dict[str, Finding] = {}
        self.segments: dict[str, dict[str, Finding]] = defaultdict(dict)
        self.fallbacks: Counter[str] = Counter()
        self._reference, self._random, self._ran = reference, random, ran
        self._tolerance, self._atol = tolerance, atol
        self._crossings: Values = {}

    def request(self, session: Session, feed: Values) -> None:
        reference = self._reference
        expected = reference.outputs(feed)
        names = [port.name for port in session.get_outputs()]
        results = dict(zip(names, session.run(None, feed), strict=True))
        self._compare(
            self.outputs, results, expected, "bundle", lambda o: reference.outputs(feed, o)
        )
        self._crossings = reference.crossings(feed)
        watched_run(session, feed, self)

    def run(self, step: Step, values: list[Any], executor: Executor) -> None:
        """Runs a segment on the reference's inputs, and hands the reference's outputs on."""
        segment, slots = step.segment, step.slots
        feed = {n: executor.to_host(values[slots[n]]) for n in segment.inputs} | {
            **executor.overrides
        }
        step.run(values, executor)
        results = {n: copy.copy(executor.to_host(values[slots[n]])) for n in segment.outputs}
        expected = self._crossings
        if not expected.keys() >= results.keys():
            expected = self._reference.segment(segment, feed, optimize=True)
        for name in segment.outputs:
            values[slots[name]] = expected[name]
        _, served = executor.trail[-1]
        findings = self.segments[segment.name]
        if served in ("engine", "cpu"):
            ran = self._ran if served == "engine" else "cpu"
            self._compare(
                findings,
                results,
                expected,
                ran,
                lambda o: self._reference.segment(segment, feed, o),
            )
        else:
            self.fallbacks[segment.name] += 1
            status = NOT_CHECKED if served in (OUT_OF_RANGE, OVERRIDDEN) else FAILED
            note = f"came from the fallback ({served.replace('_', ' ')})"
            _keep_worst(findings, dict.fromkeys(results, Finding(status, None, "fallback", note)))

    def _compare(
        self,
        findings: dict[str, Finding],
        results: Values,
        expected: Values,
        ran: str,
        rerun: Callable[[bool], Values],
    ) -> None:
        """`rerun` computes the expected values again, with or without optimizations."""
        once = cache(rerun)
        again = cache(lambda: [rerun(True), rerun(True)])

        def finding(name: str) -> Finding:
            error, needed = error_between(results[name], expected[name], self._atol)
            if name in self._random and any(
                error_between(each[name], once(True)[name])[0] for each in again()
            ):
                return Finding(NOT_COMPARABLE, None, ran, "depends on a random op")
            if needed <= self._tolerance:
                return Finding(PASSED, error, ran)
            # Without VNNI, the int8 kernels that ONNX Runtime's optimizer picks saturate.
            written, needed = error_between(results[name], once(False)[name], self._atol)
            if needed <= self._tolerance:
                return Finding(PASSED, written, ran, "against the original with no optimization")
            own = max(error_between(once(o)[name], expected[name])[0] for o in (True, False))
            if self._tolerance < own < math.inf and error <= own * _NOISE_MARGIN:
                note = f"differs by {own:.1e} between ONNX Runtime's own optimization levels"
                return Finding(NOT_COMPARABLE, error, ran, note)
            unlike = "differs in shape, in type, or in where it is finite"
            return Finding(FAILED, error, ran, unlike if error == math.inf else "is too far off")

        _keep_worst(findings, {name: finding(name) for name in results})


def _keep_worst(kept: dict[str, Finding], new: dict[str, Finding]) -> None:
    for name, finding in new.items():
        if name not in kept or finding.severity > kept[name].severity:
            kept[name] = finding
