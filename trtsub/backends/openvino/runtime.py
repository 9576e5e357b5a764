"""Runs exported OpenVINO models in place, on the arrays that the other steps use."""

import io
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from trtsub.backends.openvino.int8 import NEEDS_EXACT_SUMS, saturates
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

    def load(self, plan: bytes) -> "_Engine":
        if plan.startswith(NEEDS_EXACT_SUMS) and saturates(self._core, self._openvino):
            raise EngineError(
                "It has 8-bit weights, whose sums this CPU would saturate, since it lacks VNNI."
            )
        self._loaded += 1
        if self._loaded > _MOST_WITH_STREAMS:
            self._config["NUM_STREAMS"] = 0
        engine = _Engine(self._core, dict(self._config), plan.removeprefix(NEEDS_EXACT_SUMS))
        threads = engine.compiled.get_property("INFERENCE_NUM_THREADS")
        if self._config["NUM_STREAMS"] == threads == 1:
            # With one stream of one thread, OpenVINO 2026.5 swallows every error, and answers
            # with the last request's result. With no stream it does not.
            self._config["NUM_STREAMS"] = 0
            return self.load(plan)
        return engine

    def lane(self) -> "OpenVinoRuntime":
        return self

    def runner(self, engine: "_Engine", wiring: Wiring) -> "_Runner":
        counts = len(engine.compiled.inputs), len(engine.compiled.outputs)
        if counts != (len(wiring.inputs), len(wiring.outputs)):
            raise EngineError("The plan and the manifest disagree on its inputs or outputs.")
        return _Runner(self._openvino.Tensor, engine, wiring)

    def bare(self, plan: bytes, feed: Mapping[str, Any]) -> Callable[[], Any]:
        request = self.load(plan).compiled.create_infer_request()
        inputs = list(map(_shareable, feed.values()))
        return lambda: request.infer(inputs, share_inputs=True)


class _Engine:
    """After a request that fails, OpenVINO 2026.5 may keep its shapes, and fail good ones too."""

    def __init__(self, core: Any, config: Mapping[str, Any], plan: bytes) -> None:
        self._core, self._config = core, config
        self.compiled = self._import(io.BytesIO(plan))
        self.has_failed = False

    def reload(self) -> None:
        """Only that clears the shapes. The requests under way finish on the old model."""
        # Keeping the plan would double the memory. An imported model exports it unscrambled.
        as_it_is = {"CACHE_ENCRYPTION_CALLBACKS": [lambda text: text] * 2}
        self.compiled = self._import(self.compiled.export_model(), **as_it_is)
        self.has_failed = False

    def _import(self, plan: io.BytesIO, **config: Any) -> Any:
        try:
            return self._core.import_model(plan, "CPU", {**self._config, **config})
        except RuntimeError as error:
            raise EngineError(f"OpenVINO failed to load the plan: {tidy(error)}") from error


class _Runner:
    def __init__(self, tensor: Any, engine: _Engine, wiring: Wiring) -> None:
        self._tensor, self._engine = tensor, engine
        self._open()
        self._outputs = [
            (np.dtype(t), name in wiring.for_caller) for name, t in wiring.outputs.items()
        ]
        self._inputs: list[Any] = []
        self._results: Any = None

    def send(self, inputs: Sequence[Any], profile: int) -> None:
        # OpenVINO does not keep alive the memory that it shares.
        self._inputs = list(map(_shareable, inputs))
        self._bind()

    def launch(self) -> None:
        engine = self._engine
        try:
            self._results = self._request.infer(share_outputs=True)
        except RuntimeError as error:
            if not engine.has_failed:
                engine.has_failed = True
                raise EngineError(f"OpenVINO failed to run: {tidy(error)}") from error
            engine.reload()
            self._bind()
            self.launch()

    def collect(self) -> list[Any]:
        """The engine's own memory, unless the caller will keep it."""
        results, self._results, self._inputs = self._results.to_tuple(), None, []
        return [
            a.astype(dtype, copy=kept)
            for a, (dtype, kept) in zip(results, self._outputs, strict=True)
        ]

    def _open(self) -> None:
        self._compiled = self._engine.compiled
        try:
            self._request = self._compiled.create_infer_request()
        except RuntimeError as error:
            raise EngineError(f"OpenVINO failed to create a request: {tidy(error)}") from error

    def _bind(self) -> None:
        if self._compiled is not self._engine.compiled:
            self._open()
        try:
            for index, array in enumerate(self._inputs):
                self._request.set_input_tensor(index, self._tensor(array, True))
        except RuntimeError as error:
            raise EngineError(f"OpenVINO refuses an input: {tidy(error)}") from error


def _shareable(array: Any) -> Any:
    if array.dtype == np.int64:
        # The least int32 is left out too, since its negation wraps.
        if array.size and not -(2**31) < array.min() <= array.max() < 2**31:
            raise EngineError("an input has a value beyond 32 bits, which OpenVINO would wrap")
        # ONNX Runtime's int64 is C's long long, which OpenVINO takes for another type.
        array = array.view(np.int64)
    # It shares only memory that it could write to.
    return array if array.flags.carray else array.copy()
