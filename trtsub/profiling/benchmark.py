"""`trtsub bench`: host-to-host latency, by turns with the peers that are installed."""

import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnxruntime

from trtsub.backends.cpu import complaint
from trtsub.bundle.manifest import REFERENCE_FILE
from trtsub.bundle.reading import PathLike
from trtsub.checks.inputs.typical_requests import requests_for
from trtsub.errors import EngineError
from trtsub.options.readers import positive_number, whole_number
from trtsub.report.layout import lines_of, table
from trtsub.runtime.loading import load_for_timing
from trtsub.runtime.session import Session
from trtsub.shapes.ranges.samples import SamplesLike

Action = Callable[[], object]
_PROVIDERS = {
    "CPU": ["CPUExecutionProvider"],
    "CUDA": ["CUDAExecutionProvider", "CPUExecutionProvider"],
    "TensorRT": ["TensorrtExecutionProvider", "CUDAExecutionProvider", "CPUExecutionProvider"],
}
_TURNS = 10
# Long enough for the last contender's threads to stop spinning.
_PAUSE_SECONDS = 0.06


@dataclass(frozen=True)
class Benchmark:
    latencies: dict[str, list[float]]
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        ours = np.median(self.latencies["trtsub"])
        results = {
            name: {
                "runs": len(times),
                **{f"p{n}_ms": float(np.percentile(times, n)) * 1e3 for n in (50, 90, 99)},
                "per_second": len(times) / sum(times),
                "trtsub_speedup": float(np.median(times) / ours),
            }
            for name, times in self.latencies.items()
        }
        return {"results": results, "notes": self.notes}

    def __str__(self) -> str:
        rows = [
            (name, runs, *(f"{each:.3f}" for each in times), f"{rate:.1f}", f"{ratio:.2f}")
            for name, found in self.to_dict()["results"].items()
            for runs, *times, rate, ratio in [found.values()]
        ]
        header = "", "Runs", "p50 ms", "p90 ms", "p99 ms", "Per second", "trtsub's speed-up"
        return lines_of([*table([header, *rows]), *([""] if self.notes else []), *self.notes])


def bench(
    bundle: PathLike,
    feeds: SamplesLike = None,
    *,
    seconds: float = 3,
    warmup: int = 5,
    **options: Any,
) -> Benchmark:
    seconds, warmup = positive_number("seconds", seconds), whole_number("warmup", warmup, least=0)
    notes = ["The request was made up, at the opt shapes."] if feeds is None else []
    with load_for_timing(bundle, **options) as session:
        requests = list(requests_for(session.core.manifest, feeds))
        contenders = {"trtsub": _cycling(session, requests), **_peers(session, requests, notes)}
        latencies = race(contenders, seconds, max(warmup, warmup and len(requests)))
    stats = session.stats().values()
    if causes := sorted({cause for each in stats for cause in each["fallbacks"]}):
        notes.insert(0, f"Warning: trtsub's figures include CPU fallbacks ({', '.join(causes)}).")
    return Benchmark(latencies, notes)


def race(contenders: Mapping[str, Action], seconds: float, warmup: int) -> dict[str, list[float]]:
    """Each contender's latencies, from short turns that add up to `seconds` for each."""
    for action in contenders.values():
        for _ in range(warmup):
            action()
    latencies: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(_TURNS):
        for name, action in contenders.items():
            time.sleep(_PAUSE_SECONDS)
            action()
            now = time.perf_counter()
            end = now + seconds / _TURNS
            while now <= end:
                started = time.perf_counter()
                action()
                now = time.perf_counter()
                latencies[name].append(now - started)
    return latencies


def _cycling(session: Any, requests: Sequence[Any]) -> Action:
    feeds = itertools.cycle(requests)
    return lambda: session.run(None, next(feeds))


def _peers(session: Session, requests: Sequence[Any], notes: list[str]) -> dict[str, Action]:
    bundle, cpu, runtime = session.core.bundle, session.core.cpu, session.core.runtime
    peers = {}
    for label, providers in _PROVIDERS.items():
        if providers[0] not in onnxruntime.get_available_providers():
            continue
        try:
            peer = cpu.open(bundle.read(REFERENCE_FILE), bundle.path, providers)
            if providers[0] not in peer.get_providers():
                raise RuntimeError("the provider does not load")
            peer.run(None, requests[0])
            peers[f"ONNX Runtime, {label}"] = _cycling(peer, requests)
        except Exception as error:
            notes.append(f"ONNX Runtime, {label} is left out: {complaint(error)}")
    segment, *others = bundle.manifest.program.segments or [None]  # type: ignore[list-item]
    label = f"Bare {bundle.manifest.build.backend} engine"
    session.run(None, requests[0])
    try:
        if runtime is None or others or not segment or not segment.engine:
            raise EngineError("the bundle is not one engine that runs here")
        if len(requests) > 1 or session.stats()[segment.name]["cpu_runs"]:
            raise EngineError("it takes one request, within the engine's range")
        feed = {name: requests[0][name] for name in segment.engine.shapes}
        peers[label] = runtime.bare(bundle.read(str(segment.plan)), feed)
    except EngineError as error:
        notes.append(f"{label} is left out: {error}.")
    return peers
