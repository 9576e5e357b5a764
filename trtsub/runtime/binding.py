"""ONNX Runtime's IOBinding, for memory on the host and on the GPU."""

import copy
import ctypes
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from trtsub.backends.cuda.device_arrays import DeviceArray, ForeignTensor, check_fit
from trtsub.backends.cuda.dlpack import View
from trtsub.errors import RequestError, choose
from trtsub.runtime.dispatch import Results, Wanted
from trtsub.values import Feed, Value

# By their numbers in onnx.TensorProto, which the runtime does not import.
_ONNX_TYPES = dict(
    enumerate(
        "float32 uint8 int8 uint16 int16 int32 int64 object bool float16 float64 uint32 uint64 "  # noqa: SIM905
        "complex64 complex128 bfloat16".split(),
        start=1,
    )
)


@dataclass(frozen=True)
class BindingDevice:
    """What a binding needs of its session."""

    synchronize: Callable[[], None]
    download: Callable[[Any], Any]
    # Copies an array, or a tensor on the GPU, into the first tensor.
    write: Callable[[ForeignTensor, Value], None]


class IOBinding:
    """Made by `Session.io_binding`. Bound memory is read and written when a request runs."""

    def __init__(self, device: BindingDevice) -> None:
        self._device = device
        self.inputs: Feed = {}
        # The caller's memory, or else "cpu" or "cuda" for trtsub to allocate there.
        self._outputs: dict[str, Any] = {}
        self._results: dict[str, Any] | None = None
        # The outputs that are bound as OrtValues.
        self._values: dict[str, Any] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self.inputs[name] = arr_on_cpu

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        self.inputs[name] = _memory(name, device_type, device_id, element_type, shape, buffer_ptr)

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        self.inputs[name] = tensor_of(name, ortvalue)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        self._values.pop(name, None)
        if buffer_ptr is None:
            self._outputs[name] = _kind(device_type)
        elif element_type is None or shape is None:
            raise RequestError(f"Output '{name}' has a buffer, so it needs element_type and shape.")
        else:
            where = device_type, device_id
            self._outputs[name] = _memory(name, *where, element_type, shape, buffer_ptr)

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        self._outputs[name], self._values[name] = tensor_of(name, ortvalue), ortvalue

    def clear_binding_inputs(self) -> None:
        self.inputs = {}

    def clear_binding_outputs(self) -> None:
        self._outputs, self._values, self._results = {}, {}, None

    def synchronize_inputs(self) -> None:
        if any(type(each) is ForeignTensor for each in self.inputs.values()):
            self._device.synchronize()

    def synchronize_outputs(self) -> None:
        """Does nothing, since the outputs are finished when the request returns."""

    def get_outputs(self) -> list[Any]:
        """OrtValues. One on the GPU is trtsub's own, with the same methods."""
        return [self._as_value(name, each) for name, each in self._finished().items()]

    get_outputs_as_ortvaluevector = get_outputs

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [
            self._device.download(each) if type(each) is ForeignTensor else copy.deepcopy(each)
            for each in self._finished().values()
        ]

    def _as_value(self, name: str, result: Value) -> Any:
        from onnxruntime import OrtValue

        if type(result) is ForeignTensor:
            return DeviceValue(result, self._device)
        if not isinstance(result, np.ndarray) or result.dtype.hasobject:
            raise RequestError(f"Output '{name}' is no tensor of numbers. Use copy_outputs_to_cpu.")
        if result is not self._outputs.get(name):
            return as_ort_value(result)
        # The memory is the caller's.
        return self._values.get(name) or OrtValue.ortvalue_from_numpy(result)

    def _finished(self) -> dict[str, Any]:
        if self._results is None:
            raise RequestError("There are no outputs yet. Call run_with_iobinding first.")
        return self._results

    def run_on(self, request: Callable[[dict[str, Any], Wanted], Results]) -> None:
        """Has `request` answer the bound inputs, and writes the results to the bound outputs."""
        outputs, self._results = dict(self._outputs), None
        if not outputs:
            raise RequestError("No output is bound. Call bind_output for at least one.")
        output_buffers = {
            name: each for name, each in outputs.items() if type(each) is ForeignTensor
        }
        names = [name for name in outputs if name not in output_buffers]
        new = [name for name, each in outputs.items() if isinstance(each, str) and each == "cuda"]
        returned, _ = request(self.inputs, Wanted(names, new, output_buffers))
        for name, result in zip(names, returned, strict=True):
            if isinstance(outputs[name], str):
                outputs[name] = result.as_foreign() if isinstance(result, DeviceArray) else result
            else:
                check_fit(name, result, outputs[name])
                outputs[name][...] = result
        self._results = outputs


