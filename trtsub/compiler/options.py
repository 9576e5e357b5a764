"""The options of `compile` and `explain`, checked and put into one spelling."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from trtsub.backends import BACKENDS
from trtsub.backends.protocol import BuildSettings
from trtsub.checks.tolerances import Metric, read_metric, read_tolerance
from trtsub.compiler.gates import Gates, read_share
from trtsub.compiler.plugins import all_plugins, instances, plugin_names
from trtsub.compiler.profile_options import ProfileOptions, read_profiles
from trtsub.converters import Converter
from trtsub.errors import OptionError, choose, suggestion
from trtsub.partition.partitioner import ORDERS
from trtsub.precision import MixedPrecisionLists
from trtsub.precision.calibration import read_observer, read_scales, scales_destination
from trtsub.precision.options import PrecisionOptions
from trtsub.settings import (
    cache_folder,
    library_paths,
    many,
    positive_number,
    precision_parts,
    size_in_bytes,
    whole_number,
    words,
    yes_or_no,
)
from trtsub.tellers import Teller
from trtsub.tellers.rules import RULES

OFFLOADS = ("profitable", "all")
PRECISIONS = ("fp32", "tf32", "fp16", "bf16", "int8", "fp8", "int8+fp16", "fp8+fp16")
_SYNONYMS = {
    "float": "fp32",
    "float32": "fp32",
    "float16": "fp16",
    "half": "fp16",
    "bfloat16": "bf16",
    "float8": "fp8",
}
# The options that mean nothing at other precisions.
_ONLY_FOR = {
    **dict.fromkeys(("white_ops", "black_ops"), ("fp16", "bf16")),
    **dict.fromkeys(("weight_only", "observer", "scales", "save_scales"), ("int8", "fp8")),
}


@dataclass(frozen=True)
class Options(PrecisionOptions, Gates):
    backend: str = "auto"
    device: int = 0
    dims: Mapping[str, Any] | None = None
    shapes: Mapping[str, Any] | None = None
    shape_values: Mapping[str, Any] | None = None
    samples: Any = None
    profiles: Mapping[str, ProfileOptions] | None = None
    target: tuple[str, ...] = ()
    workspace: int | None = None
    optimization_level: int | None = None
    build_timeout: float = 1800
    order: str = "dependency"
    offload: str = "profitable"
    cpu_ops: tuple[str, ...] = ()
    cpu_nodes: tuple[str, ...] = ()
    skip_quant: tuple[str, ...] = ()
    check: bool = True
    metric: Metric | None = None
    tellers: tuple[Teller, ...] = ()
    converters: tuple[Converter, ...] = ()
    op_libraries: tuple[str, ...] = ()
    plugin_libraries: tuple[str, ...] = ()
    save_scales: Path | None = None
    cache_dir: Path | None = None
    # Whether the user named one. If not, a model in fp16 stays so. It is no option.
    has_precision: bool = False

    def __post_init__(self) -> None:
        for name, precisions in _ONLY_FOR.items():
            if getattr(self, name) and not {*precisions} & {*precision_parts(self.precision)}:
                raise OptionError(f"{name} needs the precision {' or '.join(precisions)}.")
        MixedPrecisionLists(self.white_ops, self.black_ops)

    @staticmethod
    def read(given: Mapping[str, Any]) -> "Options":
        checked = {name: read_option(name, value) for name, value in given.items()}
        read = {name: value for name, value in checked.items() if given[name] is not None}
        if "metric" in read:
            read.setdefault("tolerance", {})
        tellers, converters = all_plugins(read.pop("plugin", ()))
        read["tellers"] = (*read.get("tellers", ()), *tellers)
        read["converters"] = (*read.get("converters", ()), *converters)
        read["cache_dir"] = cache_folder(given.get("cache_dir"))
        return Options(**read, has_precision="precision" in read)

    @property
    def has_samples(self) -> bool:
        profiles = (self.profiles or {}).values()
        return self.samples is not None or any(each.samples is not None for each in profiles)

    @property
    def build_settings(self) -> BuildSettings:
        return BuildSettings(
            device=self.device,
            target=self.target,
            workspace=self.workspace,
            optimization_level=self.optimization_level,
            precision=self.precision,
            plugin_libraries=self.plugin_libraries,
            cache_dir=self.cache_dir,
        )


NAMES = (*(each.name for each in fields(Options) if each.name != "has_precision"), "plugin")


def read_option(name: str, value: Any) -> Any:
    if name not in NAMES:
        raise OptionError(
            f"Unknown option '{name}'.{suggestion(name, NAMES)} "
            f"The options are: {', '.join(NAMES)}."
        )
    return _READERS[name](name, value) if name in _READERS and value is not None else value


def _precision(option: str, value: Any) -> str:
    parts = (_SYNONYMS.get(word, word) for word in re.findall(r"[^\s+,]+", str(value).lower()))
    spelled = "+".join(sorted(parts, key=lambda part: part.endswith("16")))
    return choose(option, spelled if spelled in PRECISIONS else value, PRECISIONS)


def _globs(option: str, value: Any) -> tuple[str, ...]:
    return tuple(filter(None, (part.strip() for e in many(value) for part in str(e).split(","))))


def _targets(option: str, value: Any) -> tuple[str, ...]:
    """8.9, 89, sm_89 and SM89 are all "sm89"."""
    plain = (re.sub(r"^(?:sm)?_?(\d+)\.?(\d)$", r"sm\1\2", w.lower()) for w in words(option, value))
    return tuple(dict.fromkeys(plain))


_READERS: dict[str, Any] = {
    "backend": lambda name, value: choose(name, value, ("auto", *BACKENDS)),
    "device": lambda name, value: whole_number(name, value, least=0),
    "profiles": read_profiles,
    "target": _targets,
    "workspace": size_in_bytes,
    "optimization_level": lambda name, value: whole_number(name, value, least=0, most=5),
    "build_timeout": positive_number,
    "rules": lambda name, value: choose(name, value, RULES),
    "order": lambda name, value: choose(name, value, ORDERS),
    "offload": lambda name, value: choose(name, value, OFFLOADS),
    "require_full": yes_or_no,
    "min_offload": read_share,
    "max_engines": lambda name, value: whole_number(name, value, least=0),
    "min_lowered": read_share,
    "check": yes_or_no,
    "cpu_ops": words,
    "cpu_nodes": _globs,
    "skip_quant": _globs,
    "tellers": lambda name, value: instances(name, value, Teller),
    "converters": lambda name, value: instances(name, value, Converter),
    "plugin": lambda _, value: plugin_names(value),
    "op_libraries": library_paths,
    "plugin_libraries": library_paths,
    "precision": _precision,
    "tolerance": read_tolerance,
    "metric": read_metric,
    "fp32_nodes": _globs,
    "fp32_tensors": _globs,
    "white_ops": words,
    "black_ops": words,
    "weight_only": yes_or_no,
    "observer": read_observer,
    "scales": read_scales,
    "save_scales": scales_destination,
}
