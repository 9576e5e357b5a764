import json

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from tests.support import model, normal
from trtsub.cli import main

PROTO = model("(float[N,T] x) => (float[N,T] y) { c = Cos(x)  y = Neg(c) }")
CONFIG = """
Cpu-Ops = "Neg"
offload = "all"
plugin = "rules.py"
tolerance = { y = 0.5 }
dims = { N = "1:2:4" }

[profiles.short]
Samples = "in.npz"

[profiles.long.dims]
T = [8, 64]
"""
TELLER = """
import trtsub

class Content(trtsub.Teller):
    def tell(self, node, graph):
        return trtsub.Verdict.accept()
"""


@pytest.fixture
def explain(tmp_path):
    onnx.save(PROTO, tmp_path / "m.onnx")
    np.savez(tmp_path / "in.npz", x=normal(2, 3))
    (tmp_path / "rules.py").write_text(TELLER)

    def run(config, *flags):
        (tmp_path / "o.toml").write_bytes(config.encode())
        line = ["explain", str(tmp_path / "m.onnx"), "--config", str(tmp_path / "o.toml"), *flags]
        return CliRunner().invoke(main, [*line, "--json"], catch_exceptions=False)

    return run


def points(report):
    return {name: ranges[0]["points"] for name, ranges in report["profiles"].items()}


def test_a_file_saved_on_windows_with_paths_beside_it(explain):
    report = json.loads(explain("\ufeff" + CONFIG.replace("\n", "\r\n")).stdout)
    assert [each["kind"] for each in report["segments"]] == ["engine", "cpu"]
    assert report["accuracy"]["tolerance"] == 0.5
    assert points(report) == {
        "short": [[1, 3], [2, 3], [4, 3]],
        "long": [[1, 8], [2, 64], [4, 64]],
    }


def test_flags_win_entry_by_entry(explain):
    report = json.loads(explain(CONFIG, "--cpu-ops", "Cos", "--dim", " T = 3 ").stdout)
    assert [each["kind"] for each in report["segments"]] == ["cpu", "engine"]
    assert points(report)["long"] == [[1, 3], [2, 3], [4, 3]]


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("precison = 'fp16'", "Did you mean 'precision'"),
        ("workspace = 'lots'", "key 'workspace'"),
        ("dims = 3", "key 'dims'"),
        ("dims = { n = 1 }", "sets dims"),
        ("[profiles.a]\ndimz = {}", "profiles.a has the unknown key 'dimz'"),
        ("cpu_ops = 'a'\ncpu-ops = 'b'", "twice"),
        ("precision = fp16", "line 1"),
    ],
)
def test_an_error_names_the_file_and_the_key(config, cause, explain):
    result = explain(config)
    assert result.exit_code == 1
    assert cause in result.stderr
    assert "o.toml" in result.stderr
