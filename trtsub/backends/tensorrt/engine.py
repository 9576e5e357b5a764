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
    dynamic: bool
    # TensorRT reads or writes it on the host, because its values are sizes.
    on_host: bool


class Engine:
    def __init__(self, library: Library, handle: Any) -> None:
        self.library = library
        self.scratch_size: int = handle.device_memory_size_v2
        self._handle = handle
        names = [handle.get_tensor_name(index) for index in range(handle.num_io_tensors)]
        self.bindings = {name: self._describe(name) for name in names}
        trt = library.trt
        self._strategy = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        # A context does not keep its configuration alive, nor that its cache.
        self._config = self._kernels = None
        self._saved_at: tuple[Store, str] | None = None
        self._creating = threading.Lock()
        if library.is_rtx:
            self._config = config = library.check(handle.create_runtime_config(), "configure")
            config.set_execution_context_allocation_strategy(self._strategy)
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
            kernels.deserialize(saved)
        if config.set_runtime_cache(kernels):
            self._kernels, self._saved_at = kernels, (store, key)

    def create_context(self, scratch: int, size: int) -> Any:
        with self._creating:
            context = self._handle.create_execution_context(self._config or self._strategy)
        self.library.check(context, "create a context").set_device_memory(scratch, size)
        # Plans are built with the detail that lists their kernels, which would slow each enqueue.
        context.nvtx_verbosity = self.library.trt.ProfilingVerbosity.LAYER_NAMES_ONLY
        return context

    def close(self) -> None:
        if self._saved_at and self._kernels is not None:
            store, key = self._saved_at
            if (kernels := self._kernels.serialize()) is not None:
                store.write(key, bytes(kernels))
                store.trim()
        self._config = self._kernels = None
        self._handle = None

    def _describe(self, name: str) -> Binding:
        trt, handle = self.library.trt, self._handle
        return Binding(
            name=name,
            dtype=np.dtype(trt.nptype(handle.get_tensor_dtype(name))),
            is_input=handle.get_tensor_mode(name) == trt.TensorIOMode.INPUT,
            dynamic=-1 in tuple(handle.get_tensor_shape(name)),
            on_host=handle.get_tensor_location(name) == trt.TensorLocation.HOST
            or handle.is_shape_inference_io(name),
        )
