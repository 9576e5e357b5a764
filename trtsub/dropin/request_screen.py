"""Finds the requests that ONNX Runtime must answer, since engines could not do as it does."""

from typing import Any

import numpy as np
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession, OrtValue

from trtsub.backends.cuda.device_arrays import ForeignTensor
from trtsub.dropin.kept_requests import Request
from trtsub.runtime.binding import DeviceValue, tensor_of

# The causes, as `stats()` has them.
OTHER_INTERFACE, PROFILING, RUN_OPTIONS = "other_interface", "profiling", "run_options"
# The types that pass between an OrtValue and NumPy.
_PLAIN = {"tensor(float)": "float32", "tensor(double)": "float64"} | {
    f"tensor({name})": name
    for name in ("bool", "float16", *(f"{s}int{n}" for s in ("", "u") for n in (8, 16, 32, 64)))
}


class RequestScreen:
    def __init__(self, session: InferenceSession, options: Any) -> None:
        # Not a subclass's methods, which may need what its own constructor has yet to set.
        inputs, outputs = (
            InferenceSession.get_inputs(session),
            InferenceSession.get_outputs(session),
        )
        self._types = {each.name: each.type for each in inputs}
        self.is_plain = all(each.type in _PLAIN for each in (*inputs, *outputs))
        # ONNX Runtime gives an unknown rank as a scalar's.
        self.dynamic_inputs = {e.name for e in inputs if not {*map(type, e.shape)} <= {int}}
        # A profile has only the runs of ONNX Runtime's own kernels.
        self.is_profiling = bool(options and options.enable_profiling)
        # Run options do not tell whether they hold a LoRA adapter, which overrides such inputs.
        self._may_have_adapters = bool(InferenceSession.get_overridable_initializers(session))
        self._shapes = {each.name: each.shape for each in inputs} if options else {}
        # For each input, the latest shape that had the sizes which ONNX Runtime insists on.
        self._accepted: dict[str, tuple[int, ...]] = {}

    def feed_for_engines(self, given: object, run_options: Any) -> tuple[Request, str]:
        """The request with its tensors as arrays, and why engines must not answer it, if so."""
        if not isinstance(given, dict):
            return {}, OTHER_INTERFACE
        feed: Request = given
        for name, value in given.items():
            if type(value) is not np.ndarray and type(value) is not ForeignTensor:
                try:
                    feed = {**feed, name: (value := self._as_array(name, value))}
                except Exception:
                    return {}, OTHER_INTERFACE
            if name in self._shapes and not self._has_the_fixed_sizes(name, value):
                return {}, OTHER_INTERFACE
        if run_options is not None and (
            self._may_have_adapters or getattr(run_options, "terminate", True)
        ):
            return feed, RUN_OPTIONS
        return feed, PROFILING if self.is_profiling else ""

    def _as_array(self, name: str, value: Any) -> Any:
        """Raises for what ONNX Runtime may not take, such as another library's tensor."""
        declared = self._types.get(name, "")
        if isinstance(value, OrtValue | DeviceValue):
            return tensor_of(name, value) if value.device_name() == "cuda" else value.numpy()
        if isinstance(value, list) and declared in _PLAIN:
            return np.array(value, _PLAIN[declared])
        if isinstance(value, np.ndarray) or not declared.startswith("tensor("):
            return value
        raise TypeError(name)

    def _has_the_fixed_sizes(self, name: str, value: Any) -> bool:
        """Session options may fix a dimension that the model, and so its engines, leave free."""
        shape = getattr(value, "shape", ())
        if self._accepted.get(name) != shape:
            pairs = zip(self._shapes[name], shape, strict=False)
            if any(type(fixed) is int and fixed != size for fixed, size in pairs):
                return False
            self._accepted[name] = shape
        return True
