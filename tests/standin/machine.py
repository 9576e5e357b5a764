"""A whole machine with the stand-in for its GPU: every process that a test starts gets one.

So a compile's worker checks, guards and times its plans on it. The real TensorRT-RTX builder still
builds them, and plays standard TensorRT's builder too. This is a rehearsal, and no run on a GPU.
"""

import copyreg
import hashlib
import json
import os
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType, SimpleNamespace

import onnx
import pytest
import tensorrt_rtx as real
from cuda.bindings.runtime import cudaError_t

from tests import standin
from tests.standin import builds
from tests.standin.gpu import CudaError, Gpu
from tests.standin.tensorrt import TensorRTModule
from trtsub.backends import worker
from trtsub.backends.tensorrt import TensorRT, library

_ROOT = Path(__file__).parents[2]
_ERROR, _WARNING = real.ILogger.Severity.ERROR, real.ILogger.Severity.WARNING
_IN_EACH_PROCESS = """from tests.standin.machine import install_for_good
install_for_good({folder!r})
"""


class Machine(Gpu):
    """Its `faults` are in a file, so that they reach every process:

    capability     The card's, as [major, minor].
    standard       Whether standard TensorRT is installed too.
    no_context     The modules whose engines build, but get no context.
    illegal_run    An op whose engine meets an illegal address as it runs.
    illegal_build  An op that meets one as it is built.
    wrong_kernels  The strategy of RTX under which an engine with a Tanh gives other numbers.
    full           The stage at which memory runs out: "start", "build" or "run".
    full_for       The op that this happens to, if not to all. `full_times` bounds how often.
    rounds_at_random  Whether fp16 is rounded up or down at random, and not to the nearest.
    fp16_sums      How far off an engine is whose MatMuls do not ask for sums in fp32.
    wrong_lengths_from  The prompts of this many tokens or more are wrong, with attention by lengths.
    ignores_padding     Whether attention on a cache in place is wrong for a row with padding.
    free_share     What CUDA says is free.
    inspector      What standard TensorRT's inspector says.
    """

    def __init__(self, folder):
        super().__init__()
        self.folder = Path(folder)
        self._apply()

    @property
    def faults(self):
        return json.loads((self.folder / "faults").read_bytes())

    def inject(self, **faults):
        (self.folder / "faults.new").write_text(json.dumps(self.faults | faults))
        (self.folder / "faults.new").replace(self.folder / "faults")
        self._apply()

    def kernels_run(self):
        """The strategies of RTX that engines ran under, in any process, in order."""
        return (self.folder / "kernels").read_text().split()

    def starting(self):
        if self.is_full("start", ()):
            raise CudaError("cuDevicePrimaryCtxRetain")

    def plan(self, digest):
        if (note := self.folder / f"{digest}.ops").exists():
            built, faults = json.loads(note.read_bytes()), self.faults
            known = json.loads((self.folder / digest).read_bytes()) | built
            if built["module"] in faults.get("no_context", ()):
                known["no_context"] = "cuDNN graph compilation failed."
            known |= {
                name: faults[name] for name in faults.keys() & {"inspector", "rounds_at_random"}
            }
            return known | {"source": self.folder / f"{digest}.onnx"}
        return super().plan(digest)

    def compute(self, known, feed, run, kernels):
        faults, ops = self.faults, known.get("ops", ())
        with (self.folder / "kernels").open("a") as out:
            print(kernels, file=out)
        if faults.get("illegal_run") in ops:
            self.sticky_error = cudaError_t.cudaErrorIllegalAddress
            raise CudaError("synchronize", self.sticky_error)
        if self.is_full("run", ops):
            raise CudaError("synchronize")
        is_wrong = "Tanh" in ops and kernels == faults.get("wrong_kernels", "")
        if known.get("by_lengths"):
            is_wrong = feed["input_ids"].shape[1] >= faults.get("wrong_lengths_from", 10**9)
        elif "TensorScatter" in ops and faults.get("ignores_padding"):
            is_wrong = any((e[0, 0, -1, 0] < 0).any() for n, e in feed.items() if "padded" in n)
        factor = 1 + faults.get("fp16_sums", 0) * known.get("sums_in_fp16", False)
        results = [e * e.dtype.type(factor) if factor != 1 else e for e in run(feed)]
        return [each + 1 if is_wrong else each for each in results]

    def is_full(self, stage, ops):
        faults = self.faults
        times, only = faults.get("full_times", 10**6), faults.get("full_for")
        if faults.get("full") != stage or not times or (only and only not in ops):
            return False
        self.inject(full_times=times - 1)
        return True

    def _apply(self):
        self.capability = tuple(self.faults.get("capability", (8, 9)))
        self.free_share = self.faults.get("free_share", 0.1)


