"""Compiles ONNX models into TensorRT engines plus CPU segments, and runs them."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from trtsub.errors import (
    BundleError,
    CompileError,
    EngineError,
    Error,
    FallbackWarning,
    ModelError,
    OptionError,
    RequestError,
)

if TYPE_CHECKING:
    from trtsub.checks.findings import Verification
    from trtsub.checks.verification import verify
    from trtsub.compiler.build.rebuild import rebuild
    from trtsub.compiler.converter_check import check_converter
    from trtsub.compiler.pipeline import compile, explain
    from trtsub.compiler.quantize import quantize
    from trtsub.converters import Converter
    from trtsub.dropin.installing import install
    from trtsub.dropin.session import InferenceSession
    from trtsub.profiling.profile import Profile
    from trtsub.profiling.profiler import profile
    from trtsub.report import Report
    from trtsub.runtime.loading import load
    from trtsub.runtime.session import Session
    from trtsub.tellers import Teller, Verdict

# ONNX Runtime 1.32 reports each session to Microsoft, unless this is set before it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Imported on first use, so that a service that only runs bundles never loads the compiler.
_HOMES = {
    "Converter": "converters",
    "InferenceSession": "dropin.session",
    "Profile": "profiling.profile",
    "Report": "report",
    "Session": "runtime.session",
    "Teller": "tellers",
    "Verdict": "tellers",
    "Verification": "checks.findings",
    "check_converter": "compiler.converter_check",
    "compile": "compiler.pipeline",
    "explain": "compiler.pipeline",
    "install": "dropin.installing",
    "load": "runtime.loading",
    "profile": "profiling.profiler",
    "quantize": "compiler.quantize",
    "rebuild": "compiler.build.rebuild",
    "verify": "checks.verification",
}

__all__ = [
    "BundleError",
    "CompileError",
    "Converter",
    "EngineError",
    "Error",
    "FallbackWarning",
    "InferenceSession",
    "ModelError",
    "OptionError",
    "Profile",
    "Report",
    "RequestError",
    "Session",
    "Teller",
    "Verdict",
    "Verification",
    "check_converter",
    "compile",
    "explain",
    "install",
    "load",
    "profile",
    "quantize",
    "rebuild",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'trtsub' has no attribute {name!r}")
    return getattr(import_module(f"trtsub.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
