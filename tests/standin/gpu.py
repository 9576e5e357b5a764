"""Memory, streams and graphs."""

import itertools
import json
import threading
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from cuda.bindings import runtime

from tests.standin import builds

POISON = 0xFF
ALIGNMENT = 256
DEFAULT_STREAM = 1
PRIMARY_CONTEXT = 10
_STORED = Path(__file__).parents[1] / "bundle/format-1/manifest.json"


class Violation(BaseException):
    """Not an Exception, so that no recovery in the product can hide it."""


class CudaError(Exception):
    def __init__(self, call, status=runtime.cudaError_t.cudaErrorMemoryAllocation):
        super().__init__(f"{call}: {runtime.cudaGetErrorString(status)[1].decode()}")
        self.status = status


def require(condition, rule):
    if not condition:
        raise Violation(rule)


def _as_stored(digest, segment):
    """Only for the plans that are kept in the repository is the manifest's word taken."""
    require(digest in _STORED.read_text(), "no test saw this plan being built")
    return segment["engine"] | {"tf32": False}


@dataclass
class Work:
    run: object
    # The addresses that must stay allocated until it has run.
    uses: tuple = ()


@dataclass
class Stream:
    pending: list = field(default_factory=list)
    captured: list | None = None


class Thread(threading.local):
    """CUDA keeps a stack of contexts for each thread. The last is the current one."""

    def __init__(self):
        self.contexts = []

    @property
    def selected(self):
        return self.contexts[-1:] == [PRIMARY_CONTEXT]

    @selected.setter
    def selected(self, wanted):
        """As cudaSetDevice does, it replaces the current context."""
        self.contexts[-1:] = [PRIMARY_CONTEXT] if wanted else []

    def pop(self):
        require(self.contexts, "popped a context that was not pushed")
        return self.contexts.pop()


