"""Runs one engine in one lane. A request that a context is set up for changes nothing in it."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from trtsub.backends.cuda.buffers import ALIGNMENT, Buffer, DeviceTensor
from trtsub.backends.cuda.device_arrays import ForeignTensor
from trtsub.backends.cuda.stream import Stream, stage
from trtsub.backends.runtime_protocol import Wiring
from trtsub.backends.tensorrt.allocator import output_allocator
from trtsub.backends.tensorrt.contexts import Contexts, ExecutionContext
from trtsub.backends.tensorrt.engine import Binding, Engine
from trtsub.errors import EngineError, listing
from trtsub.values import Value


class Resident(NamedTuple):
    """The tensors that stay on the device from run to run. Equal keys mean the same tensors."""

    key: Hashable = None
    inputs: Sequence[tuple[Binding, tuple[int, ...], int]] = ()
    # The address of each output, which is that of the input that it extends.
    outputs: Mapping[str, int] = {}


class EngineRunner:
    def __init__(
        self, engine: Engine, wiring: Wiring, stream: Stream, scratch: Buffer, cuda_graphs: bool
    ) -> None:
        staying = *wiring.caches, *wiring.caches.values(), *wiring.held
        if odd := engine.bindings.keys() ^ {*wiring.inputs, *wiring.outputs, *staying}:
            raise EngineError(f"The plan and the manifest disagree on {listing(sorted(odd))}.")
        self._library, self._stream, self._scratch = engine.library, stream, scratch
        self._wiring, self._aliases = wiring, engine.aliases
        self._overwritten = frozenset(engine.aliases.values())
        self._inputs = [engine.bindings[name] for name in wiring.inputs]
        self._outputs = [engine.bindings[name] for name in wiring.outputs]
        self._wanted = {name: np.dtype(dtype) for name, dtype in wiring.outputs.items()}
        self._buffers = {name: Buffer(stream.device) for name in engine.bindings}
        self._allocator: Any = None
        self._writes_on_host = any(each.on_host for each in self._outputs)
        # RTX captures graphs by itself. No graph replays what TensorRT writes on the host.
        may_capture = cuda_graphs and not engine.library.is_rtx and not self._writes_on_host
        self._contexts = Contexts(engine, stream, may_capture)
        self._context: ExecutionContext | None = None
        self._sent: tuple[Any, ...] = ()
        self.resident = Resident()
        self._profile = self._scratch_moves = 0

    def send(self, inputs: Sequence[Value], profile: int) -> None:
        self._sent = tuple(map(self._send_one, self._inputs, inputs))
        self._profile = profile

    def launch(self) -> None:
        stream, contexts = self._stream, self._contexts
        if self._scratch_moves != self._scratch.moves:
            self._scratch_moves = self._scratch.moves
            contexts.reset()
        key, previous = self._key(), self._context
        self._context = context = contexts.for_request(key, self._profile)
        # Setting a context up writes the outputs on the host, and all contexts share those.
        if context.key != key or (self._writes_on_host and context is not previous):
            self._set_up(context)
        elif (
            context.graph is None
            and contexts.may_capture
            and contexts.is_reserved(context)
            and stream.has_finished(context.started_at)
        ):
            context.graph = stream.device.capture(stream.handle, self._enqueue)
            contexts.may_capture = context.graph is not None
            self._library.errors.clear()
        stream.busy = True
        if context.graph is not None:
            context.graph.launch(stream.handle)
            return
        key, context.key = context.key or self._key(), None
        enqueued = self._enqueue()
        if self._allocator is not None:
            self._allocator.raise_any_error()
        self._library.check(enqueued, "start the engine")
        context.key, context.started_at = key, stream.waits

    def collect(self) -> list[Value]:
        return [self._result(binding) for binding in self._outputs]

    def close(self) -> None:
        try:
            self._contexts.close()
        finally:
            self._context = self._allocator = None
        for buffer in self._buffers.values():
            buffer.close()

    def _key(self) -> Hashable:
        """Everything that a context is set up with, so that equal keys can share one."""
        output_buffers = self._stream.output_buffers
        targets = (
            [_identity(output_buffers.get(each.name)) for each in self._outputs]
            if output_buffers
            else ()
        )
        return self._profile, self._sent, self.resident.key, *targets

    def _enqueue(self) -> bool:
        assert self._context
        return bool(self._context.handle.execute_async_v3(self._stream.handle))

    def _send_one(self, binding: Binding, value: Value) -> tuple[Any, ...]:
        """Puts an input where TensorRT reads it. Returns its shape, its address and any sizes."""
        buffer = self._buffers[binding.name]
        if type(value) is DeviceTensor:
            if value.address and not binding.on_host and value.dtype == binding.dtype:
                if binding.name in self._overwritten:
                    return value.shape, self._copied(value, buffer)
                return value.shape, value.address
            value = self._stream.read(value)
        if not binding.on_host:
            return value.shape, self._stream.upload(value, binding.dtype, buffer)
        sizes = stage(value, binding.dtype, buffer)
        return value.shape, buffer.pinned(1).ctypes.data, sizes.tobytes()

    def _copied(self, value: DeviceTensor, buffer: Buffer) -> int:
        """The engine writes over this input, which the caller or another segment may still read."""
        stream, address = self._stream, self._grown(buffer, value.nbytes)
        if value.nbytes and address != value.address:
            stream.busy = True
            stream.device.copy(address, value.address, value.nbytes, stream.handle)
        return address

    def _set_up(self, context: ExecutionContext) -> None:
        context.reset()
        handle, check = context.handle, self._library.check
        sent = ((b, each[0], each[1]) for b, each in zip(self._inputs, self._sent, strict=True))
        for name, address in self.resident.outputs.items():
            check(handle.set_tensor_address(name, address), f"bind '{name}'")
        for binding, shape, address in (*sent, *self.resident.inputs):
            if binding.dynamic:
                check(handle.set_input_shape(binding.name, shape), f"shape '{binding.name}'")
            check(handle.set_tensor_address(binding.name, address), f"bind '{binding.name}'")
        for binding in filter(_is_inferred, self._outputs):
            size = math.prod(binding.shape) * binding.dtype.itemsize
            address = self._buffers[binding.name].pinned(max(size, 1)).ctypes.data
            check(handle.set_tensor_address(binding.name, address), f"bind '{binding.name}'")
        try:
            missing = handle.infer_shapes()
        except RuntimeError as error:
            raise EngineError(
                f"TensorRT refuses the shapes: {self._library.complaint()}"
            ) from error
        if missing:
            raise EngineError(f"TensorRT lacks the shape of {listing(missing)}.")
        # The largest request of a profile may need many times the scratch that this one does.
        size = handle.update_device_memory_size_for_shapes()
        handle.set_device_memory(self._grown(self._scratch, size), size)
        self._scratch_moves = self._scratch.moves
        context.outputs = {each.name: self._set_up_output(context, each) for each in self._outputs}

    def _set_up_output(self, context: ExecutionContext, binding: Binding) -> tuple[Any, int] | None:
        if _is_inferred(binding):
            return binding.shape, 0
        name, handle, check = binding.name, context.handle, self._library.check
        shape = tuple(handle.get_tensor_shape(name))
        if -1 in shape or (self._allocator is not None and name in self._allocator.addresses):
            if self._allocator is None:
                self._allocator = output_allocator(self._library.trt, self._buffers)
            self._allocator.addresses.setdefault(name, 0)
            check(handle.set_output_allocator(name, self._allocator), f"allocate '{name}'")
            self._contexts.may_capture = False
            return None
        size = max(math.prod(shape) * binding.dtype.itemsize, handle.get_max_output_size(name), 1)
        output_buffer, buffer = self._stream.output_buffers.get(name), self._buffers[name]
        if name in self._aliases:
            address = self._sent[self._wiring.inputs.index(self._aliases[name])][1]
        elif binding.on_host:
            address = buffer.pinned(size).ctypes.data
        elif isinstance(output_buffer, Buffer):
            address = output_buffer.on_device(size)
        elif output_buffer is not None and _is_writable(output_buffer, shape, binding):
            address = output_buffer.view.address
        else:
            address = self._grown(buffer, size)
        check(handle.set_tensor_address(name, address), f"bind '{name}'")
        return shape, 0 if binding.on_host else address

    def _grown(self, buffer: Buffer, size: int) -> int:
        """Other contexts are bound to it, and work that is under way may use it."""
        if not buffer.holds(size) and buffer.moves:
            self._stream.wait()
            self._contexts.reset()
        return buffer.on_device(size)

    def _result(self, binding: Binding) -> DeviceTensor:
        assert self._context
        name, stream, allocator = binding.name, self._stream, self._allocator
        found = self._context.outputs[name]
        shape, address = found or (allocator.shapes[name], allocator.addresses[name])
        kept = name in self._wiring.for_caller
        tensor = DeviceTensor(
            shape, binding.dtype, address, self._buffers[name], self._wanted[name], kept
        )
        if name in self._wiring.for_host or name in stream.for_host:
            stream.fetch(tensor)
        return tensor


def _is_inferred(output: Binding) -> bool:
    """Whether `infer_shapes` may write it, so that it needs its address before that."""
    return output.on_host and not output.dynamic


def _identity(output_buffer: Buffer | ForeignTensor | None) -> Hashable:
    if isinstance(output_buffer, Buffer):
        return output_buffer, output_buffer.moves
    return output_buffer and (output_buffer.view.address, output_buffer.shape, output_buffer.dtype)


def _is_writable(output_buffer: ForeignTensor, shape: tuple[int, ...], binding: Binding) -> bool:
    is_alike = (output_buffer.shape, output_buffer.dtype) == (shape, binding.dtype)
    return is_alike and all(shape) and not output_buffer.view.address % ALIGNMENT
