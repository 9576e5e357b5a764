"""Prints the size, speed and error of three models in each precision."""

import math
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime

import trtsub
from benchmarks import real_inputs as real
from benchmarks.measure import hardware, show
from benchmarks.speed import medians, on_openvino, typical_feed
from benchmarks.zoo import MODELS
from trtsub.checks.compare.tolerances import Tolerances
from trtsub.options.precision import Precision
from trtsub.precision.quantization.calibration import OBSERVERS

NAMES = "resnet", "minilm", "ocr-det"


def samples(name):
    if name == "resnet":
        return [{"pixel_values": each} for each in real.photographs(224)]
    if name == "minilm":
        return [real.tokens(each) for each in real.SENTENCES[:8]]
    printed = [real.printed(size) for size in (11, 16, 26)]
    return [{"x": each} for each in (*printed, real.picture("text", 192, 448))]


def unseen(name):
    if name == "resnet":
        return MODELS[name].feeds()
    if name == "minilm":
        return [real.tokens(each) for each in real.SENTENCES[8:]]
    views = ("page", 640, 640), ("page", 192, 384), ("page", 256, 640, slice(100, 191))
    return [{"x": real.picture(*view)} for view in views]


def measure(precision):
    usual = Precision(precision).tolerance
    return Tolerances(usual, usual=usual).measure_of("")


def errors(name, session, precision="int8"):
    """The error on each unseen request."""
    exact = onnxruntime.InferenceSession(MODELS[name].path())
    pairs = ((session.run(None, feed)[0], exact.run(None, feed)[0]) for feed in unseen(name))
    return [measure(precision).error(*pair) for pair in pairs]


def low_share(summary, precision):
    return f"{summary['work_by_precision'].get(precision, 0):.0%}"


def speedup(name, session):
    feed, peer = typical_feed(name), onnxruntime.InferenceSession(MODELS[name].path())
    taken = medians(
        {"ours": partial(session.run, None, feed), "ort": partial(peer.run, None, feed)}
    )
    return taken["ort"] / taken["ours"]


def tensorrt(bundle):
    rows = []
    for name in NAMES:
        sizes = []
        for precision in "fp32", "fp16", "bf16", "int8", *["fp8"] * (name == "resnet"):
            summary = trtsub.compile(
                MODELS[name].path(),
                bundle,
                shapes=MODELS[name].shapes,
                samples=samples(name),
                precision=precision,
                # RTX has fp8 from this compute capability on.
                target="8.9",
                cache_dir=False,
            ).to_dict()
            sizes.append(sum(plan.stat().st_size for plan in bundle.glob("*.plan")))
            (found,) = trtsub.verify(bundle, unseen(name)).outputs.values()
            guard = summary["accuracy"]
            held = f"{guard['error']:.4f}, {len(guard['raised'])} raised" if guard else ""
            size, low = f"{sizes[-1] / sizes[0]:.2f}", low_share(summary, precision)
            rows.append(
                (name, precision, summary["engines"], low, size, f"{found.error:.4f}", held)
            )
    header = "Model", "Precision", "Engines", "Work in it", "Plan", "Unseen error", "Guard"
    show("TensorRT-RTX, with errors from the simulation", header, rows)


def openvino(bundle):
    rows, ratios = [], []
    for name, precision in *((each, "bf16") for each in NAMES), ("resnet", "int8"):
        options = {"shapes": MODELS[name].shapes, "samples": samples(name), "precision": precision}
        with on_openvino(MODELS[name].path(), bundle, **options) as session:
            found, ratio = errors(name, session, precision), speedup(name, session)
        summary = trtsub.explain(bundle).to_dict()
        ratios += [ratio] * (precision == "bf16")
        raised = len(summary["accuracy"]["raised"])
        figures = f"{np.mean(found):.4f}", f"{max(found):.4f}", f"{ratio:.2f}"
        rows.append((name, precision, raised, low_share(summary, precision), *figures))
        if name == "ocr-det":
            print("On photographs, where it finds next to no text:", on_photographs(bundle))
    found = errors("resnet", onnxruntime.InferenceSession(MODELS["resnet-qdq"].path()))
    rows.append(
        ("resnet", "quantize_static", "", "", f"{np.mean(found):.4f}", f"{max(found):.4f}", "")
    )
    header = "Model", "Precision", "Raised", "Work in it", "Mean error", "Worst", "Speed"
    show(f"OpenVINO on {hardware()}, against ONNX Runtime's fp32", header, rows)
    print(f"The geometric mean of the bf16 speeds is {statistics.geometric_mean(ratios):.2f}.")


def on_photographs(bundle):
    """The tolerance that each needs. Their outputs are near zero, so `atol` counts."""
    exact, feeds = (
        onnxruntime.InferenceSession(MODELS["ocr-det"].path()),
        real.photographs(320, unseen=True),
    )
    with trtsub.load(bundle) as session:
        pairs = [(session.run(None, {"x": x})[0], exact.run(None, {"x": x})[0]) for x in feeds]
    return ", ".join(f"{measure('bf16').error(*pair):.3f}" for pair in pairs)


def observers(bundle):
    def mean_error(name, observer):
        options = {"shapes": MODELS[name].shapes, "samples": samples(name), "observer": observer}
        # The guard would hide the differences between the observers.
        options["tolerance"] = math.inf
        with on_openvino(MODELS[name].path(), bundle, precision="int8", **options) as session:
            return f"{np.mean(errors(name, session)):.3f}"

    usable = [each for each in OBSERVERS if "channel" not in each]
    rows = [(each, *(mean_error(name, each) for name in NAMES)) for each in usable]
    show("The mean error of int8 on unseen requests, on OpenVINO", ("Observer", *NAMES), rows)


def main(names):
    tables = {each.__name__: each for each in (tensorrt, openvino, observers)}
    with tempfile.TemporaryDirectory() as folder:
        for name in names or tables:
            tables[name](Path(folder, "bundle"))


if __name__ == "__main__":
    main(sys.argv[1:])
