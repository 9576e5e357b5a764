"""Memory for the outputs whose size TensorRT learns only as the engine runs."""

from collections.abc import Mapping
from typing import Any

from trtsub.backends.cuda.buffers import Buffer
from trtsub.errors import EngineError


def output_allocator(trt: Any, buffers: Mapping[str, Buffer]) -> Any:
    class Allocator(trt.IOutputAllocator):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.IOutputAllocator.__init__(self)
            self.addresses: dict[str, int] = {}
            self.shapes: dict[str, tuple[int, ...]] = {}
            self._error: EngineError | None = None

        def reallocate_output_async(
            self, name: str, memory: int, size: int, alignment: int, stream: int
        ) -> int:
            # TensorRT would print an exception and swallow it.
            try:
                self.addresses[name] = buffers[name].on_device(size)
            except EngineError as error:
                self._error, self.addresses[name] = error, 0
            return self.addresses[name]

        def notify_shape(self, name: str, shape: Any) -> None:
            self.shapes[name] = tuple(shape)

        def raise_any_error(self) -> None:
            error, self._error = self._error, None
            if error is not None:
                raise error

    return Allocator()
