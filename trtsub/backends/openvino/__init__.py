"""OpenVINO, whose engines run on an ordinary CPU."""

from dataclasses import dataclass
from importlib.util import find_spec

from trtsub.backends.protocol import BackendBuilder, BuildSettings, Costs, Limits
from trtsub.backends.runtime_protocol import RunSettings, Runtime, Specialization
from trtsub.errors import EngineError

# Its CPU device computes in 32 bits, so uint32 and uint64 would lose half their range.
_BOUNDARY = frozenset({"bool", "float16", "float32", "int8", "int32", "int64", "uint8"})


@dataclass(frozen=True)
class OpenVino:
    name = "openvino"
    provider = "OpenVINOExecutionProvider"
    uses_gpu = False
    how_to_install = "Install trtsub's `openvino` extra."
    specializations: tuple[Specialization, ...] = ("lazy",)
    # That gives it several streams.
    other_ways_to_load = ({"threads": 1, "concurrency": 2},)
    limits = Limits(
        dtypes=_BOUNDARY | {"bfloat16", "int4", "uint4"},
        boundary_dtypes=_BOUNDARY,
        max_rank=8,
        max_spatial_dims=3,
        fp32_only={"float16": frozenset({"DequantizeLinear", "QuantizeLinear"})},
    )
    costs = Costs(
        speedup=1.2,
        peak_speedup=1.2,
        launch_seconds=30e-6,
        transfer_bytes_per_second=20e9,
        asynchronous=False,
    )

    def installed(self) -> bool:
        return find_spec("openvino") is not None

    def builder(self, settings: BuildSettings) -> BackendBuilder:
        from trtsub.backends.openvino.builder import OpenVinoBuilder

        return OpenVinoBuilder(settings)

    def runtime(self, settings: RunSettings) -> Runtime:
        from trtsub.backends.openvino.runtime import OpenVinoRuntime

        if not self.installed():
            raise EngineError(f"The bundle's engines need OpenVINO. {self.how_to_install}")
        return OpenVinoRuntime(settings)


OPENVINO = OpenVino()
