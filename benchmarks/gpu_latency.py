"""A session's fp16 latency beside bare loops around its own plan and a plain cast's, by turns."""

import contextlib
import statistics
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import onnx

import trtsub
from benchmarks import peer
from tests.support import model, normal, random_feed
from trtsub.backends import BACKENDS
from trtsub.backends.runtime_protocol import RunSettings
from trtsub.profiling.benchmark import race
from trtsub.runtime.loading import load_for_timing

LAYERS, SECONDS = 8, 2
_CONVOLUTION = "c# = Conv<pads = [1,1,1,1]>(x#, w#)  r# = Relu(c#)  x@ = Add(r#, x#)"
_ATTENTION = """q# = MatMul(x#, w#)  k# = Transpose<perm = [0,2,1]>(x#)  s# = MatMul(q#, k#)
    p# = Softmax(s#)  a# = MatMul(p#, x#)  t# = Tanh(a#)  x@ = Add(t#, x#)"""
MODELS = {
    "Convolutions": (_CONVOLUTION, (4, 128, 28, 28), (128, 128, 3, 3)),
    "Attention": (_ATTENTION, (8, 256, 128), (128, 128)),
}


def _stacked(layer, shape, weight):
    body = " ".join(layer.replace("#", str(n)).replace("@", str(n + 1)) for n in range(LAYERS))
    weights = {f"w{n}": normal(*weight, seed=n) / 200 for n in range(LAYERS)}
    return model(
        f"(float{list(shape)} x0) => (float{list(shape)} x{LAYERS}) {{ {body} }}", **weights
    )


def _medians(proto, folder):
    source, bundle, feed = folder / "model.onnx", folder / "model.trtsub", random_feed(proto)
    onnx.save(proto, source)
    built = trtsub.compile(source, bundle, precision="fp16", require_full=True).to_dict()
    plain = SimpleNamespace(path=lambda: source, shapes={"x0": feed["x0"].shape})
    peer.build_peer(plain, folder, built["backend"], built["target"])
    plans = {"bare": bundle / "engine_0.plan", "cast": folder / peer.PLAN}
    with (
        load_for_timing(bundle, fallback="error") as session,
        load_for_timing(bundle, fallback="error", cuda_graphs=True) as replaying,
        contextlib.closing(
            BACKENDS[built["backend"]].runtime(RunSettings(specialization="eager"))
        ) as runtime,
    ):
        loops = {name: runtime.bare(plan.read_bytes(), feed) for name, plan in plans.items()}
        ours = {"trtsub": session, "graphs": replaying}
        runs = {name: partial(each.run, None, feed) for name, each in ours.items()}
        taken = race(runs | loops, SECONDS, warmup=5)
    return [statistics.median(times) * 1e3 for times in taken.values()]


def latency():
    """Returns whether a target was missed."""
    missed = False
    for name, parts in MODELS.items():
        with tempfile.TemporaryDirectory() as folder:
            ours, graphs, bare, cast = _medians(_stacked(*parts), Path(folder))
        print(f"{name}: {ours:.3f} ms, the median from host to host")
        print(f"  {graphs / ours:.3f} of that with cuda_graphs=True")
        for label, theirs, most in ("bare TensorRT", bare, 1.05), ("the plain cast", cast, 1.0):
            print(f"  {ours / theirs:.3f} of {label}, at {theirs:.3f} ms. Target: at most {most}")
            missed |= ours / theirs > most
    return missed
