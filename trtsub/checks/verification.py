"""`trtsub.verify`: compares each segment, and the whole, with the original model."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from trtsub.backends.runtime_protocol import Runtime
from trtsub.bundle.manifest import Manifest
from trtsub.bundle.reading import Bundle, PathLike
from trtsub.checks.compare.comparison import Comparison, Inconclusive, Match, Mismatch
from trtsub.checks.compare.metrics import Metric
from trtsub.checks.compare.sessions import Comparisons, answer, compare_answers
from trtsub.checks.compare.tolerances import (
    Tolerances,
    read_tolerance,
    stored_tolerances,
)
from trtsub.checks.draft_sessions import for_all_kernels
from trtsub.checks.findings import (
    FAILED,
    NOT_CHECKED,
    NOT_COMPARABLE,
    PASSED,
    Finding,
    Verification,
)
from trtsub.checks.inputs.typical_requests import labelled_requests_for
from trtsub.checks.reference.answers import Reference
from trtsub.checks.simulation import SourceRuntime
from trtsub.decoder.conversations import conversation
from trtsub.errors import listing
from trtsub.options.readers import positive_number, yes_or_no
from trtsub.output_error import ATOL
from trtsub.runtime.engines import open_runtime
from trtsub.runtime.fallbacks import BY_DESIGN, OVERFLOW
from trtsub.runtime.loading import LoadOptions
from trtsub.runtime.session import Session
from trtsub.shapes.ranges.samples import SamplesLike

_STATUSES = {Match: PASSED, Inconclusive: NOT_COMPARABLE, Mismatch: FAILED}


def verify(
    bundle: PathLike,
    feeds: SamplesLike = None,
    *,
    tolerance: float | Mapping[str, float] | None = None,
    metric: Metric | str | None = None,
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
    allowed = _tolerances(manifest, tolerance, metric, atol)
    require_plans = yes_or_no("require_plans", require_plans)
    libraries = {"op_libraries": op_libraries, "plugin_libraries": plugin_libraries}
    machine = LoadOptions.read({"device": device, "driver": driver, "concurrency": 1} | libraries)
    cpu, settings = machine.cpu, machine.run_settings
    has_engines = any(segment.engine for segment in manifest.program.walk())
    reference, passes = Reference(opened, cpu), for_all_kernels(manifest, settings)
    if manifest.decoder and feeds is None:
        steps = conversation(manifest, reference.original(None).run, bool(allowed.unjudged))
        requests = [(str(number), feed) for number, feed in enumerate(steps)]
    else:
        requests = list(labelled_requests_for(manifest, feeds))
    real = open_runtime(opened, passes[0], "silent") if has_engines else None
    runtime: Runtime = real or SourceRuntime(opened, cpu)
    ran = "plan" if real else "onnx" if has_engines else "cpu"
    findings = _Findings(manifest, ran, allowed.unjudged)
    passes = passes if real else passes[:1]
    for each in passes:
        first = each is passes[0]
        opening = (lambda: runtime) if first else partial(open_runtime, opened, each, "silent")
        with Session(opened if first else Bundle(bundle), cpu, opening, "silent", 1) as session:
            for label, feed in requests:
                trace = reference.trace(feed, is_made_up=feeds is None)
                findings.add(compare_answers(answer(session, trace), trace, allowed), label)
    # An engine that loads may still be in a branch that no request takes.
    has_run = real is not None and any(e["engine_runs"] for e in session.stats().values())
    description = {
        "plan": f"The plans ran on {runtime.description}.",
        "onnx": "There is no GPU, so no plan ran. In each engine's place, ONNX Runtime ran the "
        "ONNX that the builder was given.",
        "cpu": "The bundle has no engine. ONNX Runtime ran its segments.",
    }[ran]
    if feeds is None and manifest.decoder:
        description += " The steps of a sequence were made up."
    elif feeds is None:
        description += (
            " A request was made up for each profile, at its opt shapes."
            if manifest.profiles
            else " The request was made up, at the opt shapes."
        )
    if ran == "onnx" and manifest.build.precision.formats[0].bits < 32:
        description += f" This is a simulation of {manifest.build.precision}."
    if allowed.metric and manifest.metric and metric is None:
        description += f" The bundle's metric is {manifest.metric}."
    if allowed.unjudged:
        description += (
            " The logits are judged by their mean KL divergence, and the caches by those."
        )
    elif any(map(allowed.follows_the_model, manifest.program.outputs)):
        description += " The default tolerance is for whole outputs. A row's follows the model."
    if findings.overflowed:
        description += (
            f" fp16 overflowed on request {listing(findings.overflowed, 4)}, so the fallback "
            "answered. If such requests are common, compile again with one among the samples."
        )
    has_failed = any(each.status == FAILED for each in findings.outputs.values())
    if has_failed and allowed.metric is None and manifest.metric_tolerance:
        description += " It was compiled with a metric: give that to verify too."
    if has_failed and feeds is None and manifest.accuracy and not manifest.accuracy.made_up:
        description += (
            " It met its tolerance on samples, which a made-up request may not resemble: "
            "verify it on real requests (--inputs)."
        )
    fallbacks = {name: times // len(passes) for name, times in findings.fallbacks.items()}
    tables = findings.outputs, dict(findings.segments), fallbacks
    lacks_plans = require_plans and not has_run
    return Verification(
        ran, description, allowed.rest, len(requests), *tables, allowed.named, lacks_plans
    )


def _tolerances(manifest: Manifest, tolerance: Any, metric: Any, atol: float) -> Tolerances:
    stored = replace(
        stored_tolerances(manifest, metric, tolerance is not None),
        atol=atol and positive_number("atol", atol),
    )
    globs = {} if tolerance is None else read_tolerance("tolerance", tolerance)
    return stored.with_globs(globs, manifest.program.outputs)


class _Findings:
    """The worst of each output, over the requests."""

    def __init__(self, manifest: Manifest, ran: str, unjudged: frozenset[str]) -> None:
        self.outputs: dict[str, Finding] = {}
        self.segments: dict[str, dict[str, Finding]] = defaultdict(dict)
        self.fallbacks: Counter[str] = Counter()
        # The requests in which fp16 overflowed, in their order.
        self.overflowed: dict[str, None] = {}
        self._outputs_of = {each.name: each.outputs for each in manifest.program.walk()}
        self._ran, self._unjudged = ran, unjudged

    def add(self, found: Comparisons, request: str) -> None:
        _keep_worst(self.outputs, self._findings(found.outputs, "bundle", request))
        for segment, runs in found.segments.items():
            for served, outputs in runs:
                if served in ("engine", "cpu"):
                    new = self._findings(
                        outputs, self._ran if served == "engine" else "cpu", request
                    )
                else:
                    self.fallbacks[segment] += 1
                    self.overflowed |= {request: None} if served == OVERFLOW else {}
                    status = NOT_CHECKED if served in BY_DESIGN else FAILED
                    note = f"came from the fallback ({served.replace('_', ' ')})"
                    finding = Finding(status, None, "fallback", note, request)
                    new = dict.fromkeys(self._outputs_of[segment], finding)
                _keep_worst(self.segments[segment], new)

    def _findings(
        self, outputs: Mapping[str, Comparison], ran: str, request: str
    ) -> dict[str, Finding]:
        """An error that has no limit is left out, since it would pass for the worst."""
        errors = {n: None if n in self._unjudged else e.error for n, e in outputs.items()}
        return {
            n: Finding(_STATUSES[type(e)], errors[n], ran, e.note, request)
            for n, e in outputs.items()
        }


def _keep_worst(kept: dict[str, Finding], new: dict[str, Finding]) -> None:
    for name, finding in new.items():
        if name not in kept or finding.severity > kept[name].severity:
            kept[name] = finding
