"""Moves bound tensors between the GPU and the host, for a request that no bundle answers."""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from trtsub.backends.cuda import drivers
from trtsub.backends.cuda.device_arrays import ForeignTensor
from trtsub.backends.cuda.exchange import Exchange
from trtsub.backends.cuda.stream import Stream
from trtsub.backends.runtime_protocol import NoDevice
from trtsub.dropin.settings import Settings
from trtsub.errors import RequestError
from trtsub.runtime.dispatch import Wanted
from trtsub.values import Value


class DeviceTensors:
    def __init__(self, settings: Settings, user_stream: int | None) -> None:
        # The providers' user_compute_stream, in which the caller fills and reads its buffers.
        self.user_stream, self.ordinal = user_stream, settings.gpu[1]
        self._settings, self._lock = settings, threading.Lock()
        self._opened: tuple[Stream, Exchange] | None = None

    def on_host(self, feed: Mapping[str, Value]) -> dict[str, Any]:
        return {n: self.download(v) if type(v) is ForeignTensor else v for n, v in feed.items()}

    def delivered(self, outputs: Mapping[str, Value], wanted: Wanted) -> list[Any]:
        if not (wanted.output_buffers or wanted.on_device):
            return [outputs[name] for name in wanted.names]
        self.wait_for_the_user({}, is_bound=True)
        with self._in_use(wanted.output_buffers) as (_, exchange):
            for name, output_buffer in wanted.output_buffers.items():
                exchange.put(name, outputs[name], output_buffer)
            return [
                exchange.give(name, outputs[name]) if name in wanted.on_device else outputs[name]
                for name in wanted.names
            ]

    def download(self, tensor: ForeignTensor) -> Any:
        self.wait_for_the_user({}, is_bound=True)
        with self._in_use({}) as (stream, exchange):
            return stream.read(exchange.take("", tensor))

    def write(self, tensor: ForeignTensor, value: Value) -> None:
        self.wait_for_the_user({}, is_bound=True)
        with self._in_use({"": tensor}) as (_, exchange):
            exchange.put(
                "", exchange.take("", value) if type(value) is ForeignTensor else value, tensor
            )

    def wait_for_the_user(self, feed: Mapping[str, Value], is_bound: bool) -> None:
        """ONNX Runtime works in the caller's stream, so what was queued there comes first."""
        if self.user_stream and (is_bound or ForeignTensor in map(type, feed.values())):
            with self._in_use({}) as (stream, _):
                stream.device.synchronize_foreign(self.user_stream)

    def synchronize(self) -> None:
        with self._in_use({}) as (stream, _):
            stream.device.synchronize_foreign(None)

    def close(self) -> None:
        with self._lock:
            opened, self._opened = self._opened, None
        if opened:
            with opened[0].device:
                opened[1].close()
                opened[0].close()

    @contextlib.contextmanager
    def _in_use(self, output_buffers: Mapping[str, Any]) -> Iterator[tuple[Stream, Exchange]]:
        with self._lock:
            if self._opened is None:
                try:
                    stream = Stream(drivers.open_device(*self._settings.gpu))
                except NoDevice as absent:
                    raise RequestError(f"A tensor is bound on the GPU, but {absent}.") from None
                self._opened = stream, Exchange(stream)
            stream, exchange = self._opened
            with stream.device:
                exchange.begin(output_buffers)
                try:
                    yield stream, exchange
                finally:
                    stream.wait()
