"""Runs each application on ONNX Runtime and under `trtsub exec`, and times the drop-in session."""

import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import trtsub
from benchmarks import applications, servers
from benchmarks.measure import by_turns, seconds, show
from benchmarks.zoo import MODELS
from trtsub.output_error import Measure

# The options of the applications that need some.
FLAGS = {"smollm2": ("--context", "256")}


class Run(NamedTuple):
    results: list
    served: str
    seconds: float | None


def run(name, folder, *launcher, is_timed=False):
    saved = folder / "results.npz"
    command = [sys.executable, *launcher, applications.__file__, name, saved, *["time"] * is_timed]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    served = ", ".join(re.findall(r"engines served (\d+ of \d+)", done.stderr))
    taken = float(done.stdout.split()[-1]) if is_timed else None
    return Run(list(np.load(saved).values()), served, taken)


def row(name, folder):
    launcher = "-m", "trtsub", "exec", "--backend", "openvino", "--cache-dir", folder / "cache"
    launcher += FLAGS.get(name, ())
    alone = [run(name, folder, is_timed=True)]
    first = run(name, folder, *launcher, "--wait")
    # The two sides take turns, and each one's best process counts.
    restarted = [run(name, folder, *launcher, is_timed=True) for _ in range(2)]
    alone.append(run(name, folder, is_timed=True))
    ratio = min(e.seconds for e in restarted) / min(e.seconds for e in alone)
    found, expected = first.results, alone[0].results
    pairs = list(zip(found, expected, strict=True))
    errors = [Measure().error(a, b) for a, b in pairs if b.dtype.kind == "f"]
    exact = [
        a.ravel() == b.ravel() if a.shape == b.shape else [False]
        for a, b in pairs
        if b.dtype.kind != "f"
    ]
    is_same = f"{sum(map(np.count_nonzero, exact))} of {sum(map(len, exact))}"
    error = f"{max(errors):.0e}" if errors else "-"
    line = name, is_same, error, first.served, restarted[-1].served, f"{ratio:.2f}"
    print(*line, file=sys.stderr)
    return line


def overhead(name, folder):
    model, bundle = MODELS[name], folder / name
    trtsub.compile(model.path(), bundle, backend="openvino", **model.options())
    feed = model.feeds()[0]
    with trtsub.InferenceSession(bundle, fallback="error", offload="all") as drop_in:
        drop_in.run(None, feed)
        # Its own, since two loads of one plan differ by more than the wrapper costs.
        sessions = {"drop-in": drop_in, "loaded": drop_in._trtsub.engines.loaded.session}
        runs = {label: partial(each.run, None, feed) for label, each in sessions.items()}
        timers = {label: partial(seconds, run) for label, run in runs.items()}
        ours, theirs = by_turns(timers, rounds=3000).values()
    return name, f"{theirs * 1e6:.0f} us", f"{ours / theirs:.3f}"


def main(names):
    with tempfile.TemporaryDirectory() as folder:
        rows = [row(name, Path(folder)) for name in names or applications.ALL]
        header = "Application", "Same text or tokens", "Error", "Engines served", "After a restart"
        header += ("Time over ONNX Runtime's (target: 1.05)",)
        show("Under trtsub exec", header, rows)
        if names:
            return
        show(
            "FastAPI", servers.HEADER, [servers.row(each, Path(folder)) for each in servers.SERVERS]
        )
        rows = [overhead(name, Path(folder)) for name in ("silero", "minilm")]
        show("A warm request", ("Model", "Loaded bundle", "Drop-in over that"), rows)


if __name__ == "__main__":
    main(sys.argv[1:])
