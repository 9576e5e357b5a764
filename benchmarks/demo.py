"""Takes two models through the command line: Piper, which stock TensorRT refuses, and MiniLM."""

import contextlib
import os
import shlex
import subprocess
import sys
import wave
from pathlib import Path

import numpy as np

from benchmarks import peer
from benchmarks.measure import show
from benchmarks.speed import medians
from benchmarks.zoo import MODELS, TOKENS
from trtsub import explain, load
from trtsub.backends import BACKENDS
from trtsub.backends.protocol import RunSettings
from trtsub.report.layout import amount

FOLDER = Path("build/demo")


def trtsub(line):
    print(f"\n$ trtsub {line}\n", flush=True)
    subprocess.run([sys.executable, "-m", "trtsub", *shlex.split(line)], check=True)


def engines_run_here(bundle):
    with load(bundle, fallback="silent") as session:
        return len(session.get_providers()) > 1


def save_speech(outputs, path):
    with wave.open(path, "wb") as out:
        out.setparams((1, 2, 22050, 0, "NONE", ""))
        out.writeframes((np.load(outputs)["output"].clip(-1, 1) * 32767).astype("<i2").tobytes())
    print(f"\nThe speech is in {FOLDER / path}.")


def fetch(name, samples):
    Path(f"{name}.onnx").write_bytes(MODELS[name].path().read_bytes())
    Path(samples).mkdir(exist_ok=True)
    for number, feed in enumerate(MODELS[name].feeds()):
        np.savez(f"{samples}/{number}.npz", **feed)


def piper():
    fetch("piper", "samples")
    shapes = "--min-shapes input:1x16 --opt-shapes input:1x96 --max-shapes input:1x256"
    ranges = f"{shapes} --shapes input_lengths:1 --samples samples"
    trtsub(f"compile piper.onnx -o piper.trtsub {ranges}")
    trtsub("run piper.trtsub --inputs samples/0.npz --outputs speech.npz")
    trtsub("verify piper.trtsub --inputs samples")
    if not engines_run_here("piper.trtsub"):
        print("\nTensorRT cannot run here. The same model, with OpenVINO engines on the CPU:")
        trtsub(f"compile piper.onnx -o openvino.trtsub --backend openvino --offload all {ranges}")
        trtsub("run openvino.trtsub --inputs samples/0.npz --outputs speech.npz")
        trtsub("verify openvino.trtsub --inputs samples")
    save_speech("speech.npz", "speech.wav")


def minilm():
    fetch("minilm", "sentences")
    ranges = " ".join(
        f"--{point}-shapes "
        + ",".join(f"{n}:{'x'.join(map(str, s[at]))}" for n, s in TOKENS.items())
        for at, point in enumerate(("min", "opt", "max"))
    )
    trtsub(f"compile minilm.onnx -o minilm.trtsub --precision fp16 {ranges}")
    report = explain("minilm.trtsub").to_dict()
    ours = report["segments"][0]["kernels"]
    theirs = peer.build_peer(MODELS["minilm"], Path(), report["backend"], report["target"])
    fused = sum(each.kind == "attention" for each in theirs.launches)
    rows = [
        ("trtsub", ours["count"], ours["fused_attention"], amount(ours["scratch_bytes"], "B")),
        ("A plain cast", len(theirs.launches), fused, amount(theirs.scratch_bytes, "B")),
    ]
    show(
        "A count of kernels is not a time.", ("fp16", "Kernels", "Fused attention", "Scratch"), rows
    )
    trtsub("run minilm.trtsub --inputs sentences/0.npz --outputs embedding.npz")
    trtsub("verify minilm.trtsub --inputs sentences")
    if engines_run_here("minilm.trtsub"):
        time_both(report["backend"])
    else:
        print("\nTensorRT cannot run here, so neither engine was timed.")


def time_both(backend):
    """Each plan in the same bare loop, from host to host."""
    feed = MODELS["minilm"].feeds()[0]
    plans = {"trtsub": Path("minilm.trtsub/engine_0.plan"), "A plain cast": Path(peer.PLAN)}
    with contextlib.closing(BACKENDS[backend].runtime(RunSettings())) as runtime:
        taken = medians(
            {name: runtime.bare(plan.read_bytes(), feed) for name, plan in plans.items()}
        )
        rows = [(name, f"{seconds * 1e3:.3f}") for name, seconds in taken.items()]
        show(f"On {runtime.description}", ("fp16", "Median, in ms"), rows)


if __name__ == "__main__":
    FOLDER.mkdir(parents=True, exist_ok=True)
    os.chdir(FOLDER)
    piper()
    minilm()
