import sys

import pytest

from benchmarks import gpu_report

TITLE = "A rehearsal on a stand-in: no GPU was used, and no figure here is a measurement"


@pytest.mark.parametrize(
    ("faults", "phrases"),
    [
        (
            {},
            [
                "rtx: two contexts share",
                "of the plain cast",
                "With sums in fp32",
                "Cache in place",
                "binds_again",
                "2 of them on plans",
            ],
        ),
        (
            {"capability": [9, 0], "no_context": ["tensorrt_rtx"]},
            ["cuDNN graph compilation failed", "extra beforehand", "No engine was tested"],
        ),
        ({"full": "build"}, ["too little free memory", "No engine was tested"]),
        ({"illegal_run": "Relu"}, ["illegal memory access", "No engine was tested"]),
    ],
    ids=["accepts", "refuses", "full", "sticky error"],
)
def test_a_rehearsal(faults, phrases, machine, tmp_path):
    machine(**faults)
    path = tmp_path / "report.md"
    gpu_report.write(path, (sys.executable, "-m", "tests.standin.rehearsal"), TITLE)
    text = path.read_text()
    assert [
        each for each in (TITLE, "tensor exchange\n\nDone.", *phrases) if each not in text
    ] == []
    assert "FAILED" not in text


def test_without_a_gpu_nothing_is_measured(no_gpu, tmp_path):
    assert not gpu_report.write(path := tmp_path / "report.md")
    assert "Nothing was measured" in path.read_text()


def test_a_section_that_hangs_is_stopped():
    assert gpu_report.run([sys.executable, "-c", "import time; time.sleep(600)"], 0.1)[0] is None