def set_up(monkeypatch, folder, **faults):
    """Installs it here, and has each Python process that starts from now on do the same."""
    folder.mkdir()
    (folder / "faults").write_text(json.dumps(faults))
    (folder / "sitecustomize.py").write_text(_IN_EACH_PROCESS.format(folder=str(folder)))
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", f"{folder}{os.pathsep}{_ROOT}", prepend=os.pathsep)
    monkeypatch.delitem(copyreg.dispatch_table, TensorRT, raising=False)
    return _install(monkeypatch, folder)


def install_for_good(folder):
    _install(pytest.MonkeyPatch(), folder)


def _install(monkeypatch, folder):
    gpu = standin.install(monkeypatch, gpu=Machine(folder))
    modules = {name: _Module(gpu, name) for name in ("tensorrt", "tensorrt_rtx")}
    libraries = {name: library.wrap_library(each) for name, each in modules.items()}
    monkeypatch.setattr(library, "load_library", libraries.__getitem__)
    monkeypatch.setattr(worker, "_PAUSE_SECONDS", (0, 0))
    if gpu.faults.get("standard"):
        monkeypatch.setitem(sys.modules, "tensorrt", package := ModuleType("tensorrt"))
        package.__spec__ = ModuleSpec("tensorrt", None)
    return gpu


class _Module(TensorRTModule):
    """With the real builder, which notes each plan's ONNX for the processes that will run it."""

    def __init__(self, gpu, name):
        super().__init__(gpu, rtx=name == "tensorrt_rtx")
        self._name, self._parsed = name, None
        if self._rtx:
            # Only a real card can be the current one.
            members = real.ComputeCapability.__members__
            self.ComputeCapability = SimpleNamespace(
                **members | {"CURRENT": members["SM89"]}, __members__=members
            )

    def OnnxParser(self, network, logger):
        module = self

        class Parser(real.OnnxParser):
            def parse(self, model, path):
                module._parsed = model, Path(path).parent
                return super().parse(model, path)

        return Parser(network, logger)

    def Builder(self, logger):
        module = self

        class Builder(builds.noting_builder(real, self._gpu.folder)):
            def build_serialized_network(self, network, config):
                return module._build(super().build_serialized_network, logger, network, config)

        return Builder(logger)

    def _build(self, build, logger, network, config):
        gpu, source = self._gpu, onnx.load_from_string(self._parsed[0])
        ops = [node.op_type for node in source.graph.node]
        if gpu.faults.get("illegal_build") in ops:
            gpu.sticky_error = cudaError_t.cudaErrorIllegalAddress
        if gpu.sticky_error:
            return logger.log(_ERROR, f"Cuda Runtime ({CudaError('timing', gpu.sticky_error)})")
        if gpu.is_full("build", ops):
            logger.log(_WARNING, "Skipping tactic 0 due to insufficient memory on requested size.")
            return logger.log(_ERROR, "Could not find any implementation for a node.")
        if (plan := build(network, config)) is not None:
            stem = gpu.folder / hashlib.sha256(plan).hexdigest()
            onnx.load_external_data_for_model(source, str(self._parsed[1]))
            onnx.save(source, stem.with_suffix(".onnx"))
            products = (node for node in source.graph.node if node.op_type == "MatMul")
            is_narrow = any(node.output[0].endswith("float16") for node in products)
            note = {"ops": ops, "module": self._name, "sums_in_fp16": is_narrow}
            note["by_lengths"] = any(node.overload == "lengths" for node in source.graph.node)
            stem.with_suffix(".ops").write_text(json.dumps(note))
        return plan