def as_ort_value(array: Any) -> Any:
    """It owns a copy. One made by `ortvalue_from_numpy` gives arrays that outlive their memory."""
    from onnxruntime import OrtValue

    value = OrtValue.ortvalue_from_shape_and_type(list(array.shape), array.dtype)
    if array.size:
        value.update_inplace(np.require(array, requirements="C"))
    return value


class DeviceValue:
    """An OrtValue's methods for a tensor on the GPU, since a CPU build of ONNX Runtime has none."""

    def __init__(self, tensor: ForeignTensor, device: BindingDevice) -> None:
        self._tensor, self._device = tensor, device
        self._array = DeviceArray(tensor.view, tensor.ordinal or 0, tensor)
        self.__dlpack__ = self._array.__dlpack__
        self.__dlpack_device__ = self._array.__dlpack_device__

    def data_ptr(self) -> int:
        return self._tensor.view.address

    def device_name(self) -> str:
        return "cuda"

    def shape(self) -> list[int]:
        return list(self._tensor.shape)

    def element_type(self) -> int:
        return next(number for number, name in _ONNX_TYPES.items() if name == self._tensor.dtype)

    def data_type(self) -> str:
        name = self._tensor.dtype.name
        return f"tensor({ {'float32': 'float', 'float64': 'double'}.get(name, name) })"

    def is_tensor(self) -> bool:
        return True

    has_value = is_tensor

    def is_sparse_tensor(self) -> bool:
        return False

    is_tensor_sequence = is_sparse_tensor

    def tensor_size_in_bytes(self) -> int:
        return self._tensor.nbytes

    def numpy(self) -> Any:
        return self._device.download(self._tensor)

    def update_inplace(self, np_arr: Any) -> None:
        source = np_arr if isinstance(np_arr, np.ndarray) else tensor_of("np_arr", np_arr)
        if (source.dtype, source.nbytes) != (self._tensor.dtype, self._tensor.nbytes):
            raise RequestError(
                f"The value is {self._tensor.dtype} of shape {self.shape()}, and cannot take "
                f"{source.dtype} of shape {list(source.shape)}."
            )
        # As in ONNX Runtime, only the number of values must be the same.
        view = replace(self._tensor.view, shape=source.shape)
        self._device.write(replace(self._tensor, view=view), source)


def _kind(device_type: str) -> str:
    return choose("device_type", "cuda" if device_type == "gpu" else device_type, ("cpu", "cuda"))


def tensor_of(name: str, value: Value) -> Any:
    """An OrtValue's memory, as an array on the host or a ForeignTensor."""
    if not hasattr(value, "device_name"):
        raise RequestError(f"'{name}' must be an OrtValue, and is a {type(value).__name__}.")
    described = value.element_type(), value.shape(), value.data_ptr()
    return _memory(name, value.device_name(), None, *described, owner=value)


def _memory(
    name: str,
    device_type: str,
    ordinal: int | None,
    element_type: Any,
    shape: Sequence[int],
    address: int,
    owner: Any = None,
) -> Any:
    try:
        dtype = np.dtype(_ONNX_TYPES[element_type] if type(element_type) is int else element_type)
        shape, address = tuple(map(int, shape)), int(address)
    except (KeyError, TypeError, ValueError) as error:
        raise RequestError(f"'{name}' has no usable element_type, shape or pointer.") from error
    size = math.prod(shape) * dtype.itemsize
    if dtype.hasobject or min(shape, default=0) < 0 or (size and not address):
        raise RequestError(f"'{name}' has a null pointer, a negative size, or holds strings.")
    if _kind(device_type) == "cuda":
        return ForeignTensor.bound(View(address, shape, dtype, None), ordinal, owner)
    if not size:
        return np.empty(shape, dtype)
    memory = (ctypes.c_uint8 * size).from_address(address)
    vars(memory)["owner"] = owner
    return np.frombuffer(memoryview(memory), dtype).reshape(shape)
