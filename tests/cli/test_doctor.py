"""`doctor` among distributions that provide the same module."""

from importlib import metadata

import onnxruntime
import pytest
from click.testing import CliRunner

from trtsub.backends import BACKENDS
from trtsub.cli import main


@pytest.mark.parametrize(
    ("installed", "conflict"),
    [
        (["onnxruntime-gpu"], None),
        (["onnxruntime", "onnxruntime-gpu"], "onnxruntime and onnxruntime-gpu"),
        (["onnxruntime", "tensorrt-cu12", "tensorrt-cu13"], "tensorrt-cu12 and tensorrt-cu13"),
    ],
)
def test_it_explains_those_that_overwrite_each_other(installed, conflict, monkeypatch):
    def version(name):
        if name not in ("trtsub", "onnx", *installed):
            raise metadata.PackageNotFoundError(name)
        return "1.0"

    monkeypatch.setattr(metadata, "version", version)
    for backend in {type(each) for each in BACKENDS.values()}:
        monkeypatch.setattr(backend, "installed", lambda self: False)
    said = " ".join(CliRunner().invoke(main, "doctor", catch_exceptions=False).stdout.split())
    assert f"onnxruntime {onnxruntime.__version__}" in said
    assert f"{conflict} are both installed" in said if conflict else "both" not in said
