"""The package does its job outside the checkout. The dependencies come from this environment."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "--quiet"]
PROGRAM = """if True:
    import sys, trtsub, trtsub.tellers, trtsub.converters
    from trtsub.compiler.build.backend_choice import smallest_model
    for module in trtsub, trtsub.tellers, trtsub.converters:
        assert module.__file__.startswith(sys.argv[1]), module
    report = trtsub.compile(smallest_model(), "b", require_full=True)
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


# `make bench` runs the one that downloads a model, and needs PyTorch to export it.
EXAMPLES = sorted(set(ROOT.glob("examples/*.py")) - {ROOT / "examples/generate.py"})


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_an_example(example, tmp_path):
    assert subprocess.check_output([sys.executable, example], cwd=tmp_path)
