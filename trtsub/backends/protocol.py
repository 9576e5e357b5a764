"""What the compiler and the runtime ask of a backend."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from operator import le
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

from trtsub.backends.failures import FailureKind
from trtsub.errors import EngineError, RequestError
from trtsub.options.precision import NumberFormat, Precision
from trtsub.values import Array, Value

# The min, opt and max of a shape, or of a shape tensor's values.
Points = tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]
# When kernels are compiled for a request's own shape: in the background while general kernels
# serve, before the request runs, or never. Only TensorRT-RTX compiles kernels as it runs.
Specialization = Literal["lazy", "eager", "none"]


def within(seen: Sequence[int], points: Points) -> bool:
    low, _, high = points
    return len(seen) == len(low) and all(map(le, low, seen)) and all(map(le, seen, high))


@dataclass(frozen=True)
class Limits:
    """What a backend is known to refuse, before its parser is asked."""

    dtypes: frozenset[str]
    # The types that may enter and leave an engine.
    boundary_dtypes: frozenset[str]
    max_rank: int
    max_spatial_dims: int
    # For float16 and bfloat16, the ops that cannot run in that type.
    fp32_only: Mapping[str, frozenset[str]] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class Costs:
    """Round figures for estimating whether an engine pays, relative to ONNX Runtime on a CPU."""

    speedup: float
    # For a product that is large enough to keep the whole device busy.
    peak_speedup: float
    launch_seconds: float
    transfer_bytes_per_second: float
    # Whether the CPU is free while an engine runs.
    asynchronous: bool


@dataclass(frozen=True)
class BuildSettings:
    target: tuple[str, ...] = ()
    workspace: int | None = None
    optimization_level: int | None = None
    precision: Precision = Precision.FP32
    plugin_libraries: tuple[str, ...] = ()
    # Where the builder may keep measurements from one compile to the next.
    cache_dir: Path | None = None
    device: int = 0

    @property
    def for_running(self) -> "RunSettings":
        """How a compile runs the plans that it has built: as `load` does by default."""
        return RunSettings(self.device, plugin_libraries=self.plugin_libraries)


@dataclass(frozen=True)
class Identity:
    """Everything about a builder that decides what its plans can run on."""

    backend: str
    version: str
    target: tuple[str, ...]
    # The TensorRT release whose ops it has, for rules that depend on one.
    generation: int
    runs_here: bool
    # The formats that this target takes, but cannot compute in.
    emulated: tuple[NumberFormat, ...] = ()
    # What the user can do if not even a trivial engine works on this device.
    remedy: str = ""
    # The kind of GPU that this machine has, in the words of `Runtime.description`.
    card: str | None = None


@dataclass(frozen=True)
class OptimizationProfile:
    shapes: Mapping[str, Points]
    values: Mapping[str, Points]


@dataclass(frozen=True)
class Job:
    model: bytes
    # The folder of the model's external data.
    folder: Path
    shapes: Mapping[str, Points]
    values: Mapping[str, Points]
    # Where to write the plan. With none, the model is only parsed.
    plan: Path | None = None
    # If the user named some: those of the plan, in order. `shapes` and `values` span them.
    profiles: Sequence[OptimizationProfile] = ()
    # False if the accuracy guard has found the precision tf32 too coarse.
    allows_tf32: bool = True
    # The outputs that become the engine's own state, each with the input that it extends.
    states: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Kernel:
    name: str
    # "attention", "gemm" or "convolution", or else the backend's own word.
    kind: str
    # That of its operands. None if it has no real numbers.
    precision: str | None
    nodes: tuple[str, ...]


@dataclass(frozen=True)
class Kernels:
    """What a plan launches for its first profile, in order."""

    launches: tuple[Kernel, ...]
    scratch_bytes: int
    later_profiles: tuple["Kernels", ...] = ()

    @property
    def in_fused_attention(self) -> set[str]:
        """The nodes that are in such a kernel in every profile."""
        own = {name for each in self.launches if each.kind == "attention" for name in each.nodes}
        return own.intersection(*(each.in_fused_attention for each in self.later_profiles))


@dataclass(frozen=True)
class Outcome:
    """`failure` is empty on success. `refused` gives the parser's reason for each node it names."""

    failure: str = ""
    kind: FailureKind = FailureKind.REFUSED
    parsed: bool = True
    refused: dict[str, str] = field(default_factory=dict)
    # The inputs whose values decide shapes.
    shape_inputs: tuple[str, ...] = ()
    # For a build, where the backend tells.
    kernels: Kernels | None = None
    # The type and the rank that the parser gave each output, where the backend tells.
    outputs: dict[str, tuple[str, int]] = field(default_factory=dict)

    @property
    def may_pass(self) -> bool:
        """Whether the same job might succeed another time, so that this must not be cached."""
        return self.kind in (FailureKind.FAULT, FailureKind.TIMED_OUT, FailureKind.OUT_OF_MEMORY)


class BackendBuilder(Protocol):
    """The backend's own parser and builder. It lives in the worker process."""

    def identity(self) -> Identity: ...

    def supports(self, op: str) -> bool: ...

    def attempt(self, job: Job) -> Outcome: ...

    def is_device_idle(self) -> bool:
        """Whether the device's memory is known to be mostly free, so that waiting frees none."""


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


class HostLane:
    """All of a Lane but `runner`, for engines that work on host memory and finish in `launch`."""

    def to_host(self, value: Value) -> Value:
        return value

    def take(self, name: str, foreign: Value) -> Value:
        raise RequestError(f"'{name}' is to be on the GPU, which this session does not use.")

    def give(self, name: str, value: Value) -> Value:
        return self.take(name, value)

    def admit(self, name: str, value: Value) -> Value:
        return self.take(name, value)

    def store(self, size: int) -> None:
        """A NumPy array needs no buffer to be kept in."""

    def put(self, name: str, value: Value, output_buffer: Any) -> Value:
        return self.take(name, value) if output_buffer else value

    def expect(self, on_host: Collection[str], output_buffers: Mapping[str, Any]) -> None:
        """Every output is on the host."""

    def is_on_host(self, value: Value) -> bool:
        return True

    def synchronize(self) -> None:
        """There is no device to wait for."""

    def wait(self) -> None:
        """Nothing is ever under way."""

    def close(self) -> None:
        """Python frees what it holds."""

    def __enter__(self) -> None:
        """There is no device to select."""

    def __exit__(self, *error: object) -> None:
        """There is no device to leave."""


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


class Backend(Protocol):
    """Describes a backend. Its library is loaded only by `builder` and `runtime`."""

    @property
    def name(self) -> str: ...

    @property
    def provider(self) -> str:
        """The name of ONNX Runtime's execution provider for this backend."""

    @property
    def uses_gpu(self) -> bool: ...

    @property
    def limits(self) -> Limits: ...

    @property
    def costs(self) -> Costs: ...

    @property
    def specializations(self) -> tuple[Specialization, ...]:
        """One for each set of kernels that may serve a request. A check must run them all."""

    @property
    def other_ways_to_load(self) -> Sequence[Mapping[str, Any]]:
        """Changes to RunSettings under which its plans run by another path."""

    @property
    def how_to_install(self) -> str: ...

    def installed(self) -> bool: ...

    def builder(self, settings: BuildSettings) -> BackendBuilder: ...

    def runtime(self, settings: RunSettings) -> Runtime: ...
