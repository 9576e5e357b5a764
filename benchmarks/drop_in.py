"""Runs each application on ONNX Runtime and under `trtsub exec`, and times the drop-in session."""

import re
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

import trtsub
from benchmarks import applications, servers
from benchmarks.measure import by_turns, seconds, show
from benchmarks.zoo import MODELS
from trtsub.output_error import Measure

# The options of the applications that need some.
FLAGS = {"smollm2": ("--context", "256")}


# Processes of one program differ among themselves, so each side has several.
PROCESSES, ROUNDS = 3, 7


class Application:
    """A process that runs one. With "time" among the `more` arguments, it waits for its turns."""

    def __init__(self, name, folder, launcher, *more):
        self._saved, self._log = folder / "results.npz", tempfile.TemporaryFile("w+")  # noqa: SIM115
        command = [sys.executable, *launcher, applications.__file__, name, self._saved, *more]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._log}
        self._process = subprocess.Popen(command, text=True, **pipes)

    def seconds(self):
        # The threads of the process that ran before spin for a while.
        time.sleep(0.2)
        print(file=self._process.stdin, flush=True)
        for line in self._process.stdout:
            if line.startswith("seconds "):
                return float(line.split()[1])
        raise RuntimeError(self.finish())

    def finish(self):
        """Returns how many requests the engines served."""
        self._process.communicate()
        with self._log as log:
            log.seek(0)
            said = log.read()
        if self._process.returncode:
            raise RuntimeError(said)
        return ", ".join(re.findall(r"engines served (\d+ of \d+)", said))

    def results(self):
        return list(np.load(self._saved).values())


def time_ratios(name, folder, launcher):
    """Over ONNX Runtime's time: that under `launcher`, and that of ONNX Runtime once more.

    A shared machine's speed drifts by half within a minute, so the processes take short turns.
    """
    ratios = []
    for _ in range(PROCESSES):
        sides = []
        for each in (), launcher, ():
            sides.append(Application(name, folder, each, "time"))
            # It warms up alone, since a session that competed would misjudge its engines.
            sides[-1].seconds()
        for _ in range(ROUNDS):
            alone, ours, again = (each.seconds() for each in sides)
            ratios.append((ours / alone, again / alone))
        _, served, _ = (each.finish() for each in sides)
    return *np.median(ratios, axis=0), served


def row(name, folder):
    launcher = "-m", "trtsub", "exec", "--backend", "openvino", "--cache-dir", folder / "cache"
    launcher += FLAGS.get(name, ())
    (alone := Application(name, folder, ())).finish()
    expected = alone.results()
    served = (first := Application(name, folder, (*launcher, "--wait"))).finish()
    found = first.results()
    ratio, noise, served_again = time_ratios(name, folder, launcher)
    pairs = list(zip(found, expected, strict=True))
    errors = [Measure().error(a, b) for a, b in pairs if b.dtype.kind == "f"]
    exact = [
        a.ravel() == b.ravel() if a.shape == b.shape else [False]
        for a, b in pairs
        if b.dtype.kind != "f"
    ]
    is_same = f"{sum(map(np.count_nonzero, exact))} of {sum(map(len, exact))}"
    error = f"{max(errors):.0e}" if errors else "-"
    line = name, is_same, error, served, served_again, f"{ratio:.2f}", f"{noise:.2f}"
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
        header += "Time over ONNX Runtime's (target: 1.05)", "ONNX Runtime over itself"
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
