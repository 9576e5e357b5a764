"""Loads plans onto one GPU, and gives each request a lane to run them in."""

import contextlib
import itertools
import threading
from collections.abc import Mapping
from functools import partial
from typing import Any

from trtsub.backends.cuda.buffers import Buffer
from trtsub.backends.cuda.device import DEFAULT_STREAM, Device, description_of
from trtsub.backends.cuda.device_arrays import ForeignTensor, ordinal_of
from trtsub.backends.cuda.exchange import check_ordinal
from trtsub.backends.cuda.stream import Stream
from trtsub.backends.runtime_protocol import RunSettings
from trtsub.backends.tensorrt.bare import BareLoop
from trtsub.backends.tensorrt.cache_memory import Blocks
from trtsub.backends.tensorrt.engine import Engine
from trtsub.backends.tensorrt.lane import GpuLane
from trtsub.backends.tensorrt.library import Library
from trtsub.errors import EngineError
from trtsub.store import Store
from trtsub.values import Value


class TensorRTRuntime:
    def __init__(self, library: Library, device: Device, settings: RunSettings) -> None:
        self.description = description_of(device)
        self._library, self._device = library, device
        self._store = None if settings.cache_dir is None else Store(settings.cache_dir)
        self._engines: list[Engine] = []
        self._loops: list[BareLoop] = []
        self._stores: list[Buffer] = []
        self._blocks = Blocks(partial(_new_store, self._stores, device))
        self._settings = settings
        self._requests = itertools.count(1)
        # Other libraries make it wait for their tensors, before a lane is chosen for those.
        self._inbox, self._opening = Stream(device), threading.Lock()
        with device:
            library.load_plugins(settings.plugin_libraries)
            self._runtime = library.create("Runtime")

    def load(self, plan: bytes) -> Engine:
        with self._device:
            engine = Engine(self._library, self._runtime, plan, self._settings)
            if self._store and self._library.is_rtx:
                engine.use_kernel_cache(self._store, plan, self._device.name)
        self._engines.append(engine)
        return engine

    def lane(self) -> GpuLane:
        graphs = self._settings.cuda_graphs
        return GpuLane(self._device, graphs, self.store, self._blocks, self._note_request)

    def admit(self, name: str, value: Any) -> ForeignTensor:
        check_ordinal(name, ordinal_of(value), self._device)
        # PyTorch exports only from its current GPU, and orders only this thread's current stream.
        with self._device:
            with self._opening:
                self._inbox.open()
            tensor = ForeignTensor.exported(value, self._inbox.handle)
        if tensor.producer == DEFAULT_STREAM:
            # Each context has a default stream, and pycuda.autoinit makes a context of its own.
            self._device.synchronize_callers_work()
        return tensor

    def store(self, size: int) -> Buffer:
        return _new_store(self._stores, self._device, size)

    def synchronize(self) -> None:
        with self._device:
            self._device.synchronize_foreign(None)

    def _note_request(self) -> None:
        """RTX goes on compiling kernels as it serves, and a service may never call `close`."""
        if next(self._requests).bit_count() == 1:
            for engine in self._engines:
                engine.save_kernels()

    def bare(self, plan: bytes, feed: Mapping[str, Value]) -> BareLoop:
        with self._device:
            self._loops.append(loop := BareLoop(self.load(plan), self._device))
            loop.set_up(feed)
        return loop

    def close(self) -> None:
        # Engines go before their runtime. The lanes, with their contexts, are closed already.
        with self._device:
            while self._loops:
                self._loops.pop().close()
            while self._engines:
                self._engines.pop().close()
            for close in (*(each.close for each in self._stores), self._inbox.close):
                with contextlib.suppress(EngineError):
                    close()
            self._runtime = None


def _new_store(stores: list[Buffer], device: Device, size: int) -> Buffer:
    stores.append(buffer := Buffer(device, size))
    return buffer
