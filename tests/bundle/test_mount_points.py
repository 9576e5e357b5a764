"""The destination is made to act as a mount point does, with the kernel's own errors."""

import errno
import itertools
import os
import shutil
from pathlib import Path

import pytest

import trtsub
from tests.support import assert_same, layout, model, normal, reference
from trtsub.bundle import reading, swapping
from trtsub.bundle.writing import publish, staging

FIRST = model(
    "(float[2,64] x) => (float[2,64] y) { a = MatMul(x, w)  c = Cos(a)  y = MatMul(c, w) }",
    w=normal(64, 64),
)
SECOND = model("(float[2,64] x) => (float[2,64] y) { y = MatMul(x, w) }", w=normal(64, 64, seed=1))
FEED = {"x": normal(2, 64)}


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compiled")
    for name, proto in ("first", FIRST), ("second", SECOND):
        trtsub.compile(proto, folder / name, cpu_ops="Cos", offload="all", cache_dir=False)
    return folder


def mount(monkeypatch, point, parent_error=None):
    rename, mkdir = os.rename, os.mkdir

    def renaming(source, target):
        if point in (Path(source), Path(target)):
            raise OSError(errno.EBUSY, os.strerror(errno.EBUSY), str(source))
        if Path(source).is_relative_to(point) != Path(target).is_relative_to(point):
            raise OSError(errno.EXDEV, os.strerror(errno.EXDEV), str(source))
        rename(source, target)

    def making(path, *rest):
        if parent_error and Path(path).parent == point.parent:
            raise OSError(parent_error, os.strerror(parent_error), str(path))
        mkdir(path, *rest)

    monkeypatch.setattr(swapping, "_exchange", lambda *folders: False)
    for name, patched in ("rename", renaming), ("replace", renaming), ("mkdir", making):
        monkeypatch.setattr(os, name, patched)


def write(source, destination):
    manifest = reading.read_manifest(source)
    with staging(destination) as folder:
        for name in manifest.files:
            shutil.copy(source / name, folder)
        publish(folder, manifest, destination)


def names(folder):
    return {path.name for path in folder.iterdir()}


@pytest.mark.parametrize("parent_error", [None, errno.EROFS, errno.EACCES])
def test_a_bundle_is_replaced_under_a_live_session(
    parent_error, compiled, bundle, monkeypatch, no_gpu
):
    bundle.mkdir()
    mount(monkeypatch, bundle, parent_error)
    write(compiled / "first", bundle)
    with trtsub.load(bundle, fallback="silent") as session:
        write(compiled / "second", bundle)
        assert_same(session.run(None, FEED), reference(FIRST, FEED))
    with trtsub.load(bundle, fallback="silent") as session:
        assert_same(session.run(None, FEED), reference(SECOND, FEED))
    assert names(bundle) == names(compiled / "second") and not list(bundle.parent.glob(".*"))


def test_a_volume_keeps_its_own_files_and_survives_a_failed_compile(bundle, monkeypatch):
    (bundle / "lost+found").mkdir(parents=True)
    mount(monkeypatch, bundle)
    monkeypatch.setattr(os.path, "ismount", lambda path: path == bundle)
    trtsub.compile(SECOND, bundle)
    before = names(bundle)
    with pytest.raises(trtsub.CompileError):
        trtsub.compile(SECOND, bundle, min_lowered=1)
    assert names(bundle) == before > {"lost+found"}
    assert layout(trtsub.explain(bundle)) == ["engine: y"]


@pytest.mark.parametrize(("older", "newer"), [("first", "second"), ("second", "first")])
def test_stopped_at_any_step_it_is_whole_or_says_so(older, newer, compiled, bundle, monkeypatch):
    shutil.copytree(compiled / older, bundle)
    mount(monkeypatch, bundle)
    monkeypatch.setattr(reading, "_SWAP_SECONDS", 0)
    replace = os.replace
    for steps in range(len(names(compiled / newer)) + 1):
        counter = itertools.count(-steps)

        def stopping(source, target, counter=counter):
            if not next(counter):
                raise KeyboardInterrupt
            replace(source, target)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(os, "replace", stopping)
            write(compiled / newer, bundle)
        if steps:
            with pytest.raises(trtsub.BundleError, match="damaged: a compile stopped"):
                trtsub.explain(bundle)
            write(compiled / older, bundle)
        assert reading.Bundle(bundle).manifest == reading.read_manifest(compiled / older)
        assert names(bundle) == names(compiled / older)
