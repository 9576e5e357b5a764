"""The TensorRT module, with the one logger that a process may have."""

import ctypes
import importlib
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

from trtsub.backends.cuda.device import cuda_failure
from trtsub.backends.cuda.hosts import for_cuda_12
from trtsub.backends.tensorrt.kernels import LOGGED
from trtsub.errors import EngineError

# The warnings that tell why a build failed, or that its engine is unusable.
INCONSISTENT_PROFILE = "not self-consistent"
DEVICE_TOO_FULL = "Device memory is insufficient"
TACTIC_TOO_LARGE = "due to insufficient memory"
_OLD_DRIVER = "driver version is insufficient"
# Logged beside every real error on a machine without a GPU.
_NOISE = (_OLD_DRIVER, "Unable to determine GPU memory")


@dataclass(frozen=True)
class Library:
    trt: Any
    logger: Any
    errors: deque[str]
    # The first warning that holds each of the phrases above, by that phrase.
    warnings: dict[str, str]
    # What it has logged of the engines that it built.
    engine_facts: deque[str]

    @property
    def is_rtx(self) -> bool:
        return hasattr(self.trt, "ComputeCapability")

    def complaint(self) -> str:
        """What TensorRT logged since this was last asked."""
        logged = []
        try:
            while True:
                logged.append(" ".join(self.errors.popleft().split()))
        except IndexError:
            real = [line for line in logged if not any(noise in line for noise in _NOISE)]
        return " ".join(dict.fromkeys(real or logged)) or "TensorRT gave no reason."

    def check(self, result: Any, action: str) -> Any:
        """TensorRT reports most failures as None or False, with the reason in its log."""
        if result is None or result is False:
            raise cuda_failure(f"TensorRT failed to {action}: {self.complaint()}")
        return result

    def create(self, name: str) -> Any:
        """A Runtime or a Builder. The bindings raise TypeError when TensorRT gives them none."""
        try:
            return getattr(self.trt, name)(self.logger)
        except TypeError:
            # pycuda, or cuda-bindings 12, opens a GPU whose driver is too old for this TensorRT.
            if any(_OLD_DRIVER in line for line in self.errors.copy()):
                self.errors.append(f"It needs a newer NVIDIA driver. {for_cuda_12()}")
            return self.check(None, f"start its {name}")

    def load_plugins(self, paths: Iterable[str]) -> None:
        for path in paths:
            try:
                # Older plugins register themselves as they load. Newer ones wait to be asked.
                library = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
            except OSError as error:
                raise EngineError(f"Cannot load the plugin library '{path}': {error}") from error
            if hasattr(library, "setLoggerFinder"):
                self.trt.get_plugin_registry().load_library(path)


@cache
def load_library(module: str) -> Library:
    try:
        return wrap_library(importlib.import_module(module))
    except (ImportError, OSError) as error:
        raise EngineError(f"{module} is installed, but does not load: {error}") from error


def wrap_library(trt: Any) -> Library:
    errors: deque[str] = deque(maxlen=32)
    warnings: dict[str, str] = {}
    engine_facts: deque[str] = deque()

    class Logger(trt.ILogger):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                errors.append(message)
            elif message.startswith(LOGGED):
                engine_facts.append(message)
            elif int(severity) == int(trt.ILogger.Severity.WARNING):
                phrases = INCONSISTENT_PROFILE, DEVICE_TOO_FULL, TACTIC_TOO_LARGE
                for phrase in filter(message.__contains__, phrases):
                    warnings.setdefault(phrase, message)

    logger = Logger()
    if hasattr(trt, "init_libnvinfer_plugins"):
        # Standard TensorRT implements a few ONNX ops, such as RoiAlign, in its own plugins.
        trt.init_libnvinfer_plugins(logger, "")
    return Library(trt, logger, errors, warnings, engine_facts)
