"""Where the caches of sequences lie on the GPU."""

import copy
import itertools
import math
import threading
import weakref
from collections.abc import Callable, Collection, Hashable, Sequence

from trtsub.backends.cuda.buffers import ALIGNMENT, Buffer
from trtsub.backends.tensorrt.engine import Binding
from trtsub.errors import EngineError
from trtsub.values import Array


class Blocks:
    """A pool of cache buffers, which closed sequences return. Their CUDA graphs stay valid."""

    def __init__(self, new_buffer: Callable[[int], Buffer]) -> None:
        self._new_buffer, self._taking = new_buffer, threading.Lock()
        self._idle: list[Buffer] = []
        self._slabs: list[weakref.ref[Slab]] = []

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
        try:
            return block.on_device(size)
        except EngineError:
            with self._taking:
                while self._idle:
                    self._idle.pop().close()
            return block.on_device(size)

    def slabs(self, *new: "Slab") -> list["Slab"]:
        """Adds these, and returns all that have a sequence in them."""
        with self._taking:
            alive = [*filter(None, (each() for each in self._slabs)), *new]
            self._slabs = list(map(weakref.ref, alive))
            return alive


class Tensors:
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
        self.key: Hashable = self.address, repr(shapes)
        self.row_bytes = [
            math.prod(shape[1:]) * each.dtype.itemsize
            for each, shape in zip(bindings, shapes, strict=True)
        ]
        self._whole: Tensors | None = None

    def rows(self, first: int, count: int) -> "Tensors":
        """A view of some rows of the batch, which keeps the block in use."""
        view = copy.copy(self)
        view._whole, view.key = self, (self.key, first, count)
        view.shapes = [(count, *shape[1:]) for shape in self.shapes]
        pairs = zip(self.addresses, self.row_bytes, strict=True)
        view.addresses = [address + first * size for address, size in pairs]
        return view


class Memory:
    def __init__(self, caches: Tensors, slab: "Slab | None" = None, row: int = 0) -> None:
        """With a `slab`, the caches are that row of it."""
        self.caches, self.slab, self.row = caches, slab, row
        # The held inputs on the device, and the arrays that they were sent from.
        self.held: Tensors | None = None
        self.sources: Sequence[Array] = ()


class Slab:
    """Caches with a row for each of several sequences. One run extends any adjacent rows.

    A row is free again once nothing refers to its Memory.
    """

    def __init__(self, caches: Tensors) -> None:
        self._caches, self._size = caches, caches.shapes[0][0]
        self._tenants = weakref.WeakValueDictionary[int, Memory]()
        self._windows: dict[tuple[int, int], Memory] = {}
        self._claiming = threading.Lock()

    def claim(self, staying: Collection[Memory], count: int) -> list[Memory] | None:
        """That many adjacent rows, each of them one of `staying` or new. Most stay where they are.

        None if other sequences' rows are in the way.
        """
        with self._claiming:
            tenants = dict(self._tenants)
            windows = (range(first, first + count) for first in range(self._size - count + 1))
            usable = (
                e for e in windows if all(n not in tenants or tenants[n] in staying for n in e)
            )
            best = max(usable, key=lambda each: sum(n in tenants for n in each), default=None)
            for row in (each for each in best or () if each not in tenants):
                tenants[row] = self._tenants[row] = Memory(self._caches.rows(row, 1), self, row)
        return [tenants[row] for row in best] if best else None

    def window(self, first: int, count: int) -> Memory:
        if (first, count) not in self._windows:
            self._windows[first, count] = Memory(self._caches.rows(first, count))
        return self._windows[first, count]
