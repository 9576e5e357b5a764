"""What a backend tells of itself, and what the compiler asks of it to build plans."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from operator import le
from pathlib import Path
from typing import Any, Protocol

from trtsub.backends.failures import FailureKind
from trtsub.backends.runtime_protocol import RunSettings, Runtime, Specialization
from trtsub.options.precision import NumberFormat, Precision

# The min, opt and max of a shape, or of a shape tensor's values.
Points = tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]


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
