"""The main job on real input: Piper speaks a sentence, and MiniLM embeds some.

Stock TensorRT refuses Piper. The demo fails if an engine falls back, or if `verify` fails.
"""

import os
import shlex
import subprocess
import sys
import wave
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime

from benchmarks import peer, real_inputs
from benchmarks.measure import hardware, show
from benchmarks.speed import medians
from benchmarks.zoo import MODELS
from trtsub import explain, load
from trtsub.report.layout import amount
from trtsub.runtime.loading import load_for_timing

FOLDER = Path("build/demo")
QUERY = "I forgot my login details."


def trtsub(line):
    print(f"\n$ trtsub {line}\n", flush=True)
    subprocess.run([sys.executable, "-m", "trtsub", *shlex.split(line)], check=True)


def fetch(name):
    """Writes NAME.onnx, and its real requests into the folder NAME."""
    Path(f"{name}.onnx").write_bytes(MODELS[name].path().read_bytes())
    Path(name).mkdir(exist_ok=True)
    for number, feed in enumerate(MODELS[name].feeds()):
        np.savez(f"{name}/{number}.npz", **feed)


def compile_and_verify(name, flags):
    """Returns the bundle whose engines run here: TensorRT's, or else OpenVINO's."""
    fetch(name)
    bundle = f"{name}.trtsub"
    trtsub(f"compile {name}.onnx -o {bundle} {flags}")
    with load(bundle, fallback="silent") as session:
        has_gpu = len(session.get_providers()) > 1
    if not has_gpu:
        print(
            "\nThose TensorRT plans are built, but there is no GPU to run them. "
            "OpenVINO engines serve instead, on the CPU."
        )
        bundle = f"{name}-openvino.trtsub"
        trtsub(f"compile {name}.onnx -o {bundle} {flags} --backend openvino")
    trtsub(f"verify {bundle} --inputs {name} --require-plans")
    return bundle


def timed(name, bundle):
    """A row of the last table. ONNX Runtime gets the GPU too, if its CUDA provider loads."""
    feed, report = MODELS[name].feeds()[0], explain(bundle).to_dict()
    on_gpu = ["CUDAExecutionProvider"] * (report["backend"] != "openvino")
    theirs = onnxruntime.InferenceSession(f"{name}.onnx", None, [*on_gpu, "CPUExecutionProvider"])
    with load_for_timing(bundle, fallback="error") as ours:
        sessions = {"ours": ours, "theirs": theirs}
        taken = medians({k: partial(each.run, None, feed) for k, each in sessions.items()}, 2)
    return (
        name,
        f"{report['engines']}, {report['backend']} {report['precision']}",
        sum(sum(each["fallbacks"].values()) for each in ours.stats().values()),
        f"{taken['ours'] * 1e3:.1f}",
        f"{taken['theirs'] * 1e3:.1f} ({theirs.get_providers()[0]})",
        f"{taken['theirs'] / taken['ours']:.2f}",
    )


def piper():
    shapes = "--min-shapes input:1x16 --opt-shapes input:1x96 --max-shapes input:1x256"
    flags = f"{shapes} --shapes input_lengths:1 --samples piper --require-full"
    bundle = compile_and_verify("piper", flags)
    trtsub(f"run {bundle} --inputs piper/0.npz --outputs speech.npz --fallback error")
    speech = np.load("speech.npz")["output"].clip(-1, 1)
    with wave.open("speech.wav", "wb") as out:
        out.setparams((1, 2, 22050, 0, "NONE", ""))
        out.writeframes((speech * 32767).astype("<i2").tobytes())
    print(f"\n{FOLDER / 'speech.wav'} has {speech.size / 22050:.1f} s of speech.")
    return timed("piper", bundle)


def minilm():
    flags = "--dim batch_size=1:1:8 --dim sequence_length=1:128:256 --precision fp16"
    bundle = compile_and_verify("minilm", f"{flags} --require-full")
    show_kernels()
    with load(bundle, fallback="error") as session:
        query, *texts = (embedding(session, each) for each in (QUERY, *real_inputs.SENTENCES))
    nearest = sorted(zip(np.stack(texts) @ query, real_inputs.SENTENCES, strict=True))[::-1]
    rows = [(text, f"{similarity:.2f}") for similarity, text in nearest[:3]]
    show(f'The sentences nearest to "{QUERY}"', ("Sentence", "Cosine"), rows)
    return timed("minilm", bundle)


def embedding(session, sentence):
    mean = session.run(None, real_inputs.tokens(sentence))[0][0].mean(axis=0)
    return mean / np.linalg.norm(mean)


def show_kernels():
    report = explain("minilm.trtsub").to_dict()
    ours = report["segments"][0]["kernels"]
    theirs = peer.build_peer(MODELS["minilm"], Path(), report["backend"], report["target"])
    fused = sum(each.kind == "attention" for each in theirs.launches)
    rows = [
        ("trtsub", ours["count"], ours["fused_attention"], amount(ours["scratch_bytes"], "B")),
        ("A plain cast", len(theirs.launches), fused, amount(theirs.scratch_bytes, "B")),
    ]
    title = "MiniLM's TensorRT plan in fp16. A count of kernels is not a time."
    show(title, ("", "Kernels", "Fused attention", "Scratch"), rows)


if __name__ == "__main__":
    FOLDER.mkdir(parents=True, exist_ok=True)
    os.chdir(FOLDER)
    header = "", "Engines", "Fallbacks", "trtsub, ms", "ONNX Runtime, ms", "Speed-up"
    show(f"Median latency, by turns. The host has {hardware()}.", header, [piper(), minilm()])
