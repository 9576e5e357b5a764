"""The loop that a user would write by hand around one engine, for `bench` to compare with."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from trtsub.backends.cuda.buffers import Buffer
from trtsub.backends.cuda.device import Device
from trtsub.backends.cuda.stream import stage
from trtsub.backends.tensorrt.engine import Engine
from trtsub.errors import EngineError
from trtsub.values import Value


class BareLoop:
    """Pinned buffers, set up once for one request. No checks, and no CUDA graph of its own."""

    def __init__(self, engine: Engine, device: Device) -> None:
        self._engine, self._device, self._buffers = engine, device, [Buffer(device)]
        self._stream = device.create_stream()
        self._context: Any = None
        self._inputs: list[tuple[Any, ...]] = []
        self._outputs: list[tuple[Any, ...]] = []

    def set_up(self, feed: Mapping[str, Value]) -> None:
        engine, device = self._engine, self._device
        scratch = self._buffers[0].on_device(engine.scratch_size)
        self._context = context = engine.create_context(0, self._stream)
        context.set_device_memory(scratch, engine.scratch_size)
        for name in feed:
            context.set_input_shape(name, feed[name].shape)
        addresses: dict[str, int] = {}
        for name in sorted(engine.bindings, key=lambda name: name not in feed):
            binding = engine.bindings[name]
            if name not in feed:
                context.infer_shapes()
            shape = feed[name].shape if name in feed else tuple(context.get_tensor_shape(name))
            if binding.on_host or -1 in shape:
                raise EngineError("it has shape tensors, or outputs whose size depends on the data")
            self._buffers.append(buffer := Buffer(device))
            pinned = stage(feed.get(name, np.zeros(shape)), binding.dtype, buffer)
            largest = 0 if name in feed else context.get_max_output_size(name)
            if name in engine.aliases:
                address = addresses[engine.aliases[name]]
            else:
                address = addresses[name] = buffer.on_device(max(pinned.size, largest))
            context.set_tensor_address(name, address)
            entry = address, pinned, pinned.view(binding.dtype).reshape(shape), feed.get(name)
            (self._inputs if name in feed else self._outputs).append(entry)

    def __call__(self) -> list[Any]:
        device, stream = self._device, self._stream
        with device:
            for address, pinned, view, array in self._inputs:
                view[...] = array
                device.upload(address, pinned, stream)
            if not self._context.execute_async_v3(stream):
                raise EngineError("TensorRT failed to start the engine.")
            for address, pinned, _, _ in self._outputs:
                device.download(pinned, address, stream)
            device.synchronize(stream)
        return [view.copy() for _, _, view, _ in self._outputs]

    def close(self) -> None:
        self._context = None
        for buffer in self._buffers:
            buffer.close()
        self._device.destroy_stream(self._stream)
