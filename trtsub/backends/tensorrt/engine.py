"""A loaded plan, which all lanes share."""

import hashlib
import logging
import threading
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trtsub.backends.failures import is_short_of_memory
from trtsub.backends.runtime_protocol import RunSettings
from trtsub.backends.tensorrt.library import Library
from trtsub.errors import EngineError
from trtsub.store import Store

_log = logging.getLogger("trtsub")


@dataclass(frozen=True)
class Binding:
    name: str
    dtype: np.dtype[Any]
    is_input: bool
    # With -1 for each size that is not fixed.
    shape: tuple[int, ...]
    # TensorRT reads or writes it on the host, because its values are sizes.
    on_host: bool

    @property
    def dynamic(self) -> bool:
        return -1 in self.shape


@dataclass
class _Copy:
    """The plan, deserialized once."""

    handle: Any
    # RTX's runtime configuration, which a context does not keep alive.
    config: Any
    profiles_in_use: set[int] = field(default_factory=set)


class Engine:
    def __init__(self, library: Library, runtime: Any, plan: bytes, settings: RunSettings) -> None:
        self.library, self._runtime, self._settings = library, runtime, settings
        self._strategy = library.trt.ExecutionContextAllocationStrategy.USER_MANAGED
        # RTX's compiled kernels, which a configuration does not keep alive.
        self._kernels: Any = None
        self._saved_at: tuple[Store, str] | None = None
        self._saved_size = 0
        self._creating = threading.Lock()
        self._copies = [self._deserialize(plan)]
        # Until TensorRT refuses it, contexts share a profile, and so one copy of the weights.
        self.shares_profiles = True
        handle = self._copies[0].handle
        self.profiles: int = handle.num_optimization_profiles
        self.scratch_size: int = handle.device_memory_size_v2
        names = [handle.get_tensor_name(index) for index in range(handle.num_io_tensors)]
        self.bindings = {name: self._describe(handle, name) for name in names}
        # For each output that the engine writes over an input, such as a KV cache: that input.
        # The versions of TensorRT that lack this call have no such layer.
        aliased = getattr(handle, "get_aliased_input_tensor", lambda name: None)
        outputs = (name for name in names if not self.bindings[name].is_input)
        self.aliases: dict[str, str] = {name: found for name in outputs if (found := aliased(name))}

    def use_kernel_cache(self, store: Store, plan: bytes, gpu: str) -> None:
        """RTX compiles its kernels as a context is created, which takes seconds."""
        config = self._copies[0].config
        key = Store.key("kernels", hashlib.sha256(plan).hexdigest(), gpu)
        kernels = config.create_runtime_cache()
        if kernels is None:
            return
        if saved := store.read(key):
            # A cache from another driver is rejected, and this one stays empty.
            self._saved_size = len(saved) if kernels.deserialize(saved) else 0
        if config.set_runtime_cache(kernels):
            self._kernels, self._saved_at = kernels, (store, key)

    def create_context(self, profile: int, stream: int) -> Any:
        """TensorRT 10 lets contexts share a profile. For 11 and RTX, NVIDIA does not promise it."""
        with self._creating:
            copy = next((e for e in self._copies if profile not in e.profiles_in_use), None)
            if copy is not None:
                return self._context_of(copy, profile, stream)
            if self.shares_profiles:
                try:
                    return self._context_of(self._copies[0], profile, stream)
                except EngineError as error:
                    if is_short_of_memory(str(error)):
                        raise
            plan = self.library.check(self._copies[0].handle.serialize(), "copy the engine")
            context = self._context_of(copy := self._deserialize(plan), profile, stream)
            self._copies.append(copy)
            if self.shares_profiles:
                self.shares_profiles = False
                _log.warning(
                    "TensorRT refuses a second context on one profile, so each context holds its "
                    "own copy of the engine's weights. A lower concurrency needs fewer."
                )
            return context

    def save_kernels(self) -> None:
        """Saves the kernel cache, if RTX has compiled more kernels since the last time."""
        with self._creating:
            found = None if self._kernels is None else self._kernels.serialize()
            if self._saved_at and found is not None and found.nbytes != self._saved_size:
                store, key = self._saved_at
                store.write(key, bytes(found))
                store.trim()
                self._saved_size = found.nbytes

    def close(self) -> None:
        self.save_kernels()
        for copy in self._copies:
            copy.config = None
        self._kernels = None
        self._copies, self._runtime = [], None

    def _deserialize(self, plan: Any) -> _Copy:
        trt, check = self.library.trt, self.library.check
        handle = check(self._runtime.deserialize_cuda_engine(plan), "load the plan")
        if not self.library.is_rtx:
            return _Copy(handle, None)
        config = check(handle.create_runtime_config(), "configure")
        config.set_execution_context_allocation_strategy(self._strategy)
        config.dynamic_shapes_kernel_specialization_strategy = getattr(
            trt.DynamicShapesKernelSpecializationStrategy, self._settings.specialization.upper()
        )
        if self._settings.cuda_graphs:
            config.cuda_graph_strategy = trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
        if self._kernels is not None:
            config.set_runtime_cache(self._kernels)
        return _Copy(handle, config)

    def _context_of(self, copy: _Copy, profile: int, stream: int) -> Any:
        context = copy.handle.create_execution_context(copy.config or self._strategy)
        self.library.check(context, "create a context")
        # A new context is on profile 0, or on none if TensorRT keeps that one for another.
        if context.active_optimization_profile != profile:
            try:
                is_selected = context.set_optimization_profile_async(profile, stream)
            except RuntimeError:
                is_selected = False
            self.library.check(is_selected is not False, f"select profile {profile}")
        copy.profiles_in_use.add(profile)
        # Plans are built with the detail that lists their kernels, which would slow each enqueue.
        context.nvtx_verbosity = self.library.trt.ProfilingVerbosity.LAYER_NAMES_ONLY
        return context

    def _describe(self, handle: Any, name: str) -> Binding:
        trt = self.library.trt
        return Binding(
            name=name,
            dtype=np.dtype(trt.nptype(handle.get_tensor_dtype(name))),
            is_input=handle.get_tensor_mode(name) == trt.TensorIOMode.INPUT,
            shape=tuple(handle.get_tensor_shape(name)),
            on_host=handle.get_tensor_location(name) == trt.TensorLocation.HOST
            or handle.is_shape_inference_io(name),
        )
