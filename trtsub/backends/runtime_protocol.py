"""What the runtime asks of a backend, to run its plans."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

from trtsub.errors import EngineError
from trtsub.values import Array, Value

# When kernels are compiled for a request's own shape: in the background while general kernels
# serve, before the request runs, or never. Only TensorRT-RTX compiles kernels as it runs.
Specialization = Literal["lazy", "eager", "none"]


@dataclass(frozen=True)
class Wiring:
    """How an instruction uses its engine."""

    inputs: tuple[str, ...]
    # The dtype of each output.
    outputs: Mapping[str, str]
    # The outputs that a later instruction reads on the host, and those that outlive their program.
    for_host: frozenset[str]
    for_caller: frozenset[str]
    # A decoder's caches, as outputs with their inputs, and the inputs that are held beside them.
    # The fields above leave these out.
    caches: Mapping[str, str] = field(default_factory=dict)
    held: tuple[str, ...] = ()
    capacity: int = 0


class Runner(Protocol):
    """Runs one engine, in three phases so that a profiler can tell them apart.

    Each value is a NumPy array, or something that `Lane.to_host` turns into one.
    """

    def send(self, inputs: Sequence[Value], profile: int) -> None: ...

    def launch(self) -> None: ...

    def collect(self) -> list[Value]: ...


class CacheRow(NamedTuple):
    """One sequence's caches: the first `length` tokens of a row of a memory."""

    memory: Any
    row: int
    length: int
    # Whether nothing lies behind them that the next token will not overwrite.
    is_clean: bool
    # Whether the next token may be written there, since no other sequence shares the memory.
    may_extend: bool


class JoinedCaches(NamedTuple):
    memory: Any
    # For each row of `memory`, which of the sequences it has.
    order: Sequence[int]
    # For each sequence, a memory of just its row, which sees what is written to the whole.
    rows: Sequence[Any]
    # Whether a run can extend one of those by itself.
    are_separable: bool


class CacheRunner(Runner, Protocol):
    """Runs an engine that extends a decoder's caches in place.

    A `memory` has all the caches of one sequence, each [batch, heads, capacity, depth]. Any lane's
    runner may use it, and it is given back when nothing refers to it.
    """

    def new_memory(self, caches: Sequence[Value]) -> Any: ...

    def copied(self, memory: Any, rows: Sequence[int], length: int | None) -> Any:
        """New memory with these rows of the batch: whole, or only up to that length."""

    def joined(self, rows: Sequence[CacheRow], most: int) -> JoinedCaches:
        """One memory with these rows. It copies only those that do not lie side by side already.

        `most` is the engine's largest batch. Without a capacity, the rows end together, so the
        shorter ones start with zeros.
        """

    def read(self, memory: Any, position: int, length: int) -> Array:
        """One of the caches, in the engine's own type."""

    def output(self, memory: Any, position: int, length: int, dtype: str) -> Value:
        """The same in the model's type. It stays on the device, unless the host is to get it."""

    def use(self, memory: Any, held: Sequence[Array]) -> None:
        """For the next launch. A held array never changes, so it needs to be sent only once."""


class Lane(Protocol):
    """What one request at a time needs for itself: a stream, buffers and contexts."""

    def runner(self, engine: Any, wiring: Wiring) -> Runner: ...

    def to_host(self, value: Value) -> Value: ...

    def take(self, name: str, foreign: Value) -> Value:
        """A caller's device tensor, as a value that runners and `to_host` accept."""

    def give(self, name: str, value: Value) -> Value:
        """A value, as a device tensor that belongs to the caller."""

    def store(self, size: int) -> Any:
        """A buffer that keeps a value from one run to the next. It starts at that size."""

    def put(self, name: str, value: Value, output_buffer: Any) -> Value:
        """A value, as it is in a store or in a caller's device tensor."""

    def expect(self, on_host: Collection[str], output_buffers: Mapping[str, Any]) -> None:
        """Starts a request, with the outputs to download and those to write to a buffer."""

    def is_on_host(self, value: Value) -> bool: ...

    def wait(self) -> None:
        """Returns when all the work that was started has finished."""

    def close(self) -> None: ...

    def __enter__(self) -> None:
        """Makes the device usable from this thread."""

    def __exit__(self, *error: object) -> None: ...


@dataclass(frozen=True)
class RunSettings:
    device: int = 0
    driver: str = "cuda-bindings"
    threads: int = 0
    concurrency: int = 1
    cuda_graphs: bool = False
    specialization: Specialization = "lazy"
    plugin_libraries: tuple[str, ...] = ()
    cache_dir: Path | None = None


class Runtime(Protocol):
    """Runs plans on one device. Each of its failures is an EngineError."""

    @property
    def description(self) -> str: ...

    def load(self, plan: bytes) -> Any: ...

    def lane(self) -> Lane: ...

    def admit(self, name: str, value: Value) -> Value:
        """Another library's device tensor, for `Lane.take`. It needs the caller's own thread."""

    def store(self, size: int) -> Any:
        """As `Lane.store`, but any lane may use this one."""

    def synchronize(self) -> None:
        """Waits for all the work on the device, the caller's too."""

    def bare(self, plan: bytes, feed: Mapping[str, Value]) -> Callable[[], Any]:
        """Runs the plan on this feed as a user would by hand, for `bench` to compare with."""

    def close(self) -> None: ...


class DeviceFault(EngineError):
    """Work that had been started went wrong, so no result of this request can be trusted."""


class UnsafeValues(EngineError):
    """The engine would not be exact for this request's values. Nothing has failed."""


class NoDevice(Exception):
    """This machine has nothing to run the backend's engines on."""
