"""A loaded plan, which all lanes share."""

import hashlib
import threading
from dataclasses import dataclass
from typing import Any

import numpy as np

from trtsub.backends.tensorrt.library import Library
from trtsub.store import Store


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


class Engine:
    def __init__(self, library: Library, handle: Any, cuda_graphs: bool) -> None:
        self.library = library
        self.profiles: int = handle.num_optimization_profiles
        self.scratch_size: int = handle.device_memory_size_v2
        self._handle = handle
        names = [handle.get_tensor_name(index) for index in range(handle.num_io_tensors)]
        self.bindings = {name: self._describe(name) for name in names}
        trt = library.trt
        self._strategy = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        # A context does not keep its configuration alive, nor that its cache.
        self._config = self._kernels = None
        self._saved_at: tuple[Store, str] | None = None
        self._saved_size = 0
        self._creating = threading.Lock()
        if library.is_rtx:
            self._config = config = library.check(handle.create_runtime_config(), "configure")
            config.set_execution_context_allocation_strategy(self._strategy)
            if cuda_graphs:
                config.cuda_graph_strategy = trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE

    def use_kernel_cache(self, store: Store, plan: bytes, gpu: str) -> None:
        """RTX compiles its kernels as a context is created, which takes seconds."""
        config: Any = self._config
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
        with self._creating:
            context = self._handle.create_execution_context(self._config or self._strategy)
        self.library.check(context, "create a context")
        if profile:
            try:
                context.set_optimization_profile_async(profile, stream)
            except RuntimeError:
                self.library.check(None, f"select profile {profile}")
        # Plans are built with the detail that lists their kernels, which would slow each enqueue.
        context.nvtx_verbosity = self.library.trt.ProfilingVerbosity.LAYER_NAMES_ONLY
        return context

    def save_kernels(self) -> None:
        """If RTX has compiled more of them."""
        with self._creating:
            found = None if self._kernels is None else self._kernels.serialize()
            if self._saved_at and found is not None and found.nbytes != self._saved_size:
                store, key = self._saved_at
                store.write(key, bytes(found))
                store.trim()
                self._saved_size = found.nbytes

    def close(self) -> None:
        self.save_kernels()
        self._config = self._kernels = None
        self._handle = None

    def _describe(self, name: str) -> Binding:
        trt, handle = self.library.trt, self._handle
        return Binding(
            name=name,
            dtype=np.dtype(trt.nptype(handle.get_tensor_dtype(name))),
            is_input=handle.get_tensor_mode(name) == trt.TensorIOMode.INPUT,
            shape=tuple(handle.get_tensor_shape(name)),
            on_host=handle.get_tensor_location(name) == trt.TensorLocation.HOST
            or handle.is_shape_inference_io(name),
        )
