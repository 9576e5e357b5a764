"""What an exported model runs. Only Triton's Python backend can import it."""

import ctypes
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton  # type: ignore[import-not-found]
from numpy.lib.stride_tricks import as_strided

from trtsub.bundle.reading import read_manifest
from trtsub.errors import Error, RequestError, printable
from trtsub.runtime.loading import load
from trtsub.serving.batching import Arrays, groups, run_group
from trtsub.serving.triton_config import BUNDLE_FOLDER, LOAD_OPTIONS, known_shape


class TritonPythonModel:
    """Tensors pass by DLPack: under NumPy 2, `as_numpy` of Triton 2.51 gives wrong values."""

    def initialize(self, arguments: Mapping[str, str]) -> None:
        config = json.loads(arguments["model_config"])
        options = json.loads(config["parameters"][LOAD_OPTIONS]["string_value"])
        if arguments["model_instance_kind"] == "GPU":
            options["device"] = int(arguments["model_instance_device_id"])
        bundle = Path(arguments["model_repository"], arguments["model_version"], BUNDLE_FOLDER)
        # An instance has a process to itself, so no other code can meet a graph's capture.
        options.setdefault("cuda_graphs", True)
        # Triton calls an instance from one thread.
        self._session = session = load(bundle, concurrency=1, **options)
        self._name, self._most_rows = arguments["model_instance_name"], config["max_batch_size"]
        manifest = read_manifest(bundle)
        self._outputs = [port.name for port in manifest.outputs]
        # The rank of the tensors that Triton knows with one more axis, of size 1.
        self._padded_rank = 1 if self._most_rows else 0
        self._padded_inputs = {
            port.name
            for port in (*manifest.inputs, *manifest.defaults)
            if (shape := known_shape(manifest, port)) is not None
            and len(shape) == self._padded_rank
        }
        for failure in session.warmup():
            triton.Logger.log_warn(printable(f"{self._name}: {failure}"))

    def execute(self, requests: Sequence[Any]) -> list[Any]:
        feeds = [self._feed(request) for request in requests]
        answers: dict[int, Arrays | Error] = {}
        for group in groups(feeds, self._most_rows):
            answers |= run_group(self._run, feeds, group)
        return [self._response(answers[number]) for number in range(len(feeds))]

    def finalize(self) -> None:
        triton.Logger.log_info(f"{self._name} served: {json.dumps(self._session.stats())}")
        self._session.close()

    def _feed(self, request: Any) -> Arrays:
        arrays = {tensor.name(): np.from_dlpack(tensor) for tensor in request.inputs()}
        return {n: a[..., 0] if n in self._padded_inputs else a for n, a in arrays.items()}

    def _run(self, feed: Arrays) -> Arrays:
        return dict(zip(self._outputs, self._session.run(None, feed), strict=True))

    def _response(self, answer: Arrays | Error) -> Any:
        if isinstance(answer, Error):
            codes = triton.TritonError
            code = codes.INVALID_ARG if isinstance(answer, RequestError) else codes.INTERNAL
            return triton.InferenceResponse(error=triton.TritonError(str(answer), code))
        padded = {n: a[..., None] if a.ndim == self._padded_rank else a for n, a in answer.items()}
        return triton.InferenceResponse([_tensor(*each) for each in padded.items()])


def _tensor(name: str, array: Any) -> Any:
    # Triton 2.51 takes the strides that NumPy gives an empty array for gaps.
    strides = [array.itemsize * math.prod(array.shape[axis + 1 :]) for axis in range(array.ndim)]
    capsule = as_strided(np.require(array, None, ["C", "W"]), strides=strides).__dlpack__()
    tensor = triton.Tensor.from_dlpack(name, capsule)
    # It owns the array now, but misspells the capsule's mark for that, so NumPy would log an error.
    ctypes.pythonapi.PyCapsule_SetDestructor(ctypes.py_object(capsule), None)
    return tensor
