"""Compiles the public models, or those named, and verifies each on real requests."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime

import trtsub
from benchmarks.measure import show
from benchmarks.zoo import MODELS
from tests.network import Untranslated, parsed_session
from trtsub.backends.cpu import Cpu
from trtsub.bundle.reading import Bundle
from trtsub.checks.compare.comparison import plain_error
from trtsub.checks.simulation import simulated_session
from trtsub.output_error import Measure
from trtsub.report.layout import amount, share

BACKENDS = "tensorrt-rtx", "openvino"
HEADER = (
    "Model",
    "Engines",
    "FLOPs",
    "CPU nodes",
    "Compile",
    "Plans",
    "Ran",
    "Fallbacks",
    "Segments",
    "Whole",
    "As parsed",
    "From float",
    "Result",
)


def worst(findings):
    errors = [each.error for each in findings if each.error is not None]
    return f"{max(errors):.0e}" if errors else "-"


def distance_from_float(model, bundle):
    """The engines' ONNX's distance from the float model, over the original's distance."""
    if not model.float_model:
        return "-"
    sessions = (
        onnxruntime.InferenceSession(MODELS[model.float_model].path()),
        onnxruntime.InferenceSession(model.path()),
        simulated_session(Bundle(bundle), Cpu()),
    )
    exact, original, lowered = (
        np.concatenate([each.run(None, feed)[0].ravel() for feed in model.feeds()])
        for each in sessions
    )
    return f"{np.linalg.norm(lowered - exact) / np.linalg.norm(original - exact):.2f}"


def error_as_parsed(model, bundle):
    """The worst error of an output, when each engine is the network that the parser made."""
    original = onnxruntime.InferenceSession(model.path())
    try:
        with parsed_session(bundle) as session:
            pairs = ((session.run(None, feed), original.run(None, feed)) for feed in model.feeds())
            return f"{max(plain_error(*pair, Measure()) for pair in pairs):.0e}"
    except Untranslated:
        return "-"


def row(name, bundle, backend):
    model = MODELS[name]
    path, options = model.path(), model.options() | {"backend": backend, "offload": model.offload}
    started = time.perf_counter()
    report = trtsub.compile(path, bundle, cache_dir=False, **options).to_dict()
    taken = time.perf_counter() - started
    result = trtsub.verify(bundle, model.feeds())
    parts = [each for findings in result.segments.values() for each in findings.values()]
    statuses = {each.status for each in (*parts, *result.outputs.values())}
    is_rtx = backend == "tensorrt-rtx"
    return (
        name,
        report["engines"],
        share(report["offloaded_flops"]),
        sum(len(group["nodes"]) for group in report["cpu_reasons"]),
        f"{taken:.0f} s",
        amount(sum(plan.stat().st_size for plan in bundle.glob("*.plan")), "B"),
        result.ran,
        len(result.to_dict()["fallbacks"]),
        worst(parts),
        worst(result.outputs.values()),
        error_as_parsed(model, bundle) if is_rtx else "-",
        distance_from_float(model, bundle),
        ", ".join(sorted(statuses)),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODELS))
    parser.add_argument("--backend", choices=BACKENDS)
    arguments = parser.parse_args()
    for backend in [arguments.backend] if arguments.backend else BACKENDS:
        with tempfile.TemporaryDirectory() as folder:
            rows = [row(name, Path(folder, "model.trtsub"), backend) for name in arguments.names]
        show(backend, HEADER, rows)


if __name__ == "__main__":
    main()
