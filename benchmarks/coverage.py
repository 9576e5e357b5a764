"""Compiles the public models, or those named, and verifies each on real requests."""

import sys
import tempfile
import time
from pathlib import Path

import trtsub
from benchmarks.measure import show
from benchmarks.zoo import MODELS
from trtsub.report.layout import share


def worst(findings):
    errors = [each.error for each in findings if each.error is not None]
    return f"{max(errors):.0e}" if errors else "-"


def row(name, bundle):
    model = MODELS[name]
    path, options = model.path(), model.options()
    started = time.perf_counter()
    report = trtsub.compile(path, bundle, offload="all", cache_dir=False, **options).to_dict()
    taken = time.perf_counter() - started
    result = trtsub.verify(bundle, model.feeds())
    parts = [each for findings in result.segments.values() for each in findings.values()]
    statuses = {each.status for each in (*parts, *result.outputs.values())}
    return (
        name,
        report["engines"],
        share(report["offloaded_flops"]),
        sum(len(group["nodes"]) for group in report["cpu_reasons"]),
        f"{taken:.0f} s",
        result.ran,
        worst(parts),
        worst(result.outputs.values()),
        ", ".join(sorted(statuses)),
    )


def main(names):
    with tempfile.TemporaryDirectory() as folder:
        rows = [row(name, Path(folder, "model.trtsub")) for name in names or MODELS]
    header = (
        "Model",
        "Engines",
        "FLOPs",
        "CPU nodes",
        "Compile",
        "Ran",
        "Segments",
        "Whole",
        "Result",
    )
    show('With offload="all"', header, rows)


if __name__ == "__main__":
    main(sys.argv[1:])
