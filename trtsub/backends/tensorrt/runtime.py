"""Loads plans onto one GPU, and gives each request a lane to run them in."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from trtsub.backends.cuda.buffers import Buffer, DeviceTensor
from trtsub.backends.cuda.device import Device
from trtsub.backends.cuda.exchange import Exchange
from trtsub.backends.cuda.stream import Stream
from trtsub.backends.protocol import RunSettings, Wiring
from trtsub.backends.tensorrt.bare import BareLoop
from trtsub.backends.tensorrt.engine import Engine
from trtsub.backends.tensorrt.library import Library
from trtsub.backends.tensorrt.runner import EngineRunner
from trtsub.errors import EngineError
from trtsub.store import Store


class TensorRTRuntime:
    def __init__(self, library: Library, device: Device, settings: RunSettings) -> None:
        self.description = f"{device.name} ({device.capability})"
        self._library, self._device = library, device
        self._store = None if settings.cache_dir is None else Store(settings.cache_dir)
        self._engines: list[Engine] = []
        self._loops: list[BareLoop] = []
        with device:
            library.load_plugins(settings.plugin_libraries)
            self._runtime = library.check(library.trt.Runtime(library.logger), "start")

    def load(self, plan: bytes) -> Engine:
        with self._device:
            handle = self._runtime.deserialize_cuda_engine(plan)
            engine = Engine(self._library, self._library.check(handle, "load the plan"))
            if self._store and self._library.is_rtx:
                engine.use_kernel_cache(self._store, plan, self._device.name)
        self._engines.append(engine)
        return engine

    def lane(self) -> "GpuLane":
        return GpuLane(self._device, self._engines)

    def bare(self, plan: bytes, feed: Mapping[str, Any]) -> BareLoop:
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
            self._runtime = None


class GpuLane:
    """Everything in a lane is ordered on one stream, so its contexts share their scratch."""

    def __init__(self, device: Device, engines: Sequence[Engine]) -> None:
        self._device = device
        self._scratch_size = max((engine.scratch_size for engine in engines), default=0)
        self._scratch = Buffer(device)
        self._runners: list[EngineRunner] = []
        self._stream = Stream(device)
        self._exchange = Exchange(self._stream)

    def __enter__(self) -> None:
        self._device.__enter__()

    def __exit__(self, *error: object) -> None:
        self._device.__exit__()

    def runner(self, engine: Engine, wiring: Wiring) -> EngineRunner:
        self._stream.open()
        scratch = self._scratch.on_device(self._scratch_size)
        context = engine.create_context(scratch, self._scratch_size)
        self._runners.append(EngineRunner(engine, context, wiring, self._stream))
        return self._runners[-1]

    def to_host(self, value: Any) -> Any:
        return self._stream.read(value) if type(value) is DeviceTensor else value

    def take(self, name: str, foreign: Any) -> Any:
        return self._exchange.take(name, foreign)

    def give(self, name: str, value: Any) -> Any:
        return self._exchange.give(name, value)

    def expect_device_outputs(self, expected: bool) -> None:
        self._stream.fetches_outputs = not expected

    def wait(self) -> None:
        self._stream.wait()

    def close(self) -> None:
        steps = [self.wait, *(r.close for r in self._runners), self._scratch.close]
        with self._device:
            for step in (*steps, self._exchange.close, self._stream.close):
                # After a fault, CUDA fails every call. Give back whatever it will take.
                with contextlib.suppress(EngineError):
                    step()
        self._runners.clear()
