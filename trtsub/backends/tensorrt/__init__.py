"""Standard TensorRT and TensorRT-RTX, which share all their code."""

from dataclasses import dataclass
from importlib.util import find_spec

from trtsub.backends.cuda.hosts import how_to_get_rtx, how_to_get_standard
from trtsub.backends.protocol import BackendBuilder, BuildSettings, Costs, Limits
from trtsub.backends.runtime_protocol import RunSettings, Runtime, Specialization
from trtsub.errors import EngineError

_BOUNDARY = frozenset({"bool", "float16", "float32", "int8", "int32", "int64", "uint8"})


@dataclass(frozen=True)
class TensorRT:
    name: str
    module: str
    provider: str
    how_to_install: str
    specializations: tuple[Specialization, ...]
    uses_gpu = True
    other_ways_to_load = ({"cuda_graphs": True},)
    limits = Limits(
        dtypes=_BOUNDARY | {"bfloat16", "float4_e2m1fn", "float8_e4m3fn", "int4"},
        boundary_dtypes=_BOUNDARY,
        max_rank=8,
        max_spatial_dims=3,
        fp32_only={"bfloat16": frozenset({"ConvTranspose"})},
    )
    costs = Costs(
        speedup=20,
        peak_speedup=200,
        launch_seconds=40e-6,
        transfer_bytes_per_second=6e9,
        asynchronous=True,
    )

    def installed(self) -> bool:
        return find_spec(self.module) is not None

    def builder(self, settings: BuildSettings) -> BackendBuilder:
        from trtsub.backends.tensorrt.builder import TensorRTBuilder
        from trtsub.backends.tensorrt.library import load_library

        return TensorRTBuilder(self.name, load_library(self.module), settings)

    def runtime(self, settings: RunSettings) -> Runtime:
        from trtsub.backends.cuda.drivers import open_device
        from trtsub.backends.tensorrt.library import load_library
        from trtsub.backends.tensorrt.runtime import TensorRTRuntime

        device = open_device(settings.driver, settings.device)
        if not self.installed():
            raise EngineError(f"{self.name} is not installed. {self.how_to_install}")
        return TensorRTRuntime(load_library(self.module), device, settings)


STANDARD = TensorRT(
    "tensorrt",
    "tensorrt",
    "TensorrtExecutionProvider",
    how_to_get_standard(),
    ("lazy",),
)
RTX = TensorRT(
    "tensorrt-rtx",
    "tensorrt_rtx",
    "NvTensorRTRTXExecutionProvider",
    how_to_get_rtx(),
    # General kernels serve a new shape until its own have been compiled.
    ("none", "eager"),
)
