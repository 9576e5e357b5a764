"""The kernels and bytes of the models, or of those named, beside those of a plain cast to fp16."""

import math
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

import trtsub
from benchmarks.architectures import ARCHITECTURES
from benchmarks.measure import show
from benchmarks.peer import SOURCE, build_peer
from benchmarks.precision import samples
from benchmarks.traffic import of_an_engine, traffic
from benchmarks.zoo import MODELS
from trtsub.report.layout import share
from trtsub.report.text import flattened

EVERY_MODEL = MODELS | ARCHITECTURES
# The real models, each with the most bytes that it may move for one of the plain cast's.
REAL = dict.fromkeys(("minilm", "vit", "resnet", "gpt2", "flan-t5", "smollm2-cache"), 1.05)
REAL |= dict.fromkeys(("ocr-det", "ocr-rec", "whisper-decoder"), 1.05)
REAL |= {"whisper-encoder": 0.85, "detr": 0.95, "wav2vec2": math.inf}
_MOST_BYTES_ON_AVERAGE, _MOST_KERNELS_ON_AVERAGE = 0.97, 0.80
_MOST_KERNELS = {"minilm": 0.85, "gpt2": 0.85, "gpt2-cache": 0.85, "vit": 0.85}
_QUANTIZED = ("minilm", "int8+fp16"), ("minilm", "fp8+fp16"), ("minilm-int8", "fp16")


def compiled(name, folder, precision="fp16", **options):
    """The report, and the kernels of all its engines."""
    model = EVERY_MODEL[name]
    report = trtsub.compile(
        model.path(),
        folder / "bundle",
        **{"backend": "tensorrt-rtx", "target": "8.9", "offload": "all", "cache_dir": False},
        **model.options() | options | {"precision": precision},
    ).to_dict()
    engines = (each["kernels"] for each in flattened(report["segments"]) if each["kernels"])
    return report, [kernel for each in engines for kernel in each["list"]]


def verdict(name, folder):
    result = trtsub.verify(folder / "bundle", EVERY_MODEL[name].feeds())
    error = max(each.error or 0 for each in result.outputs.values())
    return (
        f"{error:.4f}",
        "FAILED" if not result.ok else "FELL BACK" if result.fallbacks else "passed",
    )


def _megabytes(estimates):
    """NaN for a model that builds for a range of shapes, and not for one shape alone."""
    try:
        return sum(each().moved for each in estimates) / 1e6
    except RuntimeError:
        return math.nan


def _unfused(report):
    """An attention on constants alone is computed at compile time, and needs no kernel."""
    engines = [each for each in flattened(report["segments"]) if each["engine"]]
    return sum(len(e["engine"]["attention"]) - e["kernels"]["fused_attention"] for e in engines)


def against_the_peer(name, folder):
    """A row of the table, the ratios of kernels and of bytes, and the targets that it misses."""
    report, ours = compiled(name, folder)
    peer = build_peer(EVERY_MODEL[name], folder, report["backend"], report["target"])
    fused = sum(each["kind"] == "attention" for each in ours)
    lowered = sum(v for k, v in report["work_by_precision"].items() if k[:4] in ("fp16", "int8"))
    engines = [each for each in flattened(report["segments"]) if each["engine"]]
    moved = _megabytes([partial(of_an_engine, folder / "bundle", each) for each in engines])
    has_attention = any(each["engine"]["attention"] for each in engines)
    misses = ["work in fp16"] * (has_attention and lowered < 0.95)
    ratios, theirs = None, ("refused", "", "", "", "")
    if peer:
        given = EVERY_MODEL[name].shapes
        shapes = {n: e[1] if isinstance(e[0], tuple) else e for n, e in given.items()}
        their_bytes = _megabytes([partial(traffic, folder / SOURCE, shapes)])
        their_fused = sum(each.kind == "attention" for each in peer.launches)
        ratios = len(ours) / len(peer.launches), moved / their_bytes
        theirs = (
            len(peer.launches),
            their_fused,
            f"{their_bytes:.1f}",
            *(f"{e:.2f}" for e in ratios),
        )
        misses += ["kernels"] * (ratios[0] > _MOST_KERNELS.get(name, 1))
        misses += ["bytes"] * (ratios[1] > REAL.get(name, math.inf))
        misses += ["attention"] * (fused < their_fused and _unfused(report) > 0)
    row = name, report["engines"], len(ours), fused, f"{moved:.1f}", *theirs, share(lowered)
    row += verdict(name, folder)
    misses += ["verify"] * (row[-1] != "passed")
    print(*row, file=sys.stderr, flush=True)
    return row, ratios, [f"{name}: {each}" for each in misses]


def quantized(name, precision, folder):
    _, ours = compiled(name, folder, precision, samples=samples("minilm"))
    products = [each for each in ours if each["kind"] in ("attention", "gemm")]
    fused = sum(each["kind"] == "attention" for each in products)
    wide = sum(each["precision"] == "fp32" for each in products)
    misses = [f"{name} in {precision}"] * ((fused, wide) != (6, 0))
    row = name, precision, len(ours), fused, wide, *verdict(name, folder)
    print(*row, file=sys.stderr, flush=True)
    return row, misses


def main(names):
    """The name "real" stands for the real models."""
    chosen = [each for name in names for each in (REAL if name == "real" else [name])]
    with tempfile.TemporaryDirectory() as holder:
        found = {name: against_the_peer(name, Path(holder)) for name in chosen or EVERY_MODEL}
        more = [quantized(*each, Path(holder)) for each in _QUANTIZED if not names]
    ours, theirs = ("Kernels", "Fused", "MB"), ("Peer's", "Fused", "MB")
    header = "Model", "Engines", *ours, *theirs, "Kernels over it", "MB over it", "Narrow"
    title = "TensorRT-RTX, fp16, for 8.9. Bytes are estimates. Neither they nor counts are times."
    show(title, (*header, "Error", "verify"), [row for row, _, _ in found.values()])
    misses = [miss for *_, some in (*found.values(), *more) for miss in some]
    if found.keys() >= REAL.keys():
        columns = zip(*(found[name][1] for name in REAL), strict=True)
        kernels, moved = map(statistics.geometric_mean, columns)
        print(f"On the real models, the geometric means are {kernels:.3f} and {moved:.3f} (bytes).")
        misses += ["the real models' bytes"] * (moved > _MOST_BYTES_ON_AVERAGE)
    if ratios := [pair[0] for _, pair, _ in found.values() if pair]:
        mean = statistics.geometric_mean(ratios)
        print(f"The geometric mean of all {len(ratios)} ratios of kernels is {mean:.3f}.")
        misses += ["the mean of the kernels"] * (mean > _MOST_KERNELS_ON_AVERAGE and not names)
    if more:
        header = "Model", "Precision", "Kernels", "Fused", "fp32 products", "Error", "verify"
        show("Quantized", header, [row for row, _ in more])
    return f"Missed: {'; '.join(misses)}." if misses else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
