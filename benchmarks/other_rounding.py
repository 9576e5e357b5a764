"""Whether the check passes real models on a GPU that rounds otherwise than the simulation does.

The GPU is the stand-in, set to round up or down at random. That is no run on a real one.
"""

import sys
import tempfile
from pathlib import Path

import pytest

import trtsub
from benchmarks.measure import show
from benchmarks.zoo import MODELS
from tests.standin.machine import set_up


def checked(name, folder):
    model = MODELS[name]
    # The guard is off, so that only the check could widen a node.
    options = {"precision": "fp16", "tolerance": "inf", "offload": "all", "cache_dir": False}
    report = trtsub.compile(model.path(), folder / name, **options, **model.options()).to_dict()
    (engine,) = report["segments"]
    share = report["work_by_precision"].get("fp16", 0)
    passed = engine["checked"]["by"] == "engine" and share == 1
    return name, engine["checked"]["requests"], f"{share:.0%}", "passed" if passed else "FAILED"


def main(names):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        set_up(patch, Path(folder, "machine"), rounds_at_random=True)
        rows = [checked(name, Path(folder)) for name in names or ("whisper-encoder", "detr")]
    show("The check, on the stand-in", ("Model", "Requests", "Work in fp16", "Check"), rows)
    return any(row[-1] != "passed" for row in rows)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
