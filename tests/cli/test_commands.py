import json
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from tests.support import assert_same, model, normal, reference
from trtsub.cli import main

PROTO = model("(float[N,4] x) => (float[N,4] y) { a = Exp(x)  c = Cos(a)  y = Neg(c) }")
FEED = {"x": normal(2, 4)}
TELLER = """
import trtsub

class NoCos(trtsub.Teller):
    def tell(self, node, graph):
        return trtsub.Verdict.refuse("from a plugin") if node.op == "Cos" else trtsub.Verdict.accept()
"""


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(PROTO, "m.onnx")
    np.savez("in.npz", **FEED)


def trtsub(line):
    return CliRunner().invoke(main, line, catch_exceptions=False)


def test_compile_explain_run_verify(no_gpu):
    compiled = trtsub(
        "compile m.onnx -o 'my é.trtsub' --min-shapes x:1x4 --max-shapes x:8x4 --cpu-ops cos --offload all"
    )
    assert "2 engines" in compiled.stdout
    assert "1 Cos: cpu_ops lists Cos" in compiled.stdout
    assert trtsub("explain 'my é.trtsub'").stdout == compiled.stdout

    ran = trtsub("run 'my é.trtsub' --inputs in.npz --outputs out.npz --json")
    assert json.loads(ran.stdout)["stats"]["engine_0"]["fallbacks"] == {"no_device": 1}
    assert ran.stderr.count("Warning") == 1
    assert_same([np.load("out.npz")["y"]], reference(PROTO, FEED))
    assert trtsub("run 'my é.trtsub' --inputs in.npz --fallback error").exit_code == 1

    verified = trtsub("verify 'my é.trtsub' --inputs in.npz in.npz --json")
    assert (verified.exit_code, json.loads(verified.stdout)["requests"]) == (0, 2)


def test_the_suggested_flags_work_as_pasted():
    refused = trtsub("explain m.onnx")
    assert refused.exit_code == 1
    assert "1 engine" in trtsub(f"explain m.onnx {refused.stderr.splitlines()[-1]}").stdout


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("compile nothing.onnx -o b", "No such file"),
        ("compile in.npz -o b", "not an ONNX model"),
        ("compile m.onnx -o b --shapes x=1x4", "cannot read 'x=1x4'"),
        ("compile m.onnx -o b --min-shapes x:9x4 --max-shapes x:2x4", "min is above max"),
        ("compile m.onnx -o b --samples m.onnx", "not an .npz file"),
        ("compile m.onnx -o b --shapes x:1x4 --plugin nowhere", "'nowhere' does not load"),
        ("compile m.onnx -o m.onnx --shapes x:1x4", "is not a bundle"),
        ("run m.onnx --inputs in.npz", "is not a bundle"),
    ],
)
def test_bad_input_gives_one_message(line, cause, tmp_path):
    result = trtsub(line)
    assert (result.exit_code, result.stdout, result.stderr.count("Error")) == (
        1,
        "",
        1 + ("load" in cause),
    )
    assert cause in result.stderr
    assert not (tmp_path / "b").exists()


@pytest.mark.parametrize("name", ["rules.py", "rules"])
def test_a_teller_from_a_plugin(name, tmp_path):
    (tmp_path / "rules.py").write_text(TELLER)
    assert (
        "1 Cos: from a plugin" in trtsub(f"explain m.onnx --samples in.npz --plugin {name}").stdout
    )


def test_a_teller_from_an_entry_point_and_json_alone_on_standard_output(tmp_path):
    (tmp_path / "rules.py").write_text(TELLER)
    (info := tmp_path / "rules-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: rules\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[trtsub.tellers]\nno_cos = rules:NoCos\n")
    line = [
        sys.executable,
        "-m",
        "trtsub",
        *["compile", "m.onnx", "-o", "b", "--shapes", "x:1x4", "--offload", "all", "--json"],
    ]
    result = subprocess.run(
        line, capture_output=True, env=os.environ | {"PYTHONPATH": str(tmp_path)}
    )
    assert json.loads(result.stdout)["cpu_reasons"][0]["reason"] == "from a plugin"
    assert b"CUDA" not in result.stderr


def test_names_from_a_model_stay_text():
    hostile = onnx.load("m.onnx")
    hostile.graph.node[1].name = "\x1b[2J[red]../é\n"
    onnx.save(hostile, "m.onnx")
    assert r"\x1b[2J[red]../é\n" in trtsub("explain m.onnx --shapes x:1x4 --cpu-ops Cos").stdout


def test_doctor_builds_for_real_and_says_what_is_missing(no_gpu):
    found = json.loads(trtsub("doctor --json").stdout)["backends"]["tensorrt-rtx"]
    assert (found["builds"], found["runs"]) == (True, False)
    assert "need an NVIDIA GPU" in trtsub("doctor").stdout
