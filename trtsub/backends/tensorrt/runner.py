"""Runs one engine in one lane. A request like the last one changes nothing in the context."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from trtsub.backends.cuda.buffers import Buffer, DeviceTensor
from trtsub.backends.cuda.device import CudaGraph
from trtsub.backends.cuda.stream import Stream, stage
from trtsub.backends.protocol import Wiring
from trtsub.backends.tensorrt.allocator import output_allocator
from trtsub.backends.tensorrt.engine import Binding, Engine
from trtsub.errors import EngineError, listing


class EngineRunner:
    def __init__(self, engine: Engine, context: Any, wiring: Wiring, stream: Stream) -> None:
        if odd := engine.bindings.keys() ^ {*wiring.inputs, *wiring.outputs}:
            raise EngineError(f"The plan and the manifest disagree on {listing(sorted(odd))}.")
        self._library, self._context, self._stream = engine.library, context, stream
        self._wiring = wiring
        self._inputs = [engine.bindings[name] for name in wiring.inputs]
        self._outputs = [engine.bindings[name] for name in wiring.outputs]
        self._wanted = {name: np.dtype(dtype) for name, dtype in wiring.outputs.items()}
        self._buffers = {name: Buffer(stream.device) for name in engine.bindings}
        self._allocator: Any = None
        self._sent: list[Any] = []
        # What the context is set up for, and the lane's count of waits when it was.
        self._key: list[Any] | None = None
        self._set_up_at = 0
        self._addresses: dict[str, int] = {}
        # None for an output whose shape depends on the data.
        self._shapes: dict[str, tuple[int, ...] | None] = {}
        self._graph: CudaGraph | None = None
        # RTX captures graphs by itself.
        self._may_capture = not engine.library.is_rtx

    def send(self, inputs: Sequence[Any]) -> None:
        self._sent = [self._place(*pair) for pair in zip(self._inputs, inputs, strict=True)]

    def launch(self) -> None:
        key = self._sent
        if key != self._key:
            self._set_up(key)
        elif self._may_capture and self._graph is None and self._set_up_at < self._stream.waits:
            self._graph = self._stream.device.capture(self._stream.handle, self._enqueue)
            self._may_capture = self._graph is not None
            self._library.errors.clear()
        self._stream.busy = True
        if self._graph is not None:
            self._graph.launch(self._stream.handle)
        else:
            self._key = None
            enqueued = self._enqueue()
            if self._allocator is not None:
                self._allocator.raise_any_error()
            self._library.check(enqueued, "start the engine")
            self._key = key

    def collect(self) -> list[Any]:
        return [self._result(binding) for binding in self._outputs]

    def close(self) -> None:
        try:
            self._drop_graph()
        finally:
            self._context = self._allocator = None
        for buffer in self._buffers.values():
            buffer.close()

    def _enqueue(self) -> bool:
        return bool(self._context.execute_async_v3(self._stream.handle))

    def _place(self, binding: Binding, value: Any) -> tuple[Any, ...]:
        """Puts an input where TensorRT reads it. Returns its shape, its address and any sizes."""
        if type(value) is DeviceTensor:
            if value.address and not binding.on_host and value.dtype == binding.dtype:
                return value.shape, value.address
            value = self._stream.read(value)
        buffer = self._buffers[binding.name]
        if not binding.on_host:
            return value.shape, self._stream.upload(value, binding.dtype, buffer)
        sizes = stage(value, binding.dtype, buffer)
        return value.shape, buffer.pinned(1).ctypes.data, sizes.tobytes()

    def _set_up(self, key: list[Any]) -> None:
        self._key = None
        self._drop_graph()
        context, check = self._context, self._library.check
        for binding, (shape, address, *_) in zip(self._inputs, key, strict=True):
            if binding.dynamic:
                check(context.set_input_shape(binding.name, shape), f"shape '{binding.name}'")
            self._bind(binding, address)
        try:
            missing = context.infer_shapes()
        except RuntimeError as error:
            raise EngineError(
                f"TensorRT refuses the shapes: {self._library.complaint()}"
            ) from error
        if missing:
            raise EngineError(f"TensorRT lacks the shape of {listing(missing)}.")
        for binding in self._outputs:
            self._set_up_output(binding)
        self._set_up_at = self._stream.waits

    def _set_up_output(self, binding: Binding) -> None:
        name, context, buffer = binding.name, self._context, self._buffers[binding.name]
        shape = tuple(context.get_tensor_shape(name))
        if -1 in shape or (self._allocator is not None and name in self._allocator.addresses):
            if self._allocator is None:
                self._allocator = output_allocator(self._library.trt, self._buffers)
            self._allocator.addresses.setdefault(name, 0)
            attached = context.set_output_allocator(name, self._allocator)
            self._library.check(attached, f"attach an allocator to '{name}'")
            self._shapes[name], self._may_capture = None, False
            return
        self._shapes[name] = shape
        size = max(math.prod(shape) * binding.dtype.itemsize, context.get_max_output_size(name), 1)
        self._bind(
            binding, buffer.pinned(size).ctypes.data if binding.on_host else buffer.on_device(size)
        )

    def _bind(self, binding: Binding, address: int) -> None:
        bound = self._context.set_tensor_address(binding.name, address)
        self._library.check(bound, f"bind '{binding.name}'")
        self._addresses[binding.name] = address

    def _result(self, binding: Binding) -> DeviceTensor:
        name = binding.name
        shape = self._shapes[name]
        if shape is None:
            shape, address = self._allocator.shapes[name], self._allocator.addresses[name]
        else:
            address = 0 if binding.on_host else self._addresses[name]
        kept = name in self._wiring.for_caller
        tensor = DeviceTensor(
            shape, binding.dtype, address, self._buffers[name], self._wanted[name], kept
        )
        if name in self._wiring.for_host and (self._stream.fetches_outputs or not kept):
            self._stream.fetch(tensor)
        return tensor

    def _drop_graph(self) -> None:
        graph, self._graph = self._graph, None
        if graph is not None:
            graph.destroy()
