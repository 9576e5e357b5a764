"""Runs exported OpenVINO models in place, on the arrays that the other instructions use."""

import contextlib
import mmap
import os
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple, cast

import numpy as np

from trtsub.backends.host_lane import HostLane
from trtsub.backends.openvino.decoders import UNCOMPILED, read_uncompiled
from trtsub.backends.openvino.int8 import NEEDS_EXACT_SUMS, saturates
from trtsub.backends.openvino.kernel_caches import bound_the_shared_cache, own_cache_setting
from trtsub.backends.openvino.library import AS_WRITTEN, load_openvino, tidy
from trtsub.backends.openvino.streams import can_share_constants
from trtsub.backends.runtime_protocol import (
    CacheRow,
    JoinedCaches,
    RunSettings,
    UnsafeValues,
    Wiring,
)
from trtsub.errors import EngineError
from trtsub.values import Array, Value

# Each engine that has streams has threads of its own. Later ones run on the caller's thread.
_MOST_WITH_STREAMS = 8
# Each mapping holds a file descriptor.
_LEAST_MAPPED = 16 << 20
# Binding an array to a request takes some 10 µs, which is longer than copying this many bytes.
_MOST_COPIED = 16 << 10


class OpenVinoRuntime(HostLane):
    """It has no stream or buffers of its own, so it is every request's lane too."""

    def __init__(self, settings: RunSettings) -> None:
        self._openvino = load_openvino()
        self._core = self._openvino.Core()
        bound_the_shared_cache(self._core, self._openvino)
        self.description = (
            f"{self._core.get_property('CPU', 'FULL_DEVICE_NAME').strip()} (OpenVINO)"
        )
        # A stream serves one request at a time, with its share of the threads.
        cores = os.cpu_count() or 1
        streams = max(1, min(settings.concurrency, cores // (settings.threads or cores)))
        self._config = AS_WRITTEN | {
            "NUM_STREAMS": streams,
            "INFERENCE_NUM_THREADS": streams * settings.threads,
            # Pinned threads would fight ONNX Runtime's, and the caller's, for the same cores.
            "ENABLE_CPU_PINNING": False,
        }
        self._loaded = 0

    def load(self, plan: bytes) -> Iterator["_Engine"]:
        """The engine for each next runner. Streams that cannot share one have a copy each."""
        if plan.startswith(NEEDS_EXACT_SUMS) and saturates(self._core, self._openvino):
            raise EngineError(
                "It has 8-bit weights, whose sums this CPU would saturate, since it lacks VNNI."
            )
        self._loaded += 1
        if self._loaded > _MOST_WITH_STREAMS:
            self._config["NUM_STREAMS"] = 0
        body = memoryview(plan)[len(NEEDS_EXACT_SUMS) * plan.startswith(NEEDS_EXACT_SUMS) :]
        kept, config = _kept(body), self._config | own_cache_setting(len(plan))
        load = partial(_Engine, self._core, self._openvino.Tensor, kept)
        engine = load(config)
        streams = int(engine.compiled.get_property("NUM_STREAMS"))
        threads = engine.compiled.get_property("INFERENCE_NUM_THREADS")
        if streams == threads == 1:
            self._config |= _one_stream(threads)
        elif streams <= 1 or can_share_constants(engine.compiled):
            return cycle([engine])
        del engine
        config |= _one_stream(threads // streams)
        return cycle([load(config) for _ in range(streams)])

    def lane(self) -> "OpenVinoRuntime":
        return self

    def runner(self, engines: Iterator["_Engine"], wiring: Wiring) -> "_Runner":
        engine = next(engines)
        # The builder may add outputs after the model's own.
        inputs, outputs = len(engine.compiled.inputs), len(engine.compiled.outputs)
        if inputs != len(wiring.inputs) + bool(wiring.caches) or outputs < len(wiring.outputs):
            raise EngineError("The plan and the manifest disagree on its inputs or outputs.")
        return (_CacheRunner if wiring.caches else _Runner)(self._openvino.Tensor, engine, wiring)

    def bare(self, plan: bytes, feed: Mapping[str, Value]) -> Callable[[], Any]:
        engine = next(self.load(plan))
        request = engine.compiled.create_infer_request()
        inputs = list(map(_shareable, feed.values()))
        # The request reads the plan that the engine holds.
        return lambda: (request.infer(inputs, share_inputs=True), engine)[0]


def _one_stream(threads: int) -> dict[str, int]:
    """With one stream of one thread, OpenVINO 2026.5 swallows every error, and answers with the
    last request's result. With no stream it does not.
    """
    return {"NUM_STREAMS": int(threads > 1), "INFERENCE_NUM_THREADS": threads}


class _Engine:
    """After a request that fails, OpenVINO 2026.5 may keep its shapes, and fail good ones too."""

    def __init__(
        self, core: Any, tensor: Any, plan: bytearray | mmap.mmap, config: Mapping[str, Any]
    ) -> None:
        self._core, self._tensor, self._plan, self._config = core, tensor, plan, config
        self.reload()

    def reload(self) -> None:
        """Only that clears the shapes. The requests under way finish on the old model."""
        try:
            if self._plan[: len(UNCOMPILED)] == UNCOMPILED:
                model = read_uncompiled(self._plan, self._core, self._tensor)
                self.compiled = self._core.compile_model(model, "CPU", self._config)
            else:
                shared = self._tensor(np.frombuffer(self._plan, np.uint8), True)
                self.compiled = self._core.import_model(shared, "CPU", self._config)
        except RuntimeError as error:
            raise EngineError(f"OpenVINO failed to load the plan: {tidy(error)}") from error
        self.has_failed = False
        if isinstance(self._plan, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
            self._plan.madvise(mmap.MADV_DONTNEED)


def _kept(plan: memoryview) -> bytearray | mmap.mmap:
    """OpenVINO reads the plan in place, and copies most weights into its own layout. So a large
    plan lies in a private file, whose pages leave the memory unless they are used.
    """
    # A container may have no folder to write to.
    with contextlib.suppress(OSError):
        if len(plan) >= _LEAST_MAPPED:
            with tempfile.TemporaryFile() as file:
                file.write(plan)
                file.flush()
                return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    return bytearray(plan)


class _Runner:
    def __init__(self, tensor: Any, engine: _Engine, wiring: Wiring) -> None:
        self._tensor, self._engine = tensor, engine
        self._open()
        self._outputs = [
            (np.dtype(t), name in wiring.for_caller) for name, t in wiring.outputs.items()
        ]
        self._cache_count = len(wiring.caches)
        self._inputs: list[Any] = []
        self._results: Any = None

    def send(self, inputs: Sequence[Value], profile: int) -> None:
        # OpenVINO does not keep alive the memory that it shares.
        self._inputs = list(map(_shareable, inputs))
        self._follow_a_reload()
        self._bind()

    def launch(self) -> None:
        engine = self._engine
        try:
            self._results = self._infer()
        except RuntimeError as error:
            if not engine.has_failed:
                engine.has_failed = True
                raise EngineError(f"OpenVINO failed to run: {tidy(error)}") from error
            engine.reload()
            self._follow_a_reload()
            self._bind()
            self.launch()

    def collect(self) -> list[Value]:
        """Views of the engine's memory, and copies of the outputs that the caller will keep."""
        results, self._results, self._inputs = self._results.values(), None, []
        return [
            a.astype(dtype, copy=kept)
            for a, (dtype, kept) in zip(results, self._outputs, strict=False)
        ]

    def _use(self, request: Any) -> None:
        self._request, self._compiled = request, self._engine.compiled
        # The runner's own small arrays that are bound to the request, by the input's position.
        self._bound: dict[int, Array] = {}
        # Its Python class would first look through inputs of every kind, and then wrap the results.
        inner: Any = super(type(request), request)
        self._infer = partial(inner.infer, {}, share_outputs=True, decode_strings=True)

    def _open(self) -> None:
        try:
            self._use(self._engine.compiled.create_infer_request())
        except RuntimeError as error:
            raise EngineError(f"OpenVINO failed to create a request: {tidy(error)}") from error

    def _follow_a_reload(self) -> None:
        if self._compiled is not self._engine.compiled:
            self._open()

    def _bind(self) -> None:
        try:
            for index, array in enumerate(self._inputs):
                bound = self._bound.get(index)
                if bound is not None and bound.shape == array.shape:
                    bound[...] = array
                else:
                    self._bind_anew(index, array)
        except RuntimeError as error:
            raise EngineError(f"OpenVINO refuses an input: {tidy(error)}") from error

    def _bind_anew(self, index: int, array: Array) -> None:
        is_small = array.nbytes <= _MOST_COPIED
        bound = array.copy() if is_small else array
        self._request.set_input_tensor(index, self._tensor(bound, True))
        if is_small:
            self._bound[index] = bound
        else:
            self._bound.pop(index, None)


class _Memory:
    """A sequence's caches are the state of a request of its own."""

    def __init__(self, request: Any, batch: int) -> None:
        self.request, self.rows = request, np.arange(batch, dtype=np.int32)
        self.states = sorted(request.query_state(), key=lambda each: int(each.name))
        # Two sequences that were forked may both copy it.
        self.reading = threading.Lock()


class _Row(NamedTuple):
    """One sequence of a memory that several share. Its tokens follow `start` zeros."""

    memory: _Memory
    row: int
    start: int


class _CacheRunner(_Runner):
    def new_memory(self, caches: Sequence[Array]) -> _Memory:
        try:
            memory = _Memory(self._engine.compiled.create_infer_request(), len(caches[0]))
            for state, array in zip(memory.states, caches, strict=True):
                if array.size:
                    dtype = state.state.element_type.to_dtype()
                    state.state = self._tensor(np.array(array, dtype, order="C"))
        except RuntimeError as error:
            raise EngineError(f"OpenVINO refuses a cache: {tidy(error)}") from error
        return memory

    def copied(self, memory: _Memory | _Row, rows: Sequence[int], length: int | None) -> _Memory:
        positions = range(self._cache_count)
        return self.new_memory([self.read(memory, n, length)[list(rows)] for n in positions])

    def joined(self, rows: Sequence[CacheRow], most: int) -> JoinedCaches:
        own = [e.memory for e in rows if e.may_extend and isinstance(e.memory, _Row)]
        shared = own[0].memory if own else None
        if not (shared and len(shared.rows) == len(rows) == sum(e.memory is shared for e in own)):
            shared, longest = self._right_aligned(rows), max(each.length for each in rows)
            own = [_Row(shared, n, longest - each.length) for n, each in enumerate(rows)]
        order = sorted(range(len(own)), key=lambda n: own[n].row)
        return JoinedCaches(shared, order, own, are_separable=False)

    def _right_aligned(self, rows: Sequence[CacheRow]) -> _Memory:
        longest, caches = max(each.length for each in rows), []
        for position in range(self._cache_count):
            # Reading a state copies all its rows, so each memory is read once.
            states = {e: self.read(e, position, None) for e in {*map(_whole, rows)}}
            (_, heads, _, depth), dtype = (first := next(iter(states.values()))).shape, first.dtype
            caches.append(cache := np.zeros((len(rows), heads, longest, depth), dtype))
            for n, each in enumerate(rows):
                _, row, start = each.memory if isinstance(each.memory, _Row) else (0, each.row, 0)
                tokens = states[_whole(each)][row, :, start : start + each.length]
                cache[n, :, longest - each.length :] = tokens
        return self.new_memory(caches)

    def read(self, memory: _Memory | _Row, position: int, length: int | None) -> Array:
        if isinstance(memory, _Row):
            whole, row, start = memory
            return self.read(whole, position, None)[row : row + 1, :, start:][:, :, :length].copy()
        with memory.reading:
            return np.array(memory.states[position].state.data[:, :, :length])

    def output(self, memory: Any, position: int, length: int, dtype: str) -> Array:
        return self.read(memory, position, length).astype(dtype, copy=False)

    def use(self, memory: _Memory, held: Sequence[Array]) -> None:
        self._use(memory.request)
        self._rows = memory.rows

    def send(self, inputs: Sequence[Value], profile: int) -> None:
        super().send([*inputs, self._rows], profile)

    def _follow_a_reload(self) -> None:
        """The request holds the sequence's cache, so it stays with the model that made it."""

    def launch(self) -> None:
        try:
            self._results = self._infer()
        except RuntimeError as error:
            # A second try would extend some of the caches twice.
            self._engine.reload()
            raise EngineError(f"OpenVINO failed to run: {tidy(error)}") from error


def _whole(row: CacheRow) -> _Memory:
    return row.memory.memory if isinstance(row.memory, _Row) else cast("_Memory", row.memory)


def _shareable(array: Array) -> Array:
    if array.dtype == np.int64:
        # The least int32 is left out too, since its negation wraps.
        if array.size and not -(2**31) < array.min() <= array.max() < 2**31:
            raise UnsafeValues("an input has a value beyond 32 bits, which OpenVINO would wrap")
        # ONNX Runtime's int64 is C's long long, which OpenVINO takes for another type.
        array = array.view(np.int64)
    # It shares only memory that it could write to.
    return array if array.flags.carray else array.copy()
