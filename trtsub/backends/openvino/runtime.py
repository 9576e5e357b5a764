"""Runs exported OpenVINO models in place, on the arrays that the other steps use."""

import io
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from trtsub.backends.openvino.library import AS_WRITTEN, load_openvino, tidy
from trtsub.backends.protocol import HostLane, RunSettings, Wiring
from trtsub.errors import EngineError

# Each engine that has streams has threads of its own. Later ones run on the caller's thread.
_MOST_WITH_STREAMS = 8


class OpenVinoRuntime(HostLane):
    """It has no stream or buffers of its own, so it is every request's lane too."""

    def __init__(self, settings: RunSettings) -> None:
        self._openvino = load_openvino()
        self._core = self._openvino.Core()
        self.description = (
            f"{self._core.get_property('CPU', 'FULL_DEVICE_NAME').strip()} (OpenVINO)"
        )
        # A stream serves one request at a time, with its share of the threads.
        cores = os.cpu_count() or 1
        streams = max(1, min(settings.concurrency, cores // (settings.threads or cores)))
        self._config = AS_WRITTEN | {
            "NUM_STREAMS": streams,
            "INFERENCE_NUM_THREADS": streams * settings.threads,
            # Pinned threads would fight ONNX Runtime's, and the caller's, for the same cores.
            "ENABLE_CPU_PINNING": False,
        }
        self._loaded = 0

    def load(self, plan: bytes) -> Any:
        self._loaded += 1
        if self._loaded > _MOST_WITH_STREAMS:
            self._config["NUM_STREAMS"] = 0
        try:
            engine = self._core.import_model(io.BytesIO(plan), "CPU", self._config)
            if self._config["NUM_STREAMS"] == engine.get_property("INFERENCE_NUM_THREADS") == 1:
                # With one stream of one thread, OpenVINO 2026.5 swallows every error, and answers
                # with the last request's result. With no stream it does not.
                self._config["NUM_STREAMS"] = 0
                return self.load(plan)
            return engine
        except RuntimeError as error:
            raise EngineError(f"OpenVINO failed to load the plan: {tidy(error)}") from error

    def lane(self) -> "OpenVinoRuntime":
        return self

    def runner(self, engine: Any, wiring: Wiring) -> "_Runner":
        if (len(engine.inputs), len(engine.outputs)) != (len(wiring.inputs), len(wiring.outputs)):
            raise EngineError("The plan and the manifest disagree on its inputs or outputs.")
        try:
            return _Runner(self._openvino.Tensor, engine.create_infer_request(), wiring)
        except RuntimeError as error:
            raise EngineError(f"OpenVINO failed to create a request: {tidy(error)}") from error

    def bare(self, plan: bytes, feed: Mapping[str, Any]) -> Callable[[], Any]:
        request = self.load(plan).create_infer_request()
        inputs = list(map(_shareable, feed.values()))
        return lambda: request.infer(inputs, share_inputs=True)


class _Runner:
    def __init__(self, tensor: Any, request: Any, wiring: Wiring) -> None:
        self._tensor, self._request = tensor, request
        self._outputs = [
            (np.dtype(t), name in wiring.for_caller) for name, t in wiring.outputs.items()
        ]
        self._inputs: list[Any] = []
        self._results: Any = None

    def send(self, inputs: Sequence[Any], profile: int) -> None:
        # OpenVINO does not keep alive the memory that it shares.
        self._inputs = list(map(_shareable, inputs))
        try:
            for index, array in enumerate(self._inputs):
                self._request.set_input_tensor(index, self._tensor(array, True))
        except RuntimeError as error:
            raise EngineError(f"OpenVINO refuses an input: {tidy(error)}") from error

    def launch(self) -> None:
        try:
            self._results = self._request.infer(share_outputs=True)
        except RuntimeError as error:
            raise EngineError(f"OpenVINO failed to run: {tidy(error)}") from error

    def collect(self) -> list[Any]:
        """The engine's own memory, unless the caller will keep it."""
        results, self._results, self._inputs = self._results.to_tuple(), None, []
        return [
            a.astype(dtype, copy=kept)
            for a, (dtype, kept) in zip(results, self._outputs, strict=True)
        ]


def _shareable(array: Any) -> Any:
    if array.dtype == np.int64:
        if (array.astype(np.int32) != array).any():
            raise EngineError("an input has a value beyond 32 bits, which OpenVINO would wrap")
        # ONNX Runtime's int64 is C's long long, which OpenVINO takes for another type.
        array = array.view(np.int64)
    # It shares only memory that it could write to.
    return array if array.flags.carray else array.copy()
