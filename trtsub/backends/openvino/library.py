"""Imports OpenVINO without its telemetry."""

import importlib
import sys
import threading
from typing import Any

from trtsub.backends.openvino.forks import settle_before_forks
from trtsub.errors import EngineError

# The model conversion tool. `import openvino` imports it if it can, and it reports that to Intel.
_TOOL = "openvino.tools.ovc"
# Left to itself, it takes bf16 where the CPU has it, and quantizes some activations and caches.
# A plan does not remember these, so they are given again when it is loaded.
AS_WRITTEN = {
    "INFERENCE_PRECISION_HINT": "f32",
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
    "KV_CACHE_PRECISION": "f32",
}
_importing = threading.Lock()


def load_openvino() -> Any:
    with _importing:
        settle_before_forks()
        if "openvino" in sys.modules:
            return importlib.import_module("openvino")
        sys.modules[_TOOL] = None  # type: ignore[assignment]
        try:
            module = importlib.import_module("openvino")
        except (ImportError, OSError) as error:
            raise EngineError(f"openvino does not load: {error}") from error
        finally:
            del sys.modules[_TOOL]
        vars(module).setdefault("__getattr__", _tool_on_demand)
        return module


def _tool_on_demand(name: str) -> Any:
    """The caller's own code may still want `openvino.convert_model`."""
    if name != "convert_model":
        raise AttributeError(f"module 'openvino' has no attribute {name!r}")
    return importlib.import_module(_TOOL).convert_model


def tidy(error: Exception) -> str:
    """OpenVINO's message, without the places in its own source."""
    lines = (line.strip() for line in str(error).splitlines())
    text = " ".join(line for line in lines if line and not (" src/" in line and line.endswith(":")))
    return (text or str(error))[:400].rstrip(".")
