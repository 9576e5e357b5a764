"""The drop-in session's IOBinding: ONNX Runtime's own, which also remembers what it was given."""

import weakref
from collections.abc import Sequence
from typing import Any

from onnxruntime.capi import onnxruntime_inference_collection as onnxruntime

from trtsub.runtime import binding


class IOBinding(onnxruntime.IOBinding):  # type: ignore[misc]
    """Host memory is bound in ONNX Runtime too, so its checks, errors and outputs are the same.

    GPU memory is bound only in `for_engines`, since the caller's session may have no GPU provider.
    """

    def __new__(cls, session: Any) -> Any:
        """After `install`, this class is also called for a session that is not trtsub's."""
        is_ours = hasattr(session, "_trtsub")
        return super().__new__(cls) if is_ours else onnxruntime.IOBinding(session)

    def __init__(self, session: Any) -> None:
        super().__init__(session)
        self._owner, tensors = weakref.ref(session), session._trtsub.device_tensors
        self.for_engines = binding.IOBinding(
            binding.BindingDevice(tensors.synchronize, tensors.download, tensors.write)
        )
        # Each output, and whether it still needs memory.
        self._outputs: dict[str, bool] = {}
        # The inputs, and then the outputs, that only one of the two bindings holds.
        self._on_gpu: tuple[set[str], set[str]] = set(), set()
        self._not_for_engines: tuple[set[str], set[str]] = set(), set()

    @property
    def has_gpu_memory(self) -> bool:
        return any(self._on_gpu)

    @property
    def suits_engines(self) -> bool:
        return not any(self._not_for_engines)

    def is_for(self, session: Any) -> bool:
        return self._owner() is session

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self._bind("bind_cpu_input", "cpu", name, arr_on_cpu)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        memory = device_type, device_id, element_type, shape, buffer_ptr
        self._bind("bind_input", device_type, name, *memory)

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        self._bind("bind_ortvalue_input", ortvalue.device_name(), name, ortvalue)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        memory = device_type, device_id, element_type, shape, buffer_ptr
        self._bind("bind_output", device_type, name, *memory)
        self._outputs[name] = buffer_ptr is None

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        self._bind("bind_ortvalue_output", ortvalue.device_name(), name, ortvalue)
        self._outputs[name] = False

    def clear_binding_inputs(self) -> None:
        super().clear_binding_inputs()
        self.for_engines.clear_binding_inputs()
        for names in self._on_gpu[0], self._not_for_engines[0]:
            names.clear()

    def clear_binding_outputs(self) -> None:
        super().clear_binding_outputs()
        self.for_engines.clear_binding_outputs()
        for names in self._on_gpu[1], self._not_for_engines[1], self._outputs:
            names.clear()

    def synchronize_inputs(self) -> None:
        self.for_engines.synchronize_inputs()

    def get_outputs(self) -> Any:
        return self._holder_of_outputs().get_outputs()

    def get_outputs_as_ortvaluevector(self) -> Any:
        return self._holder_of_outputs().get_outputs_as_ortvaluevector()

    def copy_outputs_to_cpu(self) -> Any:
        return self._holder_of_outputs().copy_outputs_to_cpu()

    def keep_new_outputs(self, by_onnx_runtime: bool) -> None:
        """As in ONNX Runtime, the memory that a run gave an output is written by later runs too."""
        if any(self._outputs.values()) and self.suits_engines:
            values = super().get_outputs() if by_onnx_runtime else self.for_engines.get_outputs()
            for (name, is_new), value in zip(list(self._outputs.items()), values, strict=True):
                if is_new:
                    self.bind_ortvalue_output(name, value)

    def _holder_of_outputs(self) -> Any:
        return self.for_engines if self._on_gpu[1] else super()

    def _bind(self, method: str, device_type: str, name: str, *given: Any) -> None:
        is_output = method.endswith("output")
        on_gpu, not_for_engines = self._on_gpu[is_output], self._not_for_engines[is_output]
        is_on_gpu = device_type in ("cuda", "gpu")
        if not is_on_gpu:
            getattr(super(), method)(name, *given)
        on_gpu.add(name) if is_on_gpu else on_gpu.discard(name)
        try:
            getattr(self.for_engines, method)(name, *given)
            not_for_engines.discard(name)
        except Exception:
            if is_on_gpu:
                raise
            # It is a sequence or a string, or lies on another kind of device.
            not_for_engines.add(name)
