"""Runs the FastAPI service under real servers on loopback, with `trtsub exec` and without."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil

from benchmarks.zoo import MODELS
from trtsub.output_error import Measure

SERVERS = {
    "uvicorn": "--workers 2 --timeout-worker-healthcheck 60 --log-level error --fd {}",
    "gunicorn": "--workers 2 --preload -k uvicorn.workers.UvicornWorker --bind fd://{}",
}
HEADER = "Server", "Error", "Engines served", "Slowest while compiling", "MB after 2,000", "10,000"
_SEEDS = 56


@contextlib.contextmanager
def _serving(server, launcher, log):
    """Gives a function that sends requests, and the process."""
    with socket.create_server(("127.0.0.1", 0)) as listener, log.open("w") as errors:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

        def ask(seed):
            start, url = time.perf_counter(), f"http://127.0.0.1:{listener.getsockname()[1]}/{seed}"
            return json.load(opener.open(url)) | {"seconds": time.perf_counter() - start}

        flags = SERVERS[server].format(listener.fileno()).split()
        command = [*launcher, Path(sys.executable).with_name(server), "benchmarks.web_service:app"]
        given = {"env": os.environ | {"MODEL": str(MODELS["minilm"].path())}, "stderr": errors}
        with (
            subprocess.Popen([*command, *flags], pass_fds=[listener.fileno()], **given) as process,
            ThreadPoolExecutor(2) as pool,
        ):
            try:
                yield lambda count: list(pool.map(ask, np.arange(count) % _SEEDS)), process
            finally:
                process.terminate()


def _megabytes(process):
    return sum(each.memory_info().rss for each in psutil.Process(process.pid).children(True)) >> 20


def _workers_on_engines(answers):
    return {each["worker"] for each in answers if "OpenVINO" in each["provider"]}


def row(server, folder):
    with _serving(server, (), folder / "log") as (send, _):
        expected = np.float32([each["embedding"] for each in send(_SEEDS)])
    launcher = sys.executable, "-m", "trtsub", "exec", "--backend", "openvino", "--no-cache"
    with _serving(server, launcher, folder / "log") as (send, process):
        # The first requests wait for the server itself to start.
        send(_SEEDS)
        # Engines that are slower on this machine never serve, so the wait has an end.
        early, deadline = [], time.monotonic() + 180
        while len(_workers_on_engines(early)) < 2 and time.monotonic() < deadline:
            early += send(_SEEDS)
        found = np.float32([each["embedding"] for each in send(_SEEDS)])
        memory = [send(count) and _megabytes(process) for count in (2000, 8000)]
    (served,) = re.findall(r"engines served (\d+ of \d+)", (folder / "log").read_text())
    slowest = max(each["seconds"] for each in early)
    return server, f"{Measure().error(found, expected):.0e}", served, f"{slowest:.2f} s", *memory
