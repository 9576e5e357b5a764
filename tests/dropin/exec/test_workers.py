"""Real servers and pools of workers under `trtsub exec`, on loopback."""

import json
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import onnx
import pytest

import trtsub
from tests.dropin.test_session import PROTO

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks")
EXEC = [sys.executable, "-m", "trtsub", "exec"]
APPLICATION = """
import json, os, time, numpy, onnxruntime
session = onnxruntime.InferenceSession("m.onnx")
def answer():
    session.run(None, {"x": numpy.arange(8, dtype="f").reshape(2, 4)})
    return json.dumps([os.getpid(), session.get_providers()[0]]).encode()
answer()
def wsgi(request, start):
    start("200 OK", [])
    time.sleep(0.02)
    return [answer()]
async def asgi(scope, receive, send):
    time.sleep(0.02)
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": answer()})
"""
POOL = """
import multiprocessing, sys, numpy, onnxruntime
def work(session):
    session = session or onnxruntime.InferenceSession("m.onnx")
    session.run(None, {"x": numpy.arange(8, dtype="f").reshape(2, 4)})
    print(session.get_providers()[0], flush=True)
if __name__ == "__main__":
    session = onnxruntime.InferenceSession("m.onnx")
    for how in sys.argv[1:]:
        if how == "parent":
            work(session)
            continue
        given = [session if how == "fork" else None]
        worker = multiprocessing.get_context(how).Process(target=work, args=given)
        worker.start(), worker.join()
"""

# It tells its providers, and never sends its session a request.
EARLY = """import onnxruntime
session = onnxruntime.InferenceSession("m.onnx")
def wsgi(environment, start):
    start("200 OK", [])
    return [session.get_providers()[0].encode()]
async def asgi(scope, receive, send):
    await send({"type": "http.response.start", "status": 200, "headers": []})
    await send({"type": "http.response.body", "body": session.get_providers()[0].encode()})
"""


@pytest.fixture
def folder(tmp_path):
    onnx.save(PROTO, tmp_path / "m.onnx")
    (tmp_path / "app.py").write_text(APPLICATION)
    (tmp_path / "pool.py").write_text(POOL)
    (tmp_path / "counting.py").write_text(
        "import trtsub\n"
        "class Counting(trtsub.Teller):\n"
        "    def tell(self, node, graph):\n"
        "        open('compiles', 'a').write('.')\n"
        "        return trtsub.Verdict.accept()\n"
    )
    return tmp_path


def until_two_workers_have_engines(port):
    """Returns the number of requests that it took."""
    opener, served, count = urllib.request.build_opener(urllib.request.ProxyHandler({})), set(), 0

    def ask(_):
        return json.load(opener.open(f"http://127.0.0.1:{port}/", timeout=100))

    deadline = time.monotonic() + 120
    with ThreadPoolExecutor(4) as pool:
        while len(served) < 2 and time.monotonic() < deadline:
            served |= {pid for pid, first in pool.map(ask, range(4)) if "OpenVINO" in first}
            count += 4
    assert len(served) == 2
    return count


@pytest.mark.parametrize(
    ("server", "warm_ups"),
    [
        ("uvicorn app:asgi --workers 2 --lifespan off --timeout-worker-healthcheck 60 --fd {}", 2),
        ("gunicorn app:wsgi --workers 2 --preload --bind fd://{}", 1),
    ],
    ids=["uvicorn", "gunicorn"],
)
def test_a_servers_workers_compile_once_and_the_summary_has_them_all(server, warm_ups, folder):
    with socket.create_server(("127.0.0.1", 0)) as listener, (folder / "log").open("w") as log:
        flags = "--backend", "openvino", "--no-cache", "--no-check", "--plugin", "counting.py"
        command = [*EXEC, *flags, *server.format(listener.fileno()).split()]
        streams = {"stdout": subprocess.DEVNULL, "stderr": log, "pass_fds": [listener.fileno()]}
        with subprocess.Popen(command, cwd=folder, **streams) as process:
            try:
                count = until_two_workers_have_engines(listener.getsockname()[1])
            finally:
                process.send_signal(signal.SIGTERM)
    summary = re.search(r"served (\d+) of (\d+) requests", (folder / "log").read_text())
    assert int(summary[1]) >= 2 and int(summary[2]) == count + warm_ups
    assert (folder / "compiles").read_text() == "."


def test_spawned_and_forked_workers_get_engines(folder):
    command = [*EXEC, "--backend", "openvino", "--wait", "pool.py", "fork", "spawn"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.stdout.split() == ["OpenVINOExecutionProvider"] * 2
    assert "engines served 2 of 2 requests (100%), in 2 processes" in done.stderr


def test_a_fork_has_the_gpu_unless_its_parent_has_used_it(folder, machine):
    machine()
    flags = "--wait", "--offload", "all", "--dim", "N=2"
    command = [*EXEC, *flags, "pool.py", "fork", "parent", "fork"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert ["TensorRT" in each for each in done.stdout.split()] == [True, True, False]
    assert done.stderr.count("forked after its parent had run engines on the GPU") == 1


def test_a_program_that_a_signal_ends_gets_its_summary(folder):
    (folder / "waits.py").write_text("import app, time\nprint(flush=True)\ntime.sleep(100)")
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*EXEC, "waits.py"], cwd=folder, **streams) as process:
        process.stdout.readline()
        process.terminate()
        assert "m.onnx: engines served 0 of 1 requests" in process.communicate()[1]
    assert process.returncode == -signal.SIGTERM


@pytest.mark.parametrize(
    "server",
    [
        "uvicorn early:asgi --lifespan off --fd {}",
        "gunicorn early:wsgi --bind fd://{}",
        "gunicorn early:wsgi --preload --bind fd://{}",
    ],
)
def test_a_servers_worker_loads_its_gpu_engines_before_any_request(server, folder, machine):
    machine()
    trtsub.compile(
        folder / "m.onnx", folder / "bundles/m", dims={"N": 2}, offload="all", check=False
    )
    (folder / "early.py").write_text(EARLY)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [*EXEC, "--bundles", "bundles", *server.format(listener.fileno()).split()]
        with subprocess.Popen(command, cwd=folder, pass_fds=[listener.fileno()]) as process:
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            url, deadline = f"http://127.0.0.1:{listener.getsockname()[1]}/", time.monotonic() + 100
            try:
                while b"TensorRT" not in opener.open(url, timeout=100).read():
                    assert time.monotonic() < deadline
                    time.sleep(0.05)
            finally:
                process.send_signal(signal.SIGTERM)
