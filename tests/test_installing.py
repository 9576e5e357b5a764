"""The package does its job outside the checkout. The dependencies come from this environment."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from itertools import chain
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "--quiet"]
PROGRAM = """if True:
    import sys, trtsub, trtsub.tellers, trtsub.converters
    from trtsub.backends.trivial_engine import trivial_model
    for module in trtsub, trtsub.tellers, trtsub.converters:
        assert module.__file__.startswith(sys.argv[1]), module
    report = trtsub.compile(trivial_model(), "b", require_full=True)
    assert trtsub.verify("b").ok and "engine_0" in report.to_html()"""


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install(source, tmp_path):
    copy, site = tmp_path / "copy", tmp_path / "site"
    left_out = shutil.ignore_patterns(".*", "*.egg-info", "__pycache__", "tests")
    shutil.copytree(ROOT, copy, symlinks=True, ignore=left_out)
    shutil.rmtree(copy / "build", ignore_errors=True)
    if source == "wheel":
        subprocess.run([*PIP, "wheel", "--no-deps", "--wheel-dir", tmp_path, copy], check=True)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        for line in (
            "init -q",
            "add .",
            "-c user.name=test -c user.email=test@localhost commit -qm all",
        ):
            subprocess.run(["git", *line.split()], cwd=copy, check=True)
        requirement = f"git+{copy.as_uri()}"
    subprocess.run([*PIP, "install", "--no-deps", "--target", site, requirement], check=True)
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"bin", "trtsub"}
    for package in ROOT.glob("trtsub/**/__init__.py"):
        assert (site / package.relative_to(ROOT)).exists()
    subprocess.run(
        [sys.executable, "-c", PROGRAM, site],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(site)},
        check=True,
    )


# `make decoders` runs these two, since they download a model and need PyTorch to export it.
WITH_PYTORCH = {"chat_server", "generate"}
EXAMPLES = sorted(path for path in ROOT.glob("examples/*.py") if path.stem not in WITH_PYTORCH)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_an_example(example, tmp_path):
    assert subprocess.check_output([sys.executable, example], cwd=tmp_path)


def test_the_floors_that_are_declared_are_those_that_make_floors_installs():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = (project["optional-dependencies"][name] for name in ("openvino", "prometheus", "ray"))
    lock = (ROOT / "locks/floors.txt").read_text()
    for each in map(Requirement, chain(project["dependencies"], *extras)):
        (floor,) = each.specifier
        locked = min(map(Version, re.findall(rf"(?m)^{each.name}==(\S+)", lock)))
        assert (each.name, locked.release[:3]) == (
            each.name,
            (*Version(floor.version).release, 0, 0)[:3],
        )


@pytest.mark.parametrize(
    ("system", "processor", "wheel"),
    [
        ("linux", "x86_64", "onnxruntime-gpu"),
        ("win32", "AMD64", "onnxruntime-gpu"),
        ("linux", "aarch64", "onnxruntime-gpu"),
        ("linux", "ppc64le", "onnxruntime"),
        ("darwin", "arm64", "onnxruntime"),
    ],
)
def test_the_cpu_wheel_never_overwrites_a_gpu_hosts_onnx_runtime(system, processor, wheel):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    host = {"sys_platform": system, "platform_machine": processor}
    wheels = (Requirement(each) for each in project["dependencies"] if "onnxruntime" in each)
    assert [each.name for each in wheels if each.marker.evaluate(host)] == [wheel]
