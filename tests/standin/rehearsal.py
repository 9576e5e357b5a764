"""One section of the GPU report, in small. The test has set the stand-in up for each process."""

import importlib
import sys

import pytest
from onnx.backend.test.case import node

from benchmarks import generation, gpu_latency, gpu_sections, gpu_sums

if __name__ == "__main__":
    patch = pytest.MonkeyPatch()
    patch.setenv("PIP_NO_INDEX", "1")
    patch.setenv("PYTEST_ADDOPTS", "-k 'graph_runs or binds_again'")
    patch.setattr(
        node, "import_recursive", lambda _: importlib.import_module(".neg", node.__name__)
    )
    patch.setattr(gpu_sections, "SAMPLE", 2)
    patch.setattr(gpu_latency, "LAYERS", 1)
    patch.setattr(gpu_latency, "SECONDS", 0.01)
    patch.setattr(gpu_latency, "MODELS", {"Attention": gpu_latency.MODELS["Attention"]})
    patch.setattr(gpu_sums, "DEPTHS", (64,))
    for name, small in {"SIZES": {"layers": 1}, "TOKENS": 3, "CONTEXT": 64}.items():
        patch.setattr(generation, name, small)
    sys.exit(int(gpu_sections.SECTIONS[sys.argv[1]]()))
