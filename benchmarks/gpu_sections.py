"""The sections of the GPU report. Each prints what it finds, and returns whether it failed."""

import json
import random
import subprocess
import sys
import tempfile
import tomllib
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner
from cuda.bindings import runtime

import trtsub
from benchmarks.generation import generation
from benchmarks.gpu_latency import latency
from benchmarks.gpu_report import ROOT, SITE
from benchmarks.gpu_sums import sums
from tests.conformance import cases
from tests.support import model, normal
from trtsub.backends import AUTOMATIC
from trtsub.backends.cuda.drivers import open_device
from trtsub.backends.runtime_protocol import NoDevice
from trtsub.cli.doctor import doctor

SAMPLE = 120
_PYTEST = "-m", "gpu", "-v", "-rfEs", "--tb=short"
_WITHOUT_ENGINES = "tests/backends/cuda"


def card():
    print(f"The driver's CUDA version: {(version := runtime.cudaDriverGetVersion()[1]) or 'none'}")
    try:
        device = open_device("cuda-bindings", 0)
    except (NoDevice, trtsub.EngineError) as problem:
        print(problem)
        # `install` mends a driver that is only too old for CUDA 13.
        return isinstance(problem, NoDevice) or version // 1000 != 12
    print(f"{device.name} ({device.capability})")
    return False


def backends():
    print(told := CliRunner().invoke(doctor, "--json", catch_exceptions=False).stdout)
    return not any(json.loads(told)["backends"][each.name]["runs"] for each in AUTOMATIC)


def install():
    extra = "cuda12" if runtime.cudaDriverGetVersion()[1] // 1000 == 12 else "tensorrt"
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    print(f"This needs a package index. If it fails, install trtsub's `{extra}` extra beforehand.")
    pip = sys.executable, "-m", "pip", "install", "--quiet", "--retries=0", "--upgrade"
    return subprocess.call([*pip, "--target", SITE, *project["optional-dependencies"][extra]])


def sharing():
    """A refusal is a finding and no failure, as long as both contexts answer."""
    proto, failed = model("(float[N] x) => (float[N] y) { y = Relu(x) }"), False
    for backend in filter(lambda each: each.installed(), AUTOMATIC):
        with tempfile.TemporaryDirectory() as folder:
            try:
                trtsub.compile(proto, f"{folder}/b", backend=backend.name, dims={"N": (1, 8)})
            except trtsub.CompileError:
                print(f"{backend.name} does not work here, as said above.")
                continue
            with trtsub.load(f"{folder}/b", fallback="silent", concurrency=2) as session:
                failures = session.warmup({"x": normal(4)})
                (engine,) = session.core.runtime._engines
                how = "share a profile" if engine.shares_profiles else "need an engine each"
        print(f"{backend.name}: two contexts {how}.", *failures)
        failed |= bool(failures)
    return failed


def cuda():
    return pytest.main([*_PYTEST, _WITHOUT_ENGINES])


def engines():
    return pytest.main([*_PYTEST, f"--ignore={_WITHOUT_ENGINES}"])


def conformance():
    names, results = random.Random(0).sample(sorted(cases.all_cases()), SAMPLE), []
    with ThreadPoolExecutor(4) as pool:
        for each in filter(None, pool.map(lambda name: cases.check(name, on_plans=True), names)):
            results.append(each)
            print(each.name, each.failure or each.reasons[:1] or "passes")
    passed = [each for each in results if not each.failure]
    on_plans = sum(each.has_engines for each in passed)
    print(f"{len(passed)} of {len(results)} pass, {on_plans} of them on plans.")
    return len(passed) < len(results)


SECTIONS = {
    each.__name__: each
    for each in (
        card,
        backends,
        install,
        sharing,
        cuda,
        latency,
        sums,
        generation,
        engines,
        conformance,
    )
}

if __name__ == "__main__":
    sys.exit(int(SECTIONS[sys.argv[1]]()))
