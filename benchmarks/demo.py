"""Takes Piper, a speech model that stock TensorRT refuses, through the command line."""

import os
import shlex
import subprocess
import sys
import wave
from pathlib import Path

import numpy as np

from benchmarks.zoo import MODELS
from trtsub import load

FOLDER = Path("build/demo")


def trtsub(line):
    print(f"\n$ trtsub {line}\n", flush=True)
    subprocess.run([sys.executable, "-m", "trtsub", *shlex.split(line)], check=True)


def engines_run_here():
    with load("piper.trtsub", fallback="silent") as session:
        return len(session.get_providers()) > 1


def save_speech(outputs, path):
    with wave.open(path, "wb") as out:
        out.setparams((1, 2, 22050, 0, "NONE", ""))
        out.writeframes((np.load(outputs)["output"].clip(-1, 1) * 32767).astype("<i2").tobytes())
    print(f"\nThe speech is in {FOLDER / path}.")


def main():
    piper = MODELS["piper"]
    (FOLDER / "samples").mkdir(parents=True, exist_ok=True)
    model, feeds = piper.path(), piper.feeds()
    os.chdir(FOLDER)
    Path("piper.onnx").write_bytes(model.read_bytes())
    for number, feed in enumerate(feeds):
        np.savez(f"samples/{number}.npz", **feed)
    shapes = "--min-shapes input:1x16 --opt-shapes input:1x96 --max-shapes input:1x256"
    ranges = f"{shapes} --shapes input_lengths:1 --samples samples"
    trtsub(f"compile piper.onnx -o piper.trtsub {ranges}")
    trtsub("run piper.trtsub --inputs samples/0.npz --outputs speech.npz")
    trtsub("verify piper.trtsub --inputs samples")
    if not engines_run_here():
        print("\nTensorRT cannot run here. The same model, with OpenVINO engines on the CPU:")
        trtsub(f"compile piper.onnx -o openvino.trtsub --backend openvino --offload all {ranges}")
        trtsub("run openvino.trtsub --inputs samples/0.npz --outputs speech.npz")
        trtsub("verify openvino.trtsub --inputs samples")
    save_speech("speech.npz", "speech.wav")


if __name__ == "__main__":
    main()
