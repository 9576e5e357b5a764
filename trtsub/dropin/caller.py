"""Has the caller's own session of ONNX Runtime answer, wherever a request's tensors lie."""

import weakref
from typing import Any

from onnxruntime.capi import onnxruntime_inference_collection as onnxruntime

from trtsub.backends.cuda.device_arrays import DeviceArray, ForeignTensor
from trtsub.dropin.device_tensors import DeviceTensors
from trtsub.dropin.kept_requests import Request
from trtsub.dropin.providers import CUDA
from trtsub.errors import RequestError
from trtsub.runtime.binding import tensor_of
from trtsub.runtime.dispatch import Results, Wanted
from trtsub.values import Feed

_ORIGINAL = onnxruntime.InferenceSession


class Caller:
    """It holds the session weakly, so that the engines do not keep one alive that nobody holds."""

    def __init__(self, session: weakref.ref[Any], tensors: DeviceTensors) -> None:
        self._session, self._tensors = session, tensors

    def all_outputs(self, feed: Request, on_device: bool = False) -> Feed:
        """Raises RequestError if the session refuses the request."""
        session = self._session()
        try:
            names = [each.name for each in _ORIGINAL.get_outputs(session)]
            if on_device:
                return dict(zip(names, self.run(feed, Wanted(names, names))[0], strict=True))
            return dict(zip(names, _ORIGINAL.run(session, names, dict(feed)), strict=True))
        except Exception as error:
            raise RequestError(str(error)) from error

    def run(self, feed: Request, wanted: Wanted, run_options: Any = None) -> Results:
        """For a request with tensors on the GPU. Its errors are ONNX Runtime's own."""
        session = self._session()
        if CUDA in _ORIGINAL.get_providers(session):
            return self._on_the_gpu(session, feed, wanted, run_options), {}
        names = [*wanted.names, *wanted.output_buffers]
        outputs = _ORIGINAL.run(session, names, self._tensors.on_host(feed), run_options)
        return self._tensors.delivered(dict(zip(names, outputs, strict=True)), wanted), {}

    def _on_the_gpu(self, session: Any, feed: Request, wanted: Wanted, options: Any) -> list[Any]:
        binding, device = onnxruntime.IOBinding(session), self._tensors.ordinal

        def memory(tensor: ForeignTensor) -> tuple[Any, ...]:
            ordinal = device if tensor.ordinal is None else tensor.ordinal
            return "cuda", ordinal, tensor.dtype.type, list(tensor.shape), tensor.view.address

        for name, value in feed.items():
            if type(value) is ForeignTensor:
                binding.bind_input(name, *memory(value))
            else:
                binding.bind_cpu_input(name, value)
        for name in wanted.names:
            binding.bind_output(name, *(("cuda", device) if name in wanted.on_device else ()))
        for name, output_buffer in wanted.output_buffers.items():
            binding.bind_output(name, *memory(output_buffer))
        _ORIGINAL.run_with_iobinding(session, binding, options)
        return [
            DeviceArray(tensor_of(name, value).view, device, value)
            if name in wanted.on_device
            else value.numpy()
            for name, value in zip(wanted.names, binding.get_outputs(), strict=False)
        ]