class Gpu:
    def __init__(self):
        self.device_memory, self.pinned_memory, self.streams, self.graphs = {}, {}, {}, {}
        self.plans, self.modules = {}, {}
        # The memory that was allocated through a driver, and not by a test.
        self.from_driver = set()
        # The work of another library.
        self.on_default_stream = []
        self.calls = Counter()
        # How many of the next calls of each name fail.
        self.failures = Counter()
        # A status that every call fails with, as after an illegal address.
        self.sticky_error = None
        # Whether contexts may share an optimization profile.
        self.shares_profiles = True
        self.capability, self.free_share = (8, 9), 0.95
        # The work of another library, in a context of its own, as with pycuda.autoinit.
        self.in_other_context = []
        self.thread = Thread()
        self._addresses = itertools.count(1)
        self._handles = itertools.count(100)
        self._lock = threading.Lock()

    def know(self, bundle, **overrides):
        """A plan can be read only by a GPU, so the stand-in is told which ONNX it came from."""
        manifest = json.loads(Path(bundle, "manifest.json").read_bytes())
        pending = [] if manifest["build"]["backend"] == "openvino" else [manifest["program"]]
        while pending:
            for segment in pending.pop()["segments"]:
                pending += segment["bodies"].values()
                if segment["plan"]:
                    digest = manifest["files"][segment["plan"]]
                    built = builds.configuration(digest) or _as_stored(digest, segment)
                    is_asked_for = manifest["build"]["precision"] == "tf32"
                    require(is_asked_for or not built["tf32"], "the builder left TF32 on")
                    source = Path(bundle, segment["source"])
                    self.plans[digest] = {"source": source} | built | overrides

    def starting(self):
        """A process makes its CUDA context."""

    def plan(self, digest):
        return self.plans.get(digest)

    def compute(self, known, feed, run, kernels):
        """What an engine gives, with the kernels that RTX is set to use."""
        return run(feed)

    def count(self, call):
        """Also raises if the call is to fail."""
        require(self.thread.selected, f"{call} needs the device set in this thread")
        with self._lock:
            self.calls[call] += 1
            if self.sticky_error:
                raise CudaError(call, self.sticky_error)
            if self.failures[call] > 0:
                self.failures[call] -= 1
                raise CudaError(call)

    def allocate(self, size):
        self._outside_capture("allocate")
        require(size > 0, "an allocation of no bytes has a null address")
        address = next(self._addresses) << 48
        self.device_memory[address] = np.full(size, POISON, np.uint8)
        return address

    def allocate_for_driver(self, size):
        self.from_driver.add(address := self.allocate(size))
        return address

    def allocate_pinned(self, size):
        self._outside_capture("allocate_pinned")
        room = np.full(size + ALIGNMENT, POISON, np.uint8)
        memory = room[-room.ctypes.data % ALIGNMENT :][:size]
        self.pinned_memory[memory.ctypes.data] = memory
        return memory

    def free(self, address, pinned=False):
        self._outside_capture("free")
        table = self.pinned_memory if pinned else self.device_memory
        require(address in table, "freed twice, or never allocated")
        in_use = any(address in w.uses for s in list(self.streams.values()) for w in s.pending[:])
        require(not in_use, "freed while work that uses it is pending")
        table.pop(address)[:] = POISON

    def bytes_at(self, address, size, pinned=False):
        table = self.pinned_memory if pinned else self.device_memory
        offset = 0 if pinned else address % (1 << 48)
        require(address - offset in table, f"not a live {'pinned' if pinned else 'device'} address")
        require(table[address - offset].size >= offset + size, "the buffer is too small")
        return table[address - offset][offset : offset + size]

    def create_stream(self):
        self.count("create_stream")
        handle = next(self._handles)
        self.streams[handle] = Stream()
        return handle

    def destroy_stream(self, handle):
        require(not self.streams.pop(handle).pending, "a stream was destroyed with work pending")

    def submit(self, handle, work):
        require(handle in self.streams, "the default stream, or one that was destroyed")
        stream = self.streams[handle]
        (stream.pending if stream.captured is None else stream.captured).append(work)

    def copy(self, target, source, size, handle, to_device, from_device):
        self.count({(1, 0): "upload", (0, 1): "download", (1, 1): "copy"}[to_device, from_device])

        def ends():
            return self.bytes_at(target, size, not to_device), self.bytes_at(
                source, size, not from_device
            )

        ends()
        self.submit(handle, Work(lambda: np.copyto(*ends()), (target, source)))

    def synchronize_all(self):
        self._outside_capture("synchronize_all")
        is_capturing = any(each.captured is not None for each in list(self.streams.values()))
        require(not is_capturing, "the device was synchronized during another thread's capture")
        for handle in list(self.streams):
            self.drain(handle)

    def synchronize(self, handle):
        if handle == DEFAULT_STREAM and self.thread.contexts and not self.thread.selected:
            while self.in_other_context:
                self.in_other_context.pop(0).run()
            return
        if handle == DEFAULT_STREAM:
            self._outside_capture("synchronize_default")
            while self.on_default_stream:
                self.on_default_stream.pop(0).run()
            return
        try:
            self._outside_capture("synchronize")
            self.drain(handle)
        except CudaError:
            self.streams[handle].pending.clear()
            raise

    def drain(self, handle):
        pending = self.streams[handle].pending
        while pending:
            pending[0].run()
            pending.pop(0)

    def begin_capture(self, handle):
        self._outside_capture("begin_capture")
        self.streams[handle].captured, self.thread.capturing = [], handle

    def end_capture(self, handle):
        require(getattr(self.thread, "capturing", 0) == handle, "a capture ends on its own thread")
        stream, self.thread.capturing = self.streams[handle], 0
        captured, stream.captured = stream.captured, None
        self.count("end_capture")
        return self.add_graph(captured)

    def add_graph(self, work):
        handle = next(self._handles)
        self.graphs[handle] = work
        return handle

    def add_module(self, kernels):
        handle = next(self._handles)
        self.modules[handle] = kernels
        return handle

    def launch(self, graph, handle):
        self.count("launch_graph")
        for work in self.graphs[graph]:
            self.submit(handle, work)

    @property
    def leaks(self):
        return [
            *self.device_memory,
            *self.pinned_memory,
            *self.streams,
            *self.graphs,
            *self.modules,
        ]

    def _outside_capture(self, call):
        require(not getattr(self.thread, "capturing", 0), f"{call} inside a capture")
        self.count(call)
