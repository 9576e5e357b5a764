"""Parts the caller's providers into those that ONNX Runtime keeps, and options for the engines."""

import warnings
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnxruntime
from onnxruntime.capi.onnxruntime_inference_collection import check_and_normalize_provider_args

from trtsub.backends import BACKENDS
from trtsub.errors import OptionError, listing, printable

_REPLACED = {each.provider for each in BACKENDS.values() if each.uses_gpu}
CUDA = "CUDAExecutionProvider"
# The standard provider's names start with "trt_", and TensorRT-RTX's with "nv_".
_NUMBERS = {
    "device_id": "device",
    "max_workspace_size": "workspace",
    "builder_optimization_level": "optimization_level",
}
_CACHE_PATHS = "engine_cache_path", "runtime_cache_path"
_PRECISIONS = "int8_enable", "fp16_enable", "bf16_enable"
_PROFILES = "profile_min_shapes", "profile_opt_shapes", "profile_max_shapes"
# trtsub does both without being asked.
_IMPLIED = "engine_cache_enable", "multi_profile_enable"
_STREAM = "user_compute_stream"
# The CUDA provider has the same options.
_SHARED = "device_id", _STREAM, f"has_{_STREAM}"
_READ = {*_SHARED, *_NUMBERS, *_CACHE_PATHS, *_PRECISIONS, *_PROFILES, *_IMPLIED}


@dataclass(frozen=True)
class Providers:
    # The `providers` and `provider_options` for ONNX Runtime's own session.
    kept: tuple[Any, Any]
    # The TensorRT provider's options, without their prefix.
    tensorrt: Mapping[str, str]
    has_gpu: bool

    @staticmethod
    def read(providers: Any, provider_options: Any) -> "Providers":
        try:
            # ONNX Runtime's own session warns of those that are not available.
            asked = [each[0] if isinstance(each, tuple) else each for each in providers or ()]
            names, options = check_and_normalize_provider_args(providers, provider_options, asked)
        except (TypeError, ValueError):
            # It has its own way with these too: it says so, and goes on with the CPU.
            return Providers((providers, provider_options), {}, has_gpu=False)
        kept = {n: each for n, each in zip(names, options, strict=True) if n not in _REPLACED}
        given = next((e for n, e in zip(names, options, strict=True) if n in _REPLACED), None)
        # A captured graph reads fixed buffers, and a replayed request comes in others.
        kept.get(CUDA, {}).pop("enable_cuda_graph", None)
        tensorrt = {_without_prefix(name): each for name, each in (given or {}).items()}
        if unread := [name for name in given or () if _without_prefix(name) not in _READ]:
            message = f"trtsub ignores these options of the TensorRT provider: {listing(unread)}."
            warnings.warn(printable(message), stacklevel=3)
        device = {k: v for k, v in (kept.get(CUDA, {}) | tensorrt).items() if k in _SHARED}
        # A service that named only TensorRT was on the GPU, and must stay there.
        if given is not None and CUDA in onnxruntime.get_available_providers():
            kept = kept if CUDA in kept else {CUDA: device} | kept
        # None leaves the choice to ONNX Runtime and the session options.
        has_gpu = given is not None or CUDA in kept
        return Providers((list(kept.items()) or None, None), tensorrt | device, has_gpu)

    @property
    def user_stream(self) -> int | None:
        """ONNX Runtime uses a stream that is given, whatever has_user_compute_stream says."""
        return _number(_STREAM, self.tensorrt.get(_STREAM) or "0") or None

    def as_options(self, dynamic_inputs: Collection[str]) -> dict[str, Any]:
        """The providers' options, translated into those of `compile`."""
        given = {name: each for name, each in self.tensorrt.items() if each}
        options: dict[str, Any] = {
            option: _number(name, given[name]) for name, option in _NUMBERS.items() if name in given
        }
        if path := next(filter(None, map(given.get, _CACHE_PATHS)), None):
            options["cache_dir"] = path
        int8, fp16, bf16 = (given.get(name, "").lower() in ("1", "true") for name in _PRECISIONS)
        if int8 or fp16 or bf16:
            options["precision"] = "int8" + "+fp16" * fp16 if int8 else "fp16" if fp16 else "bf16"
        if options.get("workspace") == 0:
            # To the provider, that means no limit.
            del options["workspace"]
        profiles = _profiles([given.get(name, "") for name in _PROFILES], dynamic_inputs)
        if len(profiles) > 1:
            return options | {"profiles": {str(n): {"shapes": e} for n, e in enumerate(profiles)}}
        return options | ({"shapes": profiles[0]} if profiles else {})


def _without_prefix(name: str) -> str:
    return name.removeprefix("trt_").removeprefix("nv_")


def _number(name: str, text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise OptionError(f"The provider's {name} has '{text}' where a number is due.") from None


def _profiles(texts: Sequence[str], inputs: Collection[str]) -> list[dict[str, Any]]:
    """From the min, opt and max shapes. An input that is named again starts another profile."""
    shapes: dict[str, list[list[tuple[int, ...]]]] = defaultdict(lambda: [[], [], []])
    for point, text in enumerate(texts):
        for name, _, sizes in (each.strip().rpartition(":") for each in text.split(",")):
            # The provider also wants the shapes at its own cuts, which trtsub derives.
            if name in inputs:
                shape = (_number(_PROFILES[point], size) for size in sizes.lower().split("x"))
                shapes[name][point].append(tuple(shape))
    counts = {len(each) for points in shapes.values() for each in points}
    if len(counts) > 1:
        raise OptionError(
            "The provider's min, opt and max profile shapes must name each input equally often."
        )
    return [
        {name: tuple(each[number] for each in points) for name, points in shapes.items()}
        for number in range(max(counts, default=0))
    ]
