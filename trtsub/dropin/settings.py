"""Parts a session's options into those of `compile`, those of `load`, and its own."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession

from trtsub.backends import BACKENDS
from trtsub.errors import OptionError, choose
from trtsub.options import refuse_unknown
from trtsub.options.machine import MachineOptions
from trtsub.options.readers import cache_folder, path_of, yes_or_no
from trtsub.runtime.loading import LoadOptions
from trtsub.store import Store

_OWN = {"bundles", "record", "require_bundles", "wait"}
_OF_LOAD, _OF_BOTH = LoadOptions.model_fields.keys(), MachineOptions.model_fields.keys()
OF_ONNX_RUNTIME = {"disabled_optimizers", "enable_fallback", "read_config_from_model"}
RANGES = "dims", "profiles", "samples", "shapes"


def unusable_options(given: Mapping[str, Any], others: Mapping[str, Any]) -> list[str]:
    """The keywords that ONNX Runtime would ignore, and that are no valid options of trtsub."""
    own = {*inspect.signature(InferenceSession).parameters, *OF_ONNX_RUNTIME}
    rest = {name: value for name, value in given.items() if name not in own}

    def is_valid(options: Mapping[str, Any]) -> bool:
        try:
            # Samples may be a generator, which must be left for the session.
            Settings.read({k: v for k, v in {**others, **options}.items() if k != "samples"})
        except OptionError:
            return False
        return True

    return [] if not rest or is_valid(rest) else [n for n in rest if not is_valid({n: rest[n]})]


@dataclass(frozen=True)
class Settings:
    of_compile: Mapping[str, Any]
    of_load: Mapping[str, Any]
    wait: bool
    record: Path | None
    bundles: Path | None
    require_bundles: bool

    @staticmethod
    def read(options: Mapping[str, Any], of_providers: Mapping[str, Any] = {}) -> "Settings":
        """`options` win over those that come from the caller's providers."""
        given = {k: v for k, v in options.items() if v is not None and k not in OF_ONNX_RUNTIME}
        has_ranges = not given.keys().isdisjoint(set(RANGES) - {"samples"})
        given = {k: v for k, v in of_providers.items() if not (has_ranges and k in RANGES)} | given
        record, bundles = (
            path_of(name, given[name]).absolute() if name in given else None
            for name in ("record", "bundles")
        )
        if bundles and not bundles.is_dir():
            raise OptionError(f"bundles names '{bundles}', which is no folder.")
        if record and record.exists() and not record.is_dir():
            raise OptionError(f"record names '{record}', which is a file. Name a folder.")
        of_load = {k: v for k, v in given.items() if k in _OF_LOAD}
        of_compile = {k: v for k, v in given.items() if k in _OF_BOTH or k not in _OF_LOAD | _OWN}
        run = LoadOptions.read(of_load)
        # These are made absolute, since the program may change its working folder.
        paths = {
            "cache_dir": run.cache_dir or False,
            "op_libraries": run.op_libraries,
            "plugin_libraries": run.plugin_libraries,
        }
        for options_of in of_load, of_compile:
            options_of |= {name: each for name, each in paths.items() if name in given}
        of_compile["backend"] = choose("backend", given.get("backend", "auto"), ("auto", *BACKENDS))
        if of_compile.keys() - _OF_BOTH - {"backend"}:
            # Late, since the compiler takes a second to import. A typo must not wait for a compile.
            from trtsub.checks.compare.metrics import ImportedMetric
            from trtsub.compiler.options import Options
            from trtsub.shapes.ranges.samples import each_feed

            refuse_unknown(given, [*Options.model_fields, *_OF_LOAD - _OF_BOTH, *sorted(_OWN)])
            read = Options.for_compile(of_compile)
            if "plugin" in of_compile:
                of_compile["plugin"] = read.plugin
            if isinstance(read.metric, ImportedMetric):
                of_compile["metric"] = str(read.metric)
            if "samples" in of_compile:
                of_compile["samples"] = list(each_feed(of_compile["samples"]))
        wait, required = (yes_or_no(n, given.get(n, False)) for n in ("wait", "require_bundles"))
        return Settings(of_compile, of_load, wait, record, bundles, required)

    def as_options(self) -> dict[str, Any]:
        """The same settings for each later session, though the folder or the samples change."""
        return {**self.of_load, **self.of_compile, **{name: getattr(self, name) for name in _OWN}}

    @property
    def weighs_speed(self) -> bool:
        """Whether engines that are slower than ONNX Runtime are set aside."""
        return str(self.of_compile.get("offload", "")).strip().lower() != "all"

    @property
    def has_ranges(self) -> bool:
        return any(name in self.of_compile for name in RANGES)

    @property
    def store(self) -> Store | None:
        folder = cache_folder(self.of_compile.get("cache_dir"))
        return Store(folder) if folder else None

    @cached_property
    def load_options(self) -> LoadOptions:
        return LoadOptions.read(self.of_load)

    @property
    def fallback(self) -> str:
        return self.load_options.fallback

    @property
    def gpu(self) -> tuple[str, int]:
        """The driver, and the device."""
        return self.load_options.driver, self.load_options.device
