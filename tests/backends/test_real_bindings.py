"""What trtsub uses of TensorRT-RTX is in standard TensorRT's bindings too, with the same arguments."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SOURCE = "".join(path.read_text() for path in ROOT.glob("trtsub/backends/tensorrt/*.py"))
CLASSES = """Builder IBuilderConfig INetworkDefinition ITensor IOptimizationProfile OnnxParser
    ParserError Runtime ICudaEngine IExecutionContext EngineInspector ITimingCache IHostMemory
    ILogger IPluginRegistry"""
RTX_ONLY = "ComputeCapability|CudaGraphStrategy|compute_capabilit|runtime_config|Specialization"
# The bindings import over a library that has only these.
SYMBOLS = """createInferBuilder_INTERNAL createInferRefitter_INTERNAL createInferRuntime_INTERNAL
    createNvOnnxParserRefitter_INTERNAL createNvOnnxParser_INTERNAL getBuilderPluginRegistry
    getNvOnnxParserVersion getPluginRegistry initLibNvInferPlugins"""
DESCRIBE = r"""if True:
    import functools, json, re, sys
    trt, found = __import__(sys.argv[1]), {}
    for path in sys.argv[2:]:
        each = functools.reduce(lambda at, name: getattr(at, name, None), path.split("."), trt)
        if each is not None:
            overloads = re.findall(r"\(self: (.*)\) ->", each.__doc__ or "") if not isinstance(each, type) else []
            found[path] = [re.findall(r", (\w+): ", overload) for overload in overloads]
    print(json.dumps(found))"""


def describe(module, paths, **environment):
    command = sys.executable, "-c", DESCRIBE, module, *paths
    return json.loads(subprocess.check_output(command, env=os.environ | environment))


@pytest.mark.parametrize("version", ["oldest", "newest"])
def test_names_and_arguments(version, tmp_path):
    site = ROOT / "build/bindings" / version
    if not site.exists():
        pytest.skip("`make bindings` fetches the wheels")
    major = next(site.glob("*.dist-info")).name.split("-")[1].split(".")[0]
    stub = "".join(f"void {name}(void) {{}}" for name in SYMBOLS.split())
    for name in "nvinfer", "nvinfer_plugin", "nvonnxparser":
        library = tmp_path / f"lib{name}.so.{major}"
        subprocess.run(
            ["cc", "-shared", "-xc", "-", "-o", library], input=stub.encode(), check=True
        )
    named = set(re.findall(r"trt\.([A-Za-z][\w.]*\w)", SOURCE.replace("tensorrt.", "")))
    members = set(re.findall(r"\.([a-z]\w+)", SOURCE))
    ours = describe(
        "tensorrt_rtx", [f"{kind}.{each}" for kind in CLASSES.split() for each in members]
    )
    used = [path for path in (*named, *ours) if not re.search(RTX_ONLY, path)]
    theirs = describe(
        "tensorrt_bindings", used, PYTHONPATH=str(site), LD_LIBRARY_PATH=str(tmp_path)
    )
    assert "IExecutionContext.update_device_memory_size_for_shapes" in used
    assert [path for path in used if path not in theirs] == []
    differing = {
        path: (ours[path], theirs[path])
        for path in used
        if ours.get(path) and not any(each in theirs[path] for each in ours[path])
    }
    assert differing == {}
