"""Parts a session's options into those of `compile` and those of `load`."""

import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any

import onnxruntime
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession

from trtsub.backends import BACKENDS
from trtsub.errors import choose
from trtsub.runtime.loading import load, read_load_options
from trtsub.settings import cache_folder, library_paths, yes_or_no
from trtsub.store import Store

_OF_LOAD = inspect.signature(load).parameters.keys() - {"bundle"}
_OF_BOTH = {"cache_dir", "device", "op_libraries", "plugin_libraries"}
OF_ONNX_RUNTIME = {"disabled_optimizers", "enable_fallback", "read_config_from_model"}
_RANGES = "dims", "profiles", "samples", "shapes"


def unknown_options(names: Iterable[str]) -> list[str]:
    own = inspect.signature(InferenceSession).parameters
    rest = [n for n in names if n not in {*own, *_OF_LOAD, *OF_ONNX_RUNTIME, "backend", "wait"}]
    if not rest:
        return []
    from trtsub.compiler.options import Options

    return [name for name in rest if name not in {each.name for each in fields(Options)}]


@dataclass(frozen=True)
class Settings:
    of_compile: Mapping[str, Any]
    of_load: Mapping[str, Any]
    wait: bool

    @staticmethod
    def read(options: Mapping[str, Any], wait: bool, threads: int) -> "Settings":
        given = {k: v for k, v in options.items() if v is not None and k not in OF_ONNX_RUNTIME}
        of_load = {"threads": threads} | {k: v for k, v in given.items() if k in _OF_LOAD}
        of_compile = {k: v for k, v in given.items() if k in _OF_BOTH or k not in _OF_LOAD}
        read_load_options(**of_load)
        of_compile["backend"] = choose("backend", given.get("backend", "auto"), ("auto", *BACKENDS))
        if of_compile.keys() - _OF_BOTH - {"backend"}:
            # Late, since the compiler takes a second to import. A typo must not wait for a compile.
            from trtsub.compiler.options import Options
            from trtsub.shapes.samples import each_feed

            Options.read({"samples": ()} | of_compile)
            if "samples" in of_compile:
                of_compile["samples"] = list(each_feed(of_compile["samples"]))
        return Settings(of_compile, of_load, yes_or_no("wait", wait))

    @property
    def has_ranges(self) -> bool:
        return any(name in self.of_compile for name in _RANGES)

    @property
    def store(self) -> Store | None:
        folder = cache_folder(self.of_compile.get("cache_dir"))
        return Store(folder) if folder else None

    @property
    def gpu(self) -> tuple[str, int]:
        """The driver, and the device."""
        _, settings, _ = read_load_options(**self.of_load)
        return settings.driver, settings.device

    def with_libraries(self, sess_options: Any) -> Any:
        for path in library_paths("op_libraries", self.of_load.get("op_libraries")):
            sess_options = sess_options or onnxruntime.SessionOptions()
            sess_options.register_custom_ops_library(path)
        return sess_options
