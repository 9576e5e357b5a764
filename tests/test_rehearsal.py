"""The main job from end to end, with the stand-in in every process. No GPU runs anything here."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

import trtsub
from tests.support import assert_same, layout, model, normal, reference, runs, segments

RECURRENT = model(
    """(float[N,64] x, float[N,64] state) => (float[N,64] y, float[N,64] next) {
        a = MatMul(x, w)  b = Add(a, state)  next = Tanh(b)  y = Cos(next) }""",
    w=normal(64, 64) / 8,
)
FEEDS = [{"x": normal(n, 64), "state": normal(n, 64, seed=1)} for n in (2, 4)]
PROGRAM = """import sys, numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
feed = dict(numpy.load(sys.argv[2]))
numpy.save(sys.argv[3], [session.run(None, feed) for _ in range(3)][-1])
print(session.get_providers()[0], session.stats()["engine_0"]["engine_runs"])
"""


def test_compile_load_run_and_sequence(machine, bundle):
    gpu = machine()
    options = {"precision": "fp16", "samples": FEEDS, "tolerance": 0.01, "dims": {"N": (1, 8)}}
    report = trtsub.compile(RECURRENT, bundle, **options)
    assert (layout(report), report.to_dict()["target"]) == (["engine: a b next y"], ["sm89"])
    assert segments(report)[0]["checked"]["by"] == "engine"
    assert report.to_dict()["accuracy"]["checked_by"] == "engines"
    assert gpu.calls["deserialize"] == 0
    assert trtsub.verify(bundle, FEEDS, require_plans=True).ok
    with trtsub.load(bundle, fallback="error") as session:
        first = reference(RECURRENT, FEEDS[0])
        assert_same(session.run(None, FEEDS[0]), first, 1e-2)
        with session.sequence({"next": "state"}) as steps:
            steps.run(["y"], FEEDS[0])
            second = steps.run(None, {"x": FEEDS[0]["x"]})
    assert_same(second, reference(RECURRENT, FEEDS[0] | {"state": first[1]}), 1e-2)
    assert (runs(session), gpu.leaks) == ({"engine_0": (3, 0)}, [])


def test_engines_are_timed_on_the_kernels_for_their_shape(machine, bundle):
    gpu = machine()
    report = trtsub.compile(RECURRENT, bundle, cpu_ops="Cos", dims={"N": (1, 8)}, check=False)
    assert report.to_dict()["placement"] == "measured"
    # The first run is the trivial engine's.
    assert set(gpu.kernels_run()[1:]) == {"EAGER"}
    trtsub.compile(RECURRENT, bundle, dims={"N": (1, 8)}, check=False)
    trtsub.profile(bundle, runs=1)
    assert gpu.calls["enqueue with EAGER kernels"] == 3
    assert gpu.calls["enqueue with LAZY kernels"] == 0


def test_exec(machine, tmp_path):
    machine()
    files = [tmp_path / name for name in ("serve.py", "m.onnx", "in.npz", "out.npy")]
    files[0].write_text(PROGRAM)
    onnx.save(RECURRENT, files[1])
    np.savez(files[2], **FEEDS[0])
    told = subprocess.check_output([sys.executable, "-m", "trtsub", "exec", "--wait", *files])
    assert told.split() == [b"NvTensorRTRTXExecutionProvider", b"3"]
    assert_same(np.load(files[3]), reference(RECURRENT, FEEDS[0]))


def test_rebuild_measures_the_accuracy_on_its_plans(bundle, machine):
    options = {"precision": "fp16", "dims": {"N": (1, 8)}, "target": "8.9"}
    gpu = machine(capability=[8, 6])
    report = trtsub.compile(RECURRENT, bundle, tolerance=0.004, **options).to_dict()
    assert report["accuracy"]["checked_by"] == "simulation"
    gpu.inject(capability=[8, 9])
    assert trtsub.rebuild(bundle).to_dict()["accuracy"]["checked_by"] == "engines"
    # Sums in fp16 pass the check for faults here, but not the tolerance that was given.
    gpu.inject(fp16_sums=0.006)
    with pytest.raises(trtsub.CompileError, match="beyond the bundle's tolerance"):
        trtsub.rebuild(bundle)
