"""Runs an engine that extends a decoder's caches in place, at addresses that do not change."""

import itertools
import math
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from operator import is_
from typing import Any

import numpy as np

from trtsub.backends.cuda.buffers import ALIGNMENT, Buffer, DeviceTensor
from trtsub.backends.cuda.row_copier import RowCopier, Rows
from trtsub.backends.cuda.stream import Stream, stage
from trtsub.backends.protocol import Wiring
from trtsub.backends.tensorrt.engine import Binding, Engine
from trtsub.backends.tensorrt.runner import EngineRunner, Resident
from trtsub.values import Array, Value

_ZEROS = np.zeros(1 << 16, np.uint8)


class Blocks:
    """Device memory that goes from one sequence to the next, and so do the CUDA graphs on it."""

    def __init__(self, new_buffer: Callable[[int], Buffer]) -> None:
        self._new_buffer, self._taking = new_buffer, threading.Lock()
        self._idle: list[Buffer] = []

    def take(self, size: int, owner: object) -> int:
        """The address of a block that is `owner`'s for as long as that lives."""
        with self._taking:
            idle = sorted(self._idle, key=lambda each: (each.size, each.address))
            # If none is large enough, one grows. So there are never more than were in use at once.
            found = next((each for each in idle if each.holds(size)), idle[-1] if idle else None)
            if found is not None:
                self._idle.remove(found)
        block = found or self._new_buffer(0)
        weakref.finalize(owner, self._idle.append, block)
        return block.on_device(size)


