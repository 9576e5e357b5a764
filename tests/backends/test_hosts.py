"""Cards and hosts other than an x86-64 machine with a recent GPU."""

import platform
import tomllib
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement

import trtsub
from tests.support import assert_same, model, normal, reference, segments
from trtsub.backends.cuda import hosts
from trtsub.backends.cuda.device import RESTART, cuda_failure
from trtsub.backends.failures import is_short_of_memory


@pytest.mark.parametrize(
    ("machine", "release", "expected"),
    [
        ("x86_64", "6.8.0", ["onnxruntime-gpu", "tensorrt-rtx"]),
        ("aarch64", "6.11.0-1016-nvidia", ["onnxruntime-gpu", "tensorrt-rtx"]),
        ("aarch64", "5.15.148-tegra", ["onnxruntime-gpu"]),
        ("ppc64le", "6.8.0", ["onnxruntime"]),
    ],
)
def test_what_linux_installs(machine, release, expected):
    text = (Path(__file__).parents[2] / "pyproject.toml").read_text()
    host = {"sys_platform": "linux", "platform_machine": machine, "platform_release": release}
    wanted = map(Requirement, tomllib.loads(text)["project"]["dependencies"])
    names = [each.name for each in wanted if each.marker and each.marker.evaluate(host)]
    assert [name for name in names if "onnxruntime" in name or "tensorrt" in name] == expected


@pytest.mark.parametrize(("release", "absent"), [("6.11.0", "cuda12"), ("5.15.148-tegra", "extra")])
def test_aarch64_is_advised_no_extra_that_it_cannot_install(release, absent, monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    monkeypatch.setattr(platform, "release", lambda: release)
    assert absent not in hosts.how_to_get_standard() + hosts.how_to_get_rtx() + hosts.for_cuda_12()


@pytest.mark.parametrize(
    ("message", "is_full", "lasts"),
    [
        ("Myelin (CUDA error 2 loading a module.)", True, False),
        ("CUDA initialization failure with error: 2", True, False),
        ("Myelin (CUDA error 700 launching k kernel.)", False, True),
        ("Myelin (Final synchronize failed (719))", False, True),
        ("Myelin (CUDA error 209 loading a module.)", False, False),
        ("Error Code 2: Internal Error (Assertion failed, at node 700)", False, False),
    ],
)
def test_cudas_errors_are_known_by_their_numbers(message, is_full, lasts):
    assert (is_short_of_memory(message), RESTART in str(cuda_failure(message))) == (is_full, lasts)


PLAIN = model(
    "(float[4,256] x) => (float[4,64] y) { y = MatMul(x, w) }", 21, w=normal(256, 64) / 16
)
PACKED = model(
    """(float[4,256] x) => (float[4,64] y) {
        y = com.microsoft.MatMulNBits <K = 256, N = 64, bits = 4, block_size = 32> (x, w, s) }""",
    w=np.random.default_rng(0).integers(0, 256, (64, 8, 16), np.uint8),
    s=normal(64 * 8) / 64,
)


@pytest.mark.parametrize(("proto", "precision"), [(PLAIN, "int4+fp16"), (PACKED, "fp16")])
def test_a_card_without_int4_gets_fp16_weights(proto, precision, bundle, gpu):
    report = trtsub.compile(proto, bundle, precision=precision, target="7.5", require_full=True)
    assert [each["precision"] for each in segments(report)[0]["nodes"]] == ["fp16"]
    assert any("has no int4" in each for each in report.to_dict()["alerts"])
    gpu.know(bundle)
    with trtsub.load(bundle, fallback="error") as session:
        assert_same(
            session.run(None, {"x": normal(4, 256)}), reference(proto, {"x": normal(4, 256)}), 2e-2
        )
