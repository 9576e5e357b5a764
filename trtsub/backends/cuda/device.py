"""The little of CUDA that the runtime needs. Addresses and streams are integers."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from trtsub.backends.failures import cuda_error_numbers
from trtsub.backends.runtime_protocol import NoDevice
from trtsub.errors import EngineError

if TYPE_CHECKING:
    import numpy as np

    Bytes = np.ndarray[Any, np.dtype[np.uint8]]

# The stream that PyTorch, CuPy and pycuda work in, unless they are told another.
DEFAULT_STREAM = 1
RESTART = "CUDA does not recover from this: restart the process to use the GPU again"
# The errors that CUDA documents as lasting. pycuda and TensorRT pass on only their words.
_STICKY = (
    "illegal memory access",
    "illegal instruction",
    "misaligned address",
    "unspecified launch failure",
    "launch timed out",
    "device-side assert",
    "hardware stack error",
    "invalid program counter",
    "global/shared address space",
    "peer GPU memory over nvlink",
    "tensor memory not completely freed",
    "MPS client has been terminated",
    "external entity outside of CUDA",
)
# The same errors, by the numbers that TensorRT's fused regions give.
_STICKY_NUMBERS = frozenset({226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911})


class Device(Protocol):
    """Use it inside `with`, which gives the thread its own context back at the end.

    Every failure is an EngineError. Copies wait in their stream.
    """

    name: str
    ordinal: int
    # As in "sm89".
    capability: str

    def __enter__(self) -> None: ...

    def __exit__(self, *error: object) -> None: ...

    def allocate(self, size: int) -> int: ...

    def free(self, address: int) -> None: ...

    def allocate_pinned(self, size: int) -> "Bytes": ...

    def free_pinned(self, memory: "Bytes") -> None: ...

    def create_stream(self) -> int: ...

    def destroy_stream(self, stream: int) -> None: ...

    def upload(self, address: int, pinned: "Bytes", stream: int) -> None: ...

    def download(self, pinned: "Bytes", address: int, stream: int) -> None: ...

    def copy(self, target: int, source: int, size: int, stream: int) -> None: ...

    def synchronize(self, stream: int) -> None: ...

    def synchronize_foreign(self, stream: int | None) -> None:
        """Another library's stream, or with None all. 1 and 2 are CUDA's two default streams."""

    def synchronize_callers_work(self) -> None:
        """Waits for the default stream of the thread's own context. Call it outside `with`."""

    def capture(self, stream: int, enqueue: Callable[[], bool]) -> "CudaGraph | None":
        """Records what `enqueue` starts, without running it. None if that cannot be done."""


class CudaGraph(Protocol):
    def launch(self, stream: int) -> None: ...

    def destroy(self) -> None: ...


def description_of(device: Device) -> str:
    return f"{device.name} ({device.capability})"


def cuda_failure(message: str) -> EngineError:
    if any(words in message for words in _STICKY) or _STICKY_NUMBERS & cuda_error_numbers(message):
        return EngineError(f"{message.rstrip('.')}. {RESTART}.")
    return EngineError(message)


def check_ordinal(ordinal: int, count: int) -> None:
    if count == 0:
        raise NoDevice("no NVIDIA GPU was found")
    if not 0 <= ordinal < count:
        raise EngineError(f"There is no GPU {ordinal}: this machine has {count}, counted from 0.")
