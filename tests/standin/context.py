"""TensorRT's execution context."""

import math
import threading
import weakref

import numpy as np
import tensorrt_rtx as real

from tests.standin.gpu import ALIGNMENT, POISON, Work, require

# What trtsub allocates must have the room that get_max_output_size asks for.
_OVERRUN = 32


class ExecutionContext:
    def __init__(self, engine, config):
        self._engine, self._known, self._gpu = engine, engine._known, engine._runtime._gpu
        self._fail = engine._runtime._fail
        self._config = config and weakref.ref(config)
        self._kernels = config and config.dynamic_shapes_kernel_specialization_strategy.name
        self.active_optimization_profile = 0 if engine._is_free(0, self) else -1
        self._shapes = {n: s for n, (_, s) in engine._described.items() if n in engine._inputs}
        self._addresses, self._allocators, self._output_shapes = {}, {}, {}
        self._scratch, self._profile = None, self._known
        self._data_dependent = self._known.get("data_dependent", ())
        # Counts changes. A graph is valid only for the state that it was captured in.
        self._state, self._inferred, self._finished = 0, None, None
        self._entered = threading.Lock()

    def set_device_memory(self, memory, size):
        self._scratch, self._state = (memory, size), self._state + 1

    def set_optimization_profile_async(self, profile_index, stream_handle):
        require(self._inferred is None, "a change of profile discards the shapes")
        require(stream_handle in self._gpu.streams, "the default stream, or one that was destroyed")
        if not self._engine._is_free(profile_index, self):
            self._fail(f"Profile {profile_index} has been chosen by another IExecutionContext.")
            raise RuntimeError("Error in set optimization profile async.")
        self._profile = self._known["profiles"][profile_index]
        self.active_optimization_profile = profile_index
        return True

    def update_device_memory_size_for_shapes(self):
        require(self._inferred == self._inputs_now(), "infer_shapes comes first")
        return self._engine._scratch_for(self._shapes.values())

    def set_input_shape(self, name, shape):
        if not _within(shape, self._profile["shapes"][name]):
            return self._fail(f"{name} is outside the profile")
        self._shapes[name], self._state = tuple(shape), self._state + 1
        return True

    def set_tensor_address(self, name, memory):
        require(memory and memory % ALIGNMENT == 0, "an address is null or misaligned")
        self._addresses[name], self._state = memory, self._state + 1
        return True

    def set_output_allocator(self, name, output_allocator):
        require(isinstance(output_allocator, real.IOutputAllocator), "not an allocator")
        self._allocators[name] = output_allocator
        return True

    def infer_shapes(self):
        engine = self._engine
        missing = [
            name
            for name in engine._inputs
            if -1 in self._shapes[name] or (name in engine._on_host and name not in self._addresses)
        ]
        if missing:
            return missing
        sizes = self._sizes()
        feed = {n: np.zeros(s, self._dtype(n)) for n, s in self._shapes.items()} | sizes
        try:
            for name, values in sizes.items():
                assert _within(values.ravel(), self._profile["values"][name]), "outside the profile"
            results = engine._session.run(engine._outputs, feed)
        except Exception as error:
            self._fail(str(error))
            raise RuntimeError("Error in infer_shapes.") from error
        for name, result in zip(engine._outputs, results, strict=True):
            unknown = name in self._data_dependent
            self._output_shapes[name] = (-1,) * result.ndim if unknown else result.shape
            if name in engine._on_host:
                require(name in self._addresses, "infer_shapes writes an output that is not bound")
                self._array(name, result.shape)[...] = result
        self._inferred = self._inputs_now()
        return []

    def get_tensor_shape(self, name):
        require(self._inferred == self._inputs_now(), "infer_shapes comes first")
        return real.Dims(self._output_shapes[name])

    def get_max_output_size(self, name):
        return math.prod(self._output_shapes[name]) * self._dtype(name).itemsize + _OVERRUN

    def execute_async_v3(self, stream_handle):
        require(self._entered.acquire(blocking=False), "one context serves one thread at a time")
        try:
            return self._engine._runtime._succeeds("enqueue") and self._enqueue(stream_handle)
        finally:
            self._entered.release()

    def _enqueue(self, stream):
        gpu, state = self._gpu, self._state
        require(self.active_optimization_profile >= 0, "the context has no profile")
        aliases, addresses = self._engine._aliases, self._addresses
        for output, source in aliases.items():
            require(addresses[output] == addresses[source], f"{output} must be bound over {source}")
        gpu.calls[f"enqueue with {self._kernels} kernels"] += 1
        require(self._scratch, "there is no scratch memory")
        require(
            self._scratch[1] >= self._engine._scratch_for(self._shapes.values()),
            "the scratch is too small",
        )
        require(self._config is None or self._config(), "the runtime config was dropped")
        require(self._inferred == self._inputs_now(), "the inputs changed since infer_shapes")
        bound = [a for name, a in self._addresses.items() if name not in self._data_dependent]
        needed = len(self._engine._described) - len(self._data_dependent)
        # Inputs that hold something may share their memory, since they are only read.
        filled = (name for name, shape in self._shapes.items() if all(shape))
        read = [self._addresses[name] for name in filled]
        shared = len(read) - len(set(read))
        require(
            len(set(bound)) == needed - shared - len(aliases),
            "each tensor needs an address of its own",
        )
        others = [w for key, s in list(gpu.streams.items()) if key != stream for w in s.pending[:]]
        require(all(self._scratch[0] not in w.uses for w in others), "two streams share scratch")
        if gpu.streams[stream].captured is not None:
            require(not self._config, "RTX is set to capture by itself")
            require(not self._data_dependent, "a data-dependent shape cannot be captured")
            require(self._finished == state, "run once and synchronize before a capture")
            if self._known.get("uncapturable"):
                return self._fail("It needs the CPU in mid-run.")
        if self._data_dependent:
            gpu.drain(stream)
            return self._compute(state, self._inferred)
        inferred = self._inferred
        work = Work(lambda: self._compute(state, inferred), (*bound, self._scratch[0]))
        gpu.submit(stream, work)
        return True

    def _compute(self, state, inferred):
        engine = self._engine
        require(state == self._state, "the context changed under pending work, or under a graph")
        require(inferred == self._inputs_now(), "a shape tensor changed before the synchronize")
        self._gpu.bytes_at(*self._scratch)[:] = POISON
        feed = {name: self._array(name, shape).copy() for name, shape in self._shapes.items()}
        results = self._gpu.compute(self._known, feed, engine._run, self._kernels)
        for name, result in zip(engine._outputs, results, strict=True):
            if name in engine._on_host:
                continue
            if name in self._data_dependent:
                allocator = self._allocators[name]
                size = result.nbytes + _OVERRUN
                self._addresses[name] = allocator.reallocate_output_async(name, 0, size, 256, 0)
                if not self._addresses[name]:
                    return self._fail("The allocator returned null.")
                allocator.notify_shape(name, real.Dims(result.shape))
            else:
                require(result.shape == self._output_shapes[name], f"{name} changed its shape")
                if self._addresses[name] in self._gpu.from_driver and name not in engine._aliases:
                    self._bytes(name, self.get_max_output_size(name))[:] = POISON
            self._array(name, result.shape)[...] = result
        self._finished = state
        return True

    def _inputs_now(self):
        return dict(self._shapes), {name: values.tolist() for name, values in self._sizes().items()}

    def _sizes(self):
        on_host = (name for name in self._shapes if name in self._engine._on_host)
        return {name: self._array(name, self._shapes[name]).copy() for name in on_host}

    def _dtype(self, name):
        return np.dtype(real.nptype(self._engine.get_tensor_dtype(name)))

    def _bytes(self, name, size):
        return self._gpu.bytes_at(self._addresses[name], size, name in self._engine._on_host)

    def _array(self, name, shape):
        dtype = self._dtype(name)
        return self._bytes(name, math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)


def _within(seen, points):
    low, _, high = points
    return len(seen) == len(low) and all(
        a <= n <= b for a, n, b in zip(low, seen, high, strict=True)
    )
