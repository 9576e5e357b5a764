import json

import numpy as np
import nvtx
import pytest
from click.testing import CliRunner

import trtsub
from tests.support import model, normal
from trtsub.cli import main

PROTO = model("(float[N] x) => (float[N] y) { a = Sqrt(x)  c = Cos(a)  y = Neg(c) }")
SHAPES = {"x": ((1,), (4,), (8,))}
FEED = {"x": np.float32([4, 16, -1])}


@pytest.fixture(params=["openvino", "tensorrt-rtx"])
def backend(request, bundle, gpu):
    trtsub.compile(
        PROTO, bundle, backend=request.param, shapes=SHAPES, cpu_ops="Cos", offload="all"
    )
    gpu.know(bundle)
    return request.param


def test_each_step_has_its_phases_and_what_served_it(backend, bundle):
    found = trtsub.profile(bundle, [FEED, {"x": normal(20)}], runs=3, fallback="silent").to_dict()
    assert [(step["name"], step["served_by"], step["runs"]) for step in found["steps"]] == [
        ("engine_0", "engine", 3),
        ("cpu_0", "cpu", 6),
        ("engine_1", "engine", 3),
        ("engine_0", "fallback (out_of_range)", 3),
        ("engine_1", "fallback (out_of_range)", 3),
    ]
    for step in found["steps"]:
        assert min(step["transfer_ms"], step["compute_ms"]) > 0
        assert step["transfer_ms"] + step["compute_ms"] <= step["total_ms"] <= found["total_ms"]


def test_values_stand_beside_the_reference(backend, bundle):
    result = trtsub.profile(bundle, FEED, runs=1, values=True)
    expected = {"shape": [3], "mean": 3, "deviation": 1, "min": 2, "max": 4, "nan": 1, "inf": 0}
    assert result.to_dict()["values"]["engine_0"] == {
        "a": {"bundle": expected, "reference": expected}
    }
    assert "Deviation" in str(result)


def test_the_trace_nests_phases_in_steps_in_requests(backend, bundle, tmp_path):
    CliRunner().invoke(
        main, ["profile", str(bundle), "--runs", "1", "--trace", str(tmp_path / "t.json")]
    )
    request, step, *others = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert [each["name"] for each in (request, step, *others[:3])] == [
        "request",
        "engine_0",
        "transfer",
        "compute",
        "transfer",
    ]
    for each in step, *others:
        assert (
            request["ts"]
            <= each["ts"]
            <= each["ts"] + each["dur"]
            <= request["ts"] + request["dur"]
        )


def test_nvtx_ranges_are_opened_only_by_the_profiler(backend, bundle, monkeypatch):
    opened, annotate = [], nvtx.annotate
    monkeypatch.setattr(
        nvtx, "annotate", lambda name, **how: opened.append(name) or annotate(name, **how)
    )
    trtsub.profile(bundle, FEED, runs=1)
    assert opened == ["request", "engine_0", "cpu_0", "engine_1"]


@pytest.mark.parametrize("name", ["openvino", "tensorrt-rtx"])
def test_bench_takes_turns_with_its_peers(name, bundle, gpu):
    trtsub.compile(PROTO, bundle, backend=name, shapes=SHAPES)
    gpu.know(bundle)
    found = json.loads(
        CliRunner().invoke(main, ["bench", str(bundle), "--seconds", "0.01", "--json"]).stdout
    )
    assert {"trtsub", "ONNX Runtime, CPU", f"Bare {name} engine"} <= found["results"].keys()
    assert all(
        each["runs"] >= 10 and each["p50_ms"] <= each["p99_ms"]
        for each in found["results"].values()
    )


def test_bench_says_when_it_timed_the_fallback(bundle, no_gpu):
    trtsub.compile(PROTO, bundle, shapes=SHAPES)
    assert (
        "include CPU fallbacks (no_device)"
        in CliRunner().invoke(main, ["bench", str(bundle), "--seconds", "0.01"]).stdout
    )
