"""One section of the GPU report, in small, on the stand-in: `accepts|refuses SECTION`."""

import hashlib
import importlib
import sys
import tempfile
from pathlib import Path

import pytest
from onnx.backend.test.case import node

import trtsub
from benchmarks import gpu_latency, gpu_sections, peer
from tests import standin
from tests.standin import builds


def rehearse(patch, folder, refuses, section):
    builds.watch(patch, folder)
    gpu, real_compile, real_peer = standin.install(patch), trtsub.compile, peer.build_peer
    gpu.failures["start"] = refuses

    def compile_known(model, bundle, **options):
        report = real_compile(model, bundle, **options)
        gpu.know(bundle)
        return report

    def build_known_peer(model, place, *how):
        real_peer(model, place, *how)
        digest = hashlib.sha256((place / peer.PLAN).read_bytes()).hexdigest()
        gpu.plans[digest] = {"source": place / peer.SOURCE} | builds.configuration(digest)

    patch.setenv("XDG_CACHE_HOME", str(folder))
    patch.setenv("PIP_NO_INDEX", "1")
    patch.setenv("PYTEST_ADDOPTS", "-k 'graph_runs or binds_again'")
    patch.setattr(trtsub, "compile", compile_known)
    patch.setattr(peer, "build_peer", build_known_peer)
    patch.setattr(
        node, "import_recursive", lambda _: importlib.import_module(".neg", node.__name__)
    )
    patch.setattr(gpu_sections, "SAMPLE", 2)
    patch.setattr(gpu_latency, "LAYERS", 1)
    patch.setattr(gpu_latency, "SECONDS", 0.01)
    patch.setattr(gpu_latency, "MODELS", {"Attention": gpu_latency.MODELS["Attention"]})
    return gpu_sections.SECTIONS[section]()


if __name__ == "__main__":
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
        sys.exit(int(rehearse(patch, Path(folder), sys.argv[1] == "refuses", sys.argv[2])))
