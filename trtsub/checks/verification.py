"""`trtsub.verify`: compares each segment, and the whole, with the original model."""

import copy
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

from trtsub.backends.protocol import Runtime
from trtsub.bundle.manifest import Manifest, SegmentEntry
from trtsub.bundle.reading import Bundle, PathLike
from trtsub.checks.draft_sessions import for_all_kernels
from trtsub.checks.error import ATOL, error_between, error_in_any_order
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
from trtsub.checks.tolerances import Metric, Tolerances, read_metric, read_tolerance
from trtsub.runtime.engines import open_runtime
from trtsub.runtime.executor import Executor
from trtsub.runtime.fallbacks import OUT_OF_RANGE, OVERRIDDEN
from trtsub.runtime.loading import read_run_options
from trtsub.runtime.schedule import Step
from trtsub.runtime.session import Session, watched_run
from trtsub.settings import positive_number, yes_or_no
from trtsub.shapes.samples import SamplesLike

# An error may be this many times the model's own, and still be put down to rounding.
_NOISE_MARGIN = 4
# A rounding error makes the rows of their results swap places.
_RANKING = "TopK", "NonMaxSuppression"


def verify(
    bundle: PathLike,
    feeds: SamplesLike = None,
    *,
    tolerance: float | Mapping[str, float] | None = None,
    metric: Metric | None = None,
    require_plans: bool = False,
    atol: float = ATOL,
    device: int = 0,
    driver: str = "cuda-bindings",
    op_libraries: Iterable[PathLike] = (),
    plugin_libraries: Iterable[PathLike] = (),
) -> Verification:
    """Runs the plans where it can, and otherwise the ONNX that they were built from."""
    opened = Bundle(bundle)
    manifest = opened.manifest
    allowed = _tolerances(manifest, tolerance, metric)
    require_plans = yes_or_no("require_plans", require_plans)
    atol = atol and positive_number("atol", atol)
    cpu, settings = read_run_options(device, driver, 0, op_libraries, plugin_libraries, None)
    has_engines = any(segment.engine for segment in manifest.program.walk())
    passes, requests = for_all_kernels(manifest, settings), list(requests_for(manifest, feeds))
    real = open_runtime(opened, passes[0], "silent") if has_engines else None
    runtime: Runtime = real or SourceRuntime(opened, cpu)
    ran = "plan" if real else "onnx" if has_engines else "cpu"
    judge = _Judge(Reference(opened, cpu), manifest, allowed, atol, ran)
    passes = passes if real else passes[:1]
    for each in passes:
        first = each is passes[0]
        opening = (lambda: runtime) if first else partial(open_runtime, opened, each, "silent")
        with Session(opened if first else Bundle(bundle), cpu, opening, "silent", 1) as session:
            for feed in requests:
                judge.request(session, feed)
    # An engine that loads may still be in a branch that no request takes.
    has_run = real is not None and any(e["engine_runs"] for e in session.stats().values())
    description = {
        "plan": f"The plans ran on {runtime.description}.",
        "onnx": "There is no GPU, so no plan ran. In each engine's place, ONNX Runtime ran the "
        "ONNX that the builder was given.",
        "cpu": "The bundle has no engine. ONNX Runtime ran its segments.",
    }[ran]
    if feeds is None:
        description += (
            " A request was made up for each profile, at its opt shapes."
            if manifest.profiles
            else " The request was made up, at the opt shapes."
        )
    if ran == "onnx" and manifest.build.precision not in ("fp32", "tf32"):
        description += f" This is a simulation of {manifest.build.precision}."
    if metric is None and any(each.status == FAILED for each in judge.outputs.values()):
        if manifest.metric_tolerance:
            description += " It was compiled with a metric: give that to trtsub.verify too."
        elif any(map(_ranks, manifest.program.walk())):
            description += " TopK and NMS may swap rows: give a metric, or a tolerance by output."
    fallbacks = {name: times // len(passes) for name, times in judge.fallbacks.items()}
    findings = judge.outputs, dict(judge.segments), fallbacks
    lacks_plans = require_plans and not has_run
    return Verification(
        ran, description, allowed.rest, len(requests), *findings, allowed.named, lacks_plans
    )


def _tolerances(manifest: Manifest, tolerance: Any, metric: Any) -> Tolerances:
    metric = None if metric is None else read_metric("metric", metric)
    default = (manifest.metric_tolerance if metric else None) or manifest.tolerance
    if tolerance is None:
        return Tolerances(default, manifest.output_tolerances, metric)
    globs = read_tolerance("tolerance", tolerance)
    given = Tolerances.resolve(globs, manifest.program.outputs, default, metric)
    kept = {} if "*" in globs else manifest.output_tolerances
    return replace(given, named=kept | given.named)


class _Judge:
    def __init__(
        self, reference: Reference, manifest: Manifest, allowed: Tolerances, atol: float, ran: str
    ) -> None:
        self.outputs: dict[str, Finding] = {}
        self.segments: dict[str, dict[str, Finding]] = defaultdict(dict)
        self.fallbacks: Counter[str] = Counter()
        self._reference, self._random, self._ran = reference, set(manifest.random), ran
        self._allowed, self._atol = allowed, atol
        # A metric's tolerance is in its own units, which say nothing about a tensor.
        self._by_tensor = replace(allowed, rest=manifest.tolerance) if allowed.metric else allowed
        self._matching: set[str] = set()
        self._crossings: Values = {}

    def request(self, session: Session, feed: Values) -> None:
        reference = self._reference
        expected = reference.outputs(feed)
        names = [port.name for port in session.get_outputs()]
        results = dict(zip(names, session.run(None, feed), strict=True))
        allowed = self._allowed
        plain = {name: results[name] for name in names if not allowed.is_by_metric(name)}
        found = self._compare(plain, expected, "bundle", lambda o: reference.outputs(feed, o))
        if allowed.metric:
            error = allowed.measure(results, expected)
            status = PASSED if error <= allowed.rest else FAILED
            note = "by the metric" if status == PASSED else "is too far off, by the metric"
            found = {
                name: found.get(name, Finding(status, error, "bundle", note)) for name in names
            }
        _keep_worst(self.outputs, found)
        self._matching = set() if any(e.status == FAILED for e in found.values()) else set(names)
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
        served = executor.trail[-1][1]
        findings = self.segments[segment.name]
        if served in ("engine", "cpu"):
            ran = self._ran if served == "engine" else "cpu"
            rerun = partial(self._reference.segment, segment, feed)
            found = self._compare(results, expected, ran, rerun)
            for name, each in found.items():
                if each.status == FAILED and (
                    note := self._excuse(segment, name, results[name], expected[name])
                ):
                    found[name] = replace(each, status=NOT_COMPARABLE, note=note)
            _keep_worst(findings, found)
        else:
            self.fallbacks[segment.name] += 1
            status = NOT_CHECKED if served in (OUT_OF_RANGE, OVERRIDDEN) else FAILED
            note = f"came from the fallback ({served.replace('_', ' ')})"
            _keep_worst(findings, dict.fromkeys(results, Finding(status, None, "fallback", note)))

    def _excuse(self, segment: SegmentEntry, name: str, got: Any, wanted: Any) -> str:
        """Why a difference does not count, on a request whose outputs all match."""
        if name in self._matching and self._allowed.is_by_metric(name):
            return "is judged by the metric"
        may_swap = self._matching and _ranks(segment)
        if may_swap and error_in_any_order(got, wanted, self._atol) <= self._by_tensor.of(name):
            return "differs only in the order of its rows, and the outputs match"
        return ""

    def _compare(
        self, results: Values, expected: Values, ran: str, rerun: Callable[[bool], Values]
    ) -> dict[str, Finding]:
        """`rerun` computes the expected values again, with or without optimizations."""
        once = cache(rerun)
        again = cache(lambda: [rerun(True), rerun(True)])

        def finding(name: str) -> Finding:
            tolerance = self._by_tensor.of(name)
            error, needed = error_between(results[name], expected[name], self._atol)
            if name in self._random and any(
                error_between(each[name], once(True)[name])[0] for each in again()
            ):
                return Finding(NOT_COMPARABLE, None, ran, "depends on a random op")
            if needed <= tolerance:
                return Finding(PASSED, error, ran)
            # Without VNNI, the int8 kernels that ONNX Runtime's optimizer picks saturate.
            written, needed = error_between(results[name], once(False)[name], self._atol)
            if needed <= tolerance:
                return Finding(PASSED, written, ran, "against the original with no optimization")
            own = max(error_between(once(o)[name], expected[name])[0] for o in (True, False))
            if tolerance < own < math.inf and error <= own * _NOISE_MARGIN:
                note = f"differs by {own:.1e} between ONNX Runtime's own optimization levels"
                return Finding(NOT_COMPARABLE, error, ran, note)
            unlike = "differs in shape, in type, or in where it is finite"
            return Finding(FAILED, error, ran, unlike if error == math.inf else "is too far off")

        return {name: finding(name) for name in results}


def _ranks(segment: SegmentEntry) -> bool:
    return any(node.op in _RANKING for node in segment.nodes)


def _keep_worst(kept: dict[str, Finding], new: dict[str, Finding]) -> None:
    for name, finding in new.items():
        if name not in kept or finding.severity > kept[name].severity:
            kept[name] = finding
