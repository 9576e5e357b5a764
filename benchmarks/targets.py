"""Prints the speeds of docs/figures.md."""

import statistics
import tempfile
from pathlib import Path

from benchmarks import gpu_path, memory, speed
from benchmarks.measure import hardware, show
from benchmarks.zoo import MODELS


def fp32(folder):
    rows, ratios = [], []
    for name in speed.FP32_MODELS:
        taken = speed.fp32_latency(name, folder / name)
        ratios.append(taken["trtsub"] / min(taken["ort"], taken["bare"]))
        rows.append((name, *(f"{each * 1e3:.1f}" for each in taken.values()), f"{ratios[-1]:.2f}"))
    header = "Model", "trtsub", "ONNX Runtime", "Bare OpenVINO", "Over the faster"
    show("fp32 latency, in ms", header, rows)
    return statistics.geometric_mean(ratios)


def measures(folder):
    bundle = folder / "bundle"
    yield "fp32 latency over the faster peer's", "<= 1.03", f"{fp32(folder):.2f}"
    yield "Hybrid speed over ONNX Runtime's", ">= 1.15", f"{speed.hybrid_speedup(bundle):.2f}"
    extra, ratio = speed.overhead_per_step(bundle)
    yield "Overhead a step", "<= 10 us", f"{extra * 1e6:.1f} us (ratio {ratio:.2f})"
    counted = ", ".join(map(str, gpu_path.counts(bundle)))
    yield "Stand-in: allocations, synchronizes, host copies", "0, 1, 0", counted
    ours, bare = memory.resnet_bytes(MODELS["resnet"].path(), folder / "resnet")
    yield "Memory over the bare engine's", "<= 1.3", f"{ours / bare:.2f} ({ours / 1e6:.0f} MB)"
    early, late = memory.minilm_bytes(folder / "minilm")
    yield "Memory after 10,000 requests over 1,000", "flat", f"{late / early:.3f}"
    on_gpu = gpu_path.against_a_bare_loop(bundle)
    yield "GPU latency over a bare loop's", "<= 1.05", f"{on_gpu:.2f}" if on_gpu else "not measured"


def main():
    with tempfile.TemporaryDirectory() as folder:
        show(hardware(), ("Measure", "Target", "Result"), list(measures(Path(folder))))


if __name__ == "__main__":
    main()
