"""The kernels and bytes of the models, or of those named, beside those of a plain cast to fp16."""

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
_MOST = {"minilm": 0.85, "gpt2": 0.85, "gpt2-cache": 0.85, "vit": 0.85}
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
    return f"{error:.4f}", "passed" if result.ok else "FAILED"


def _megabytes(estimates):
    """Some models build for a range of shapes, and not for one shape alone."""
    try:
        return f"{sum(each().moved for each in estimates) / 1e6:.1f}"
    except RuntimeError:
        return "?"


def against_the_peer(name, folder):
    """A row of the table, the ratio of kernels, and the targets that it misses."""
    report, ours = compiled(name, folder)
    peer = build_peer(EVERY_MODEL[name], folder, report["backend"], report["target"])
    fused = sum(each["kind"] == "attention" for each in ours)
    lowered = sum(v for k, v in report["work_by_precision"].items() if k[:4] in ("fp16", "int8"))
    has_attention = any(s["engine"] and s["engine"]["attention"] for s in report["segments"])
    misses = ["work in fp16"] * (has_attention and lowered < 0.95)
    ratio, theirs = None, ("refused", "", "", "")
    if peer:
        ratio, their_fused = (
            len(ours) / len(peer.launches),
            sum(each.kind == "attention" for each in peer.launches),
        )
        misses += ["kernels"] * (ratio > _MOST.get(name, 1)) + ["attention"] * (fused < their_fused)
        shapes = {
            n: e[1] if isinstance(e[0], tuple) else e for n, e in EVERY_MODEL[name].shapes.items()
        }
        theirs = (
            len(peer.launches),
            their_fused,
            _megabytes([partial(traffic, folder / SOURCE, shapes)]),
            f"{ratio:.2f}",
        )
    engines = (each for each in flattened(report["segments"]) if each["engine"])
    moved = _megabytes([partial(of_an_engine, folder / "bundle", each) for each in engines])
    row = (
        name,
        report["engines"],
        len(ours),
        fused,
        moved,
        *theirs,
        share(lowered),
        *verdict(name, folder),
    )
    misses += ["verify"] * (row[-1] != "passed")
    print(*row, file=sys.stderr, flush=True)
    return row, ratio, [f"{name}: {each}" for each in misses]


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
    with tempfile.TemporaryDirectory() as holder:
        found = [against_the_peer(name, Path(holder)) for name in names or EVERY_MODEL]
        more = [quantized(*each, Path(holder)) for each in _QUANTIZED if not names]
    header = (
        "Model",
        "Engines",
        "Kernels",
        "Fused",
        "MB",
        "Peer's",
        "Fused",
        "MB",
        "Ratio",
        "Narrow",
    )
    title = "TensorRT-RTX, fp16, for 8.9. Bytes are estimates. Neither they nor counts are times."
    show(title, (*header, "Error", "verify"), [row for row, _, _ in found])
    misses = [miss for *_, some in (*found, *more) for miss in some]
    if ratios := [ratio for _, ratio, _ in found if ratio]:
        mean = statistics.geometric_mean(ratios)
        print(f"The geometric mean of {len(ratios)} ratios is {mean:.3f}, for a target of 0.80.")
        misses += ["the geometric mean"] * (mean > 0.80 and not names)
    if more:
        header = "Model", "Precision", "Kernels", "Fused", "fp32 products", "Error", "verify"
        show("Quantized", header, [row for row, _ in more])
    return f"Missed: {'; '.join(misses)}." if misses else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
