"""What one request at a time has of the GPU."""

import contextlib
from collections.abc import Callable, Collection, Mapping
from typing import Any

from trtsub.backends.cuda.buffers import Buffer, DeviceTensor
from trtsub.backends.cuda.device import Device
from trtsub.backends.cuda.exchange import Exchange
from trtsub.backends.cuda.stream import Stream
from trtsub.backends.runtime_protocol import Wiring
from trtsub.backends.tensorrt.cache_memory import Blocks
from trtsub.backends.tensorrt.caches import GpuCacheRunner
from trtsub.backends.tensorrt.engine import Engine
from trtsub.backends.tensorrt.runner import EngineRunner
from trtsub.errors import EngineError
from trtsub.values import Value


class GpuLane:
    """Everything in a lane is ordered on one stream, so its contexts share their scratch."""

    def __init__(
        self,
        device: Device,
        cuda_graphs: bool,
        new_store: Callable[[int], Buffer],
        blocks: Blocks,
        after_use: Callable[[], None],
    ) -> None:
        self._device, self._cuda_graphs = device, cuda_graphs
        self._new_store, self._blocks, self._after_use = new_store, blocks, after_use
        self._scratch = Buffer(device)
        self._runners: list[EngineRunner] = []
        self._stream = Stream(device)
        self._exchange = Exchange(self._stream)

    def __enter__(self) -> None:
        self._device.__enter__()

    def __exit__(self, *error: object) -> None:
        try:
            self._after_use()
        finally:
            self._device.__exit__()

    def runner(self, engine: Engine, wiring: Wiring) -> EngineRunner:
        self._stream.open()
        shared = engine, wiring, self._stream, self._scratch, self._cuda_graphs
        runner = GpuCacheRunner(*shared, self._blocks) if wiring.caches else EngineRunner(*shared)
        self._runners.append(runner)
        return runner

    def expect(self, on_host: Collection[str], output_buffers: Mapping[str, Any]) -> None:
        # A request that was interrupted may have left work behind.
        self._stream.wait()
        self._stream.for_host, self._stream.output_buffers = frozenset(on_host), output_buffers
        self._exchange.begin(output_buffers)

    def is_on_host(self, value: Value) -> bool:
        return type(value) is not DeviceTensor

    def to_host(self, value: Value) -> Value:
        return self._stream.read(value) if type(value) is DeviceTensor else value

    def take(self, name: str, foreign: Value) -> Value:
        return self._exchange.take(name, foreign)

    def give(self, name: str, value: Value) -> Value:
        return self._exchange.give(name, value)

    def store(self, size: int) -> Buffer:
        return self._new_store(size)

    def put(self, name: str, value: Value, output_buffer: Any) -> Value:
        return self._exchange.put(name, value, output_buffer)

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
