import json
import random
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import trtsub
from benchmarks.kills import wrong_after_kills
from tests.support import layout, model, normal, runs

# Written by the first release. Every later one must open it as it is, so never regenerate it.
FORMAT_1 = Path(__file__).with_name("format-1")


@pytest.fixture
def stored(bundle):
    shutil.copytree(FORMAT_1, bundle)
    return bundle


def edit(bundle, change):
    manifest = json.loads((FORMAT_1 / "manifest.json").read_bytes())
    change(manifest)
    (bundle / "manifest.json").write_text(json.dumps(manifest))


def test_format_1_opens_runs_and_rebuilds(stored, gpu):
    assert layout(trtsub.explain(stored)) == [
        "engine: a",
        "cpu: y",
        "cpu: c",
        "engine: n",
        "cpu: d",
    ]
    for _ in "as stored", "rebuilt":
        gpu.know(stored)
        with trtsub.load(stored, fallback="error") as session:
            (y,) = session.run(None, {"x": np.ones((2, 24), np.float32), "p": np.array(True)})
        np.testing.assert_allclose(y, np.full((2, 24), -np.cos(2)), 1e-6)
        assert runs(session) == {"engine_0": (1, 0), "engine_1": (1, 0)}
        assert trtsub.verify(stored).ok
        trtsub.rebuild(stored)


@pytest.mark.parametrize("name", ["engine_0.plan", "weights.bin", "cpu_1.onnx", "manifest.json"])
def test_a_damaged_missing_or_linked_file_is_named(name, stored, tmp_path):
    (stored / name).write_bytes((FORMAT_1 / name).read_bytes()[:-9])
    with pytest.raises(trtsub.BundleError, match=name):
        trtsub.load(stored)
    (stored / name).unlink()
    with pytest.raises(trtsub.BundleError, match=name):
        trtsub.load(stored)
    (stored / name).symlink_to(FORMAT_1 / name)
    with pytest.raises(trtsub.BundleError, match="leaves the bundle"):
        trtsub.load(stored)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda m: m.update(trtsub_format=2), "has format 2.*Upgrade"),
        (lambda m: m["files"].update({"../secret": "0"}), "outside the bundle"),
        (
            lambda m: m["program"]["segments"][0].update(plan="/tmp/x.plan"),
            "not one of the bundle's",
        ),
    ],
)
def test_manifests_that_are_refused(change, cause, stored):
    edit(stored, change)
    with pytest.raises(trtsub.BundleError, match=cause):
        trtsub.load(stored)


def test_a_seeded_fuzz_of_the_manifest_gives_only_clear_errors(stored, no_gpu):
    chance, refused = random.Random(0), 0

    def mutate(node):
        key = chance.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if isinstance(node[key], dict | list) and node[key] and chance.random() < 0.85:
            mutate(node[key])
        elif chance.random() < 0.3:
            del node[key]
        else:
            node[key] = chance.choice([None, -1, 2**70, 1.5, "", "x", "../y", [], [[]], {}, True])

    for _ in range(400):
        edit(stored, mutate)
        try:
            str(trtsub.explain(stored))
            with trtsub.load(stored, fallback="silent") as session:
                session.run(None, {"x": np.ones((2, 24), np.float32), "p": np.array(True)})
        except trtsub.Error:
            refused += 1
    assert refused > 200


def test_a_full_disk_leaves_the_older_bundle(stored, tmp_path):
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    onnx.save(
        model("(float[1,256] x) => (float[1,256] y) { y = MatMul(x, w) }", w=normal(256, 256)),
        tmp_path / "m.onnx",
    )
    line = [sys.executable, "-m", "trtsub", "compile", tmp_path / "m.onnx", "-o", stored]
    result = subprocess.run(line, preexec_fn=limit_file_size, capture_output=True, text=True)
    assert (result.returncode, "Cannot write the bundle" in result.stderr) == (1, True)
    assert trtsub.verify(stored).ok
    assert not list(tmp_path.glob(".trtsub*"))


def test_kills_leave_nothing_that_loads_wrong(tmp_path):
    assert wrong_after_kills(tmp_path, 4) == 0