class _Tensors:
    """Tensors that lie side by side in one block."""

    def __init__(
        self, blocks: Blocks, bindings: Sequence[Binding], shapes: Sequence[tuple[int, ...]]
    ) -> None:
        sizes = (
            -(-max(1, math.prod(shape) * each.dtype.itemsize) // ALIGNMENT) * ALIGNMENT
            for each, shape in zip(bindings, shapes, strict=True)
        )
        *offsets, self.size = itertools.accumulate(sizes, initial=0)
        self.address, self.shapes = blocks.take(self.size, self), shapes
        self.addresses = [self.address + offset for offset in offsets]
        # The shapes are many, and a key is hashed at each step.
        self.key = self.address, repr(shapes)


class _Memory:
    def __init__(self, caches: _Tensors) -> None:
        self.caches = caches
        # The held inputs on the device, and the arrays that they were sent from.
        self.held: _Tensors | None = None
        self.sources: Sequence[Array] = ()


class GpuCacheRunner(EngineRunner):
    def __init__(
        self,
        engine: Engine,
        wiring: Wiring,
        stream: Stream,
        scratch: Buffer,
        cuda_graphs: bool,
        blocks: Blocks,
    ) -> None:
        super().__init__(engine, wiring, stream, scratch, cuda_graphs)
        self._blocks, self._staging = blocks, Buffer(stream.device)
        self._caches = [engine.bindings[name] for name in wiring.caches.values()]
        self._held = [engine.bindings[name] for name in wiring.held]
        self._copier, self._presents = RowCopier(stream), list(wiring.caches)

    def new_memory(self, caches: Sequence[Value]) -> _Memory:
        capacity = self._wiring.capacity
        shapes = [(*each.shape[:2], capacity, each.shape[3]) for each in caches]
        tensors = _Tensors(self._blocks, self._caches, shapes)
        if not all(type(each) is np.ndarray and each.size for each in caches):
            self._clear(tensors)
        for value, binding, address in zip(caches, self._caches, tensors.addresses, strict=True):
            batch, heads, length, depth = value.shape
            is_on_device = type(value) is DeviceTensor
            if is_on_device and self._copier.takes(value.dtype, binding.dtype):
                packed = Rows(value.address, value.dtype, length * depth)
                spaced = Rows(address, binding.dtype, capacity * depth)
                self._copier.copy(spaced, packed, batch * heads, length * depth)
            elif length:
                array = self._stream.read(value) if is_on_device else value
                empty = (0, 0), (0, 0), (0, capacity - length), (0, 0)
                self._upload(np.pad(array, empty), binding.dtype, address)
        return _Memory(tensors)

    def copied(self, memory: _Memory, rows: Sequence[int], length: int | None) -> _Memory:
        old, stream = memory.caches, self._stream
        new = _Tensors(self._blocks, self._caches, [(len(rows), *each[1:]) for each in old.shapes])
        try:
            if length is not None:
                self._clear(new)
            for n, (_, heads, capacity, depth) in enumerate(old.shapes):
                token = depth * self._caches[n].dtype.itemsize
                head, whole = capacity * token, heads * capacity * token
                offsets, size = (
                    ([0], whole) if length is None else (range(0, whole, head), length * token)
                )
                for (row, source), offset in itertools.product(enumerate(rows), offsets):
                    target = new.addresses[n] + row * whole + offset
                    origin = old.addresses[n] + source * whole + offset
                    stream.busy = True
                    stream.device.copy(target, origin, size, stream.handle)
        finally:
            # Either block may go to another lane as soon as the caller lets go of it.
            stream.wait()
        copy = _Memory(new)
        copy.held, copy.sources = memory.held, memory.sources
        return copy

    def read(self, memory: _Memory, position: int, length: int) -> Array:
        shape, dtype, stream = (
            memory.caches.shapes[position],
            self._caches[position].dtype,
            self._stream,
        )
        staged = self._staging.pinned(math.prod(shape) * dtype.itemsize)
        stream.busy = True
        stream.device.download(staged, memory.caches.addresses[position], stream.handle)
        stream.wait()
        return np.array(staged.view(dtype).reshape(shape)[:, :, :length])

    def output(self, memory: _Memory, position: int, length: int, dtype: str) -> Value:
        name, own, wanted = self._presents[position], self._caches[position].dtype, np.dtype(dtype)
        if name in self._stream.for_host or not self._copier.takes(own, wanted):
            return self.read(memory, position, length).astype(wanted, copy=False)
        batch, heads, capacity, depth = memory.caches.shapes[position]
        buffer = self._buffers[name]
        tensor = DeviceTensor((batch, heads, length, depth), wanted, 0, buffer, wanted, kept=True)
        tensor.address = buffer.on_device(tensor.nbytes)
        spaced = Rows(memory.caches.addresses[position], own, capacity * depth)
        self._copier.copy(
            Rows(tensor.address, wanted, length * depth), spaced, batch * heads, length * depth
        )
        return tensor

    def use(self, memory: _Memory, held: Sequence[Array]) -> None:
        if held and not (memory.sources and all(map(is_, held, memory.sources))):
            sent = _Tensors(self._blocks, self._held, [each.shape for each in held])
            for array, binding, address in zip(held, self._held, sent.addresses, strict=True):
                self._upload(array, binding.dtype, address)
            memory.held, memory.sources = sent, held
        key: Hashable = memory.caches.key, memory.held and memory.held.key
        if key != self.resident.key:
            groups = (self._caches, memory.caches), (self._held, memory.held)
            inputs = [
                each
                for bindings, tensors in groups
                if tensors
                for each in zip(bindings, tensors.shapes, tensors.addresses, strict=True)
            ]
            outputs = dict(zip(self._wiring.caches, memory.caches.addresses, strict=True))
            self.resident = Resident(key, inputs, outputs)

    def close(self) -> None:
        try:
            super().close()
        finally:
            self._staging.close()
            self._copier.close()

    def _upload(self, array: Array, dtype: np.dtype[Any], address: int) -> None:
        if array.size:
            self._stream.busy = True
            staged = stage(array, dtype, self._staging)
            self._stream.device.upload(address, staged, self._stream.handle)
            self._stream.wait()

    def _clear(self, tensors: _Tensors) -> None:
        """Attention multiplies the unused capacity by zero, which would keep a NaN left there."""
        stream, address, filled = self._stream, tensors.address, min(tensors.size, _ZEROS.size)
        self._upload(_ZEROS[:filled], _ZEROS.dtype, address)
        while (more := min(filled, tensors.size - filled)) > 0:
            stream.busy = True
            stream.device.copy(address + filled, address, more, stream.handle)
            filled += more
