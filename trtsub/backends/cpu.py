"""Opens ONNX Runtime sessions, the same way for the compiler and the runtime."""

import mmap
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

_FATAL_ONLY = 4
# A serialized node's op_type, for the ops with bodies. The runtime does not import onnx.
_CONTROL_FLOW = re.compile(rb"\x22(\x02If|\x04Loop|\x04Scan)")


@dataclass(frozen=True)
class Cpu:
    threads: int = 0
    op_libraries: tuple[str, ...] = ()
    optimize: bool = True
    spin: bool = True

    def open(
        self,
        model: bytes,
        weights: Path | Mapping[str, mmap.mmap] | None = None,
        providers: Sequence[str] = ("CPUExecutionProvider",),
    ) -> Any:
        """`weights` is the folder of the model's external data, or those files' contents."""
        # A bundle that is all engines never needs it.
        import onnxruntime as ort

        # `trtsub.install` replaces the name in the package.
        from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession

        options = ort.SessionOptions()
        # Failures are raised. Logging them as well would print each one twice.
        options.log_severity_level = _FATAL_ONLY
        options.intra_op_num_threads = self.threads
        if not self.optimize:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.add_session_config_entry("session.disable_prepacking", "1")
        # It would merge two roundings into one, which changes the result.
        options.add_session_config_entry("session.disable_double_qdq_remover", "1")
        # An idle pool that spins takes the cores from the instruction that runs next.
        options.add_session_config_entry("session.force_spinning_stop", str(int(not self.spin)))
        for library in self.op_libraries:
            options.register_custom_ops_library(library)
        if isinstance(weights, Path):
            options.add_session_config_entry(
                "session.model_external_initializers_file_folder_path", str(weights)
            )
        elif weights:
            options.add_external_initializers_from_files_in_memory(
                list(weights), list(weights.values()), [len(data) for data in weights.values()]
            )
        # In ONNX Runtime 1.32 this pass aborts the process, if it moves a quantizer to a tensor
        # that the body of an If, a Loop or a Scan reads.
        disabled = ["QDQPropagationTransformer"] if _CONTROL_FLOW.search(model) else []
        try:
            return InferenceSession(
                model, options, list(providers), enable_fallback=False, disabled_optimizers=disabled
            )
        except Exception:
            if not self.optimize:
                raise
        # Its optimizer fails on some valid parts of a model: in 1.30, on one that ends with a
        # Squeeze of an int8 DequantizeLinear.
        return replace(self, optimize=False).open(model, weights, providers)


def complaint(error: Exception) -> str:
    """ONNX Runtime's message on one line, without its status prefix."""
    text = " ".join(str(error).split())
    return text.split(" : ", 3)[-1] if text.startswith("[ONNXRuntimeError]") else text
