"""Runs an engine that extends a decoder's caches in place, at addresses that do not change."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from operator import is_
from typing import Any

import numpy as np

from trtsub.backends.cuda.buffers import Buffer, DeviceTensor
from trtsub.backends.cuda.row_copier import RowCopier, Rows
from trtsub.backends.cuda.stream import Stream, stage
from trtsub.backends.runtime_protocol import CacheRow, JoinedCaches, Wiring
from trtsub.backends.tensorrt.cache_memory import Blocks, Memory, Slab, Tensors
from trtsub.backends.tensorrt.engine import Engine
from trtsub.backends.tensorrt.runner import EngineRunner, Resident
from trtsub.errors import EngineError
from trtsub.values import Array, Value

_ZEROS = np.zeros(1 << 16, np.uint8)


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

    def new_memory(self, caches: Sequence[Value]) -> Memory:
        capacity = self._wiring.capacity
        shapes = [(*each.shape[:2], capacity, each.shape[3]) for each in caches]
        tensors = Tensors(self._blocks, self._caches, shapes)
        if not all(type(each) is np.ndarray and each.size for each in caches):
            self._clear(tensors.address, tensors.size)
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
        return Memory(tensors)

    def copied(self, memory: Memory, rows: Sequence[int], length: int | None) -> Memory:
        old = memory.caches
        new = Tensors(self._blocks, self._caches, [(len(rows), *each[1:]) for each in old.shapes])
        try:
            if length is not None:
                self._clear(new.address, new.size)
            for row, source in enumerate(rows):
                self._copy_row(new.rows(row, 1), old.rows(source, 1), length)
        finally:
            # Either block may go to another lane as soon as the caller lets go of it.
            self._stream.wait()
        copy = Memory(new)
        copy.held, copy.sources = memory.held, memory.sources
        return copy

    def joined(self, rows: Sequence[CacheRow], most: int) -> JoinedCaches:
        staying = {e.memory: n for n, e in enumerate(rows) if e.may_extend and e.memory.slab}
        members = Counter(each.slab for each in staying)
        slabs = sorted(self._blocks.slabs(), key=lambda each: -members[each])
        claims = (slab.claim(staying, len(rows)) for slab in slabs)
        if not (claimed := next(filter(None, claims), None)):
            # Spare rows let others join with one copy. A power of two bounds what is wasted.
            size = min(most, 1 << (len(rows) - 1).bit_length())
            shapes = [(size, *each[1:]) for each in rows[0].memory.caches.shapes]
            slab = Slab(Tensors(self._blocks, self._caches, shapes))
            claimed = slab.claim((), len(rows))
            self._blocks.slabs(slab)
        assert claimed and claimed[0].slab
        settled = {staying[each] for each in claimed if each in staying}
        moving = (n for n in range(len(rows)) if n not in settled)
        order = [staying[each] if each in staying else next(moving) for each in claimed]
        try:
            for target, n in zip(claimed, order, strict=True):
                if n not in settled:
                    self._move(target.caches, rows[n])
        except EngineError:
            self._stream.wait()
            raise
        own = [claimed[order.index(n)] for n in range(len(rows))]
        window = claimed[0].slab.window(claimed[0].row, len(rows))
        return JoinedCaches(window, order, own, are_separable=True)

    def _move(self, target: Tensors, source: CacheRow) -> None:
        """It overwrites the whole row, so nothing of its last sequence is left."""
        for span in () if source.is_clean else zip(target.addresses, target.row_bytes, strict=True):
            self._clear(*span)
        length = None if source.is_clean else source.length
        self._copy_row(target, source.memory.caches.rows(source.row, 1), length)

    def _copy_row(self, target: Tensors, source: Tensors, length: int | None) -> None:
        """The whole row, or only each head's first tokens."""
        stream = self._stream
        for n, (_, heads, capacity, _) in enumerate(source.shapes):
            whole = source.row_bytes[n]
            head, token = whole // heads, whole // heads // capacity
            offsets, size = (
                ([0], whole) if length is None else (range(0, whole, head), length * token)
            )
            for offset in offsets:
                stream.busy = True
                addresses = target.addresses[n] + offset, source.addresses[n] + offset
                stream.device.copy(*addresses, size, stream.handle)

    def read(self, memory: Memory, position: int, length: int) -> Array:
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

    def output(self, memory: Memory, position: int, length: int, dtype: str) -> Value:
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

    def use(self, memory: Memory, held: Sequence[Array]) -> None:
        if held and not (memory.sources and all(map(is_, held, memory.sources))):
            sent = Tensors(self._blocks, self._held, [each.shape for each in held])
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

    def _clear(self, address: int, size: int) -> None:
        """Attention multiplies the unused capacity by zero, which would keep a NaN left there."""
        stream, filled = self._stream, min(size, _ZEROS.size)
        self._upload(_ZEROS[:filled], _ZEROS.dtype, address)
        while (more := min(filled, size - filled)) > 0:
            stream.busy = True
            stream.device.copy(address + filled, address, more, stream.handle)
            filled += more
