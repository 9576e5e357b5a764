"""Faults that only a process of its own can show: alarms, forks, and the count of threads."""

import subprocess
import sys

import pytest

import trtsub
from tests.support import model

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork, alarms and /proc")
RELU = model("(float[4] x) => (float[4] y) { y = Relu(x) }")


def output_of(script, bundle):
    preamble = "import sys, numpy, trtsub; feed = {'x': numpy.ones(4, 'f')}; bundle = sys.argv[1]"
    command = [sys.executable, "-c", f"{preamble}\n{script}", bundle]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout


def test_an_interrupt_never_loses_a_lane(bundle):
    trtsub.compile(RELU, bundle, backend="openvino")
    script = """
import random, signal
session = trtsub.load(bundle, concurrency=1, fallback="error")
signal.signal(signal.SIGALRM, signal.default_int_handler)
random.seed(0)
for _ in range(1000):
    try:
        signal.setitimer(signal.ITIMER_REAL, random.uniform(2e-4, 1e-3))
        while True:
            session.run(None, feed)
    except KeyboardInterrupt:
        pass
print(session.run(None, feed)[0].sum())
session.close()"""
    assert output_of(script, bundle) == "4.0\n"


def test_a_child_loads_after_its_parent_has_closed(bundle):
    trtsub.compile(RELU, bundle, backend="openvino")
    script = """
import multiprocessing
with trtsub.load(bundle) as session:
    session.run(None, feed)
child = multiprocessing.get_context("fork").Process(target=trtsub.load, args=(bundle,), daemon=True)
child.start()
child.join(30)
print(child.exitcode)"""
    assert output_of(script, bundle) == "0\n"


def test_threads_and_open_files_do_not_grow_with_the_segments(bundle):
    script = """
import os
with trtsub.load(bundle, threads=4, fallback="error") as session:
    session.run(None, feed)
    print(len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd")))"""
    counts = []
    for length in 20, 60:
        names = ["x", *(f"t{n}" for n in range(length - 1)), "y"]
        body = (f"{names[n + 1]} = {('Tanh', 'Sin')[n % 2]}({names[n]})" for n in range(length))
        proto = model(f"(float[4] x) => (float[4] y) {{ {' '.join(body)} }}")
        trtsub.compile(proto, bundle, backend="openvino", cpu_ops="Sin", offload="all", check=False)
        counts.append(output_of(script, bundle))
    assert counts[0] == counts[1]


def test_onnx_runtimes_telemetry_is_off(bundle, tmp_path, monkeypatch):
    trtsub.compile(RELU, bundle, backend="openvino", cpu_ops="Relu")
    (home := tmp_path / "home").mkdir()
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    for name in "HOME", "XDG_CACHE_HOME":
        monkeypatch.setenv(name, str(home))
    output_of("trtsub.load(bundle, cache_dir=False).run(None, feed)", bundle)
    # With it on, ONNX Runtime writes an identifier of the machine there.
    assert not list(home.iterdir())
