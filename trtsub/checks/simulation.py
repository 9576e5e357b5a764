"""Without a GPU: runs the ONNX that the builder was given, where the plan would run."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from trtsub.backends.cpu import Cpu, complaint
from trtsub.backends.host_lane import HostLane
from trtsub.backends.runtime_protocol import CacheRow, JoinedCaches, Wiring
from trtsub.bundle.draft import Draft
from trtsub.bundle.reading import Bundle
from trtsub.errors import EngineError
from trtsub.runtime.session import Session
from trtsub.values import Array, Feed, Value


class SourceRuntime(HostLane):
    """A Runtime, and its own Lane."""

    description = "ONNX Runtime's CPU provider"

    def __init__(self, bundle: Bundle | Draft, cpu: Cpu) -> None:
        self._bundle = bundle
        # Its optimizer would turn Q/DQ into kernels that round differently.
        self._cpu = replace(cpu, optimize=False)
        manifest = bundle.manifest
        self._segments = {
            manifest.files[segment.plan]: segment
            for segment in manifest.program.walk()
            if segment.plan
        }

    def load(self, plan: bytes) -> bytes:
        segment = self._segments[hashlib.sha256(plan).hexdigest()]
        source = self._bundle.read(str(segment.source))
        if self._bundle.manifest.build.precision.floats.bits != 16:
            return source
        # Loading onnx takes longer than all the rest of a check in fp32.
        from trtsub.checks.reference.stored_graphs import rounding_in_16_bits

        fused = segment.kernels.in_fused_attention if segment.kernels else ()
        return rounding_in_16_bits(source, self._bundle.path, self._cpu, fused)

    def lane(self) -> "SourceRuntime":
        return self

    def runner(self, engine: bytes, wiring: Wiring) -> "SimulatedRunner":
        return SimulatedRunner(partial(_run_source, cache(lambda: self._open(engine))), wiring)

    def _open(self, engine: bytes) -> Any:
        try:
            return self._cpu.open(engine, self._bundle.weights)
        except Exception:
            # ONNX Runtime 1.30 opens some fp16 models only with its optimizer.
            return replace(self._cpu, optimize=True).open(engine, self._bundle.weights)

    def bare(self, plan: bytes, feed: Mapping[str, Value]) -> Callable[[], Any]:
        raise EngineError("a simulation says nothing of an engine's speed")


def _run_source(open_session: Callable[[], Any], feed: Feed) -> Feed:
    try:
        session = open_session()
        # An engine may keep a decoder's tensors in fp16, although the model has them in fp32.
        halves = (each.name for each in session.get_inputs() if each.type == "tensor(float16)")
        results = session.run(None, feed | {name: feed[name].astype(np.float16) for name in halves})
    except Exception as error:
        raise EngineError(f"ONNX Runtime fails on its source: {complaint(error)}") from error
    return {each.name: result for each, result in zip(session.get_outputs(), results, strict=True)}


class SimulatedRunner:
    """A CacheRunner on the host. `compute` does the engine's work."""

    def __init__(self, compute: Callable[[Feed], Feed], wiring: Wiring) -> None:
        self._compute, self._wiring = compute, wiring
        self._feed: Feed = {}
        self._results: list[Value] = []
        self._memory: list[Array] = []
        self._held: Sequence[Array] = ()

    def send(self, inputs: Sequence[Value], profile: int) -> None:
        names = *self._wiring.inputs, *self._wiring.caches.values(), *self._wiring.held
        self._feed = dict(zip(names, (*inputs, *self._memory, *self._held), strict=True))

    def launch(self) -> None:
        results = self._compute(self._feed)
        self._results = [results[name] for name in self._wiring.outputs]
        self._memory[:] = [results[name] for name in self._wiring.caches]

    def collect(self) -> list[Value]:
        return self._results

    def new_memory(self, caches: Sequence[Array]) -> list[Array]:
        empty = self._wiring.capacity - caches[0].shape[2]
        return [np.pad(each, [(0, 0), (0, 0), (0, empty), (0, 0)]) for each in caches]

    def copied(self, memory: list[Array], rows: Sequence[int], length: int | None) -> list[Array]:
        return self.new_memory([each[list(rows), :, :length] for each in memory])

    def joined(self, rows: Sequence[CacheRow], most: int) -> JoinedCaches:
        raise EngineError("a simulation takes one sequence at a time")

    def read(self, memory: list[Array], position: int, length: int) -> Array:
        return memory[position][:, :, :length].copy()

    def output(self, memory: list[Array], position: int, length: int, dtype: str) -> Array:
        return self.read(memory, position, length).astype(dtype, copy=False)

    def use(self, memory: list[Array], held: Sequence[Array]) -> None:
        self._memory, self._held = memory, held


def simulated_session(bundle: Bundle | Draft, cpu: Cpu) -> Session:
    if isinstance(bundle, Draft):
        # A draft has no checksums to tell its plans by, and their names are quicker to read.
        plans = {e.plan: e.plan.encode() for e in bundle.manifest.program.walk() if e.plan}
        digests = {name: hashlib.sha256(each).hexdigest() for name, each in plans.items()}
        manifest = bundle.manifest.model_copy(update={"files": digests})
        bundle = replace(bundle, manifest=manifest, files={**bundle.files, **plans})
    return Session(bundle, cpu, lambda: SourceRuntime(bundle, cpu), "error", 1)
