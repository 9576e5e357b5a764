"""Compiles many small architectures for TensorRT-RTX in fp16, and shows each that is cut.

python -m benchmarks.survey [NAME...]
"""

import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import trtsub
from benchmarks.architectures import ARCHITECTURES
from benchmarks.families import FAMILIES
from benchmarks.measure import show
from benchmarks.more_architectures import MORE_ARCHITECTURES
from benchmarks.zoo import Model
from trtsub.backends.cpu import Cpu
from trtsub.bundle.reading import Bundle
from trtsub.checks.simulation import simulated_session

# `make models` has benchmarks/foreign_exports.py fill it.
FOREIGN = Path(__file__).parents[1] / "build/foreign"


def _foreign(folder):
    request = dict(np.load(folder / "request.npz"))
    (given,) = onnx.load(folder / "model.onnx").graph.input
    axes = zip(given.type.tensor_type.shape.dim, request[given.name].shape, strict=True)
    ranges = [(size,) * 3 if dim.dim_value else (1, size, 4 * size) for dim, size in axes]
    shapes = {given.name: tuple(zip(*ranges, strict=True))}
    return Model(lambda: folder / "model.onnx", lambda: [request], shapes)


def _differs(bundle, feeds, expected):
    """`verify` compares with converters' nodes where the CPU lacks an op, so that is not enough."""
    with simulated_session(Bundle(bundle), Cpu()) as session:
        got = [session.run(None, feed)[0] for feed in feeds]
    return any(
        np.linalg.norm(a - b) > 0.01 * np.linalg.norm(b) for a, b in zip(got, expected, strict=True)
    )


def row(model, source, bundle):
    """None for a model that does not export, or whose `source` ONNX Runtime does not run."""
    try:
        model.path()
        session = onnxruntime.InferenceSession(source.path(), providers=["CPUExecutionProvider"])
        expected = [session.run(None, feed)[0] for feed in model.feeds()]
    except Exception as error:
        print(f"Left out: {' '.join(str(error).split())[:200]}", file=sys.stderr)
        return None
    options = {"backend": "tensorrt-rtx", "target": "8.9", "precision": "fp16", "cache_dir": False}
    try:
        report = trtsub.compile(model.path(), bundle, **model.options(), **options).to_dict()
    except trtsub.Error as error:
        return 0, "", "does not compile", "", str(error)[:300]
    result, reasons = trtsub.verify(bundle, model.feeds()), report["cpu_reasons"]
    causes = [each for each in reasons if each["kind"] not in ("cost", "neighbour")] or reasons
    cause = "; ".join(f"{each['nodes'][0]['op']}: {each['reason']}" for each in causes[:2])
    is_wrong = source is not model and _differs(bundle, model.feeds(), expected)
    verdict = "passed" if result.ok and not (result.fallbacks or is_wrong) else "FAILED"
    unfused = (re.match(r"(\d+) attentions? did not fuse", each) for each in report["warnings"])
    attention = sum(int(each[1]) for each in unfused if each)
    return report["engines"], sum(len(e["nodes"]) for e in reasons), verdict, attention, cause


def main(names):
    models = ARCHITECTURES | MORE_ARCHITECTURES | FAMILIES
    models |= {each.name: _foreign(each) for each in sorted(FOREIGN.glob("*"))}
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for name in names or models:
            found = row(
                models[name], models[models[name].float_model or name], Path(folder, "bundle")
            )
            print(name, *found or (), file=sys.stderr, flush=True)
            rows += [(name, *found)] if found else []
    show(
        "TensorRT-RTX, fp16",
        ("Model", "Engines", "CPU nodes", "verify", "Not fused", "Cause"),
        rows,
    )
    whole, passed = sum(e[1:3] == (1, 0) for e in rows), sum(e[3] == "passed" for e in rows)
    print(f"Of {len(rows)} that ONNX Runtime runs, {whole} are one engine, and {passed} pass.")
    return passed < len(rows) or whole < 0.95 * len(rows)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
