"""`trtsub.InferenceSession`: ONNX Runtime's, with engines that arrive while it serves."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

from onnxruntime import OrtValue
from onnxruntime.capi import onnxruntime_inference_collection as onnxruntime

from trtsub.bundle.manifest import REFERENCE_FILE
from trtsub.bundle.reading import read_manifest
from trtsub.errors import ModelError, RequestError
from trtsub.formats import other_format
from trtsub.runtime.binding import Device, IOBinding
from trtsub.runtime.dispatch import Results, Wanted
from trtsub.runtime.session import bound_request
from trtsub.serving.device_tensors import DeviceTensors
from trtsub.serving.replaced_weights import replaces_weights
from trtsub.serving.settings import OF_ONNX_RUNTIME, Settings
from trtsub.serving.supply import Supply

_CPU = ["CPUExecutionProvider"]
# The types that pass between an OrtValue and NumPy.
_PLAIN = {f"tensor({each})" for each in ("bool", "float16", "float", "double")} | {
    f"tensor({sign}int{bits})" for sign in ("", "u") for bits in (8, 16, 32, 64)
}


class InferenceSession(onnxruntime.InferenceSession):  # type: ignore[misc]
    """Takes a model or a bundle, and the options of `compile` and `load`."""

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: Any = None,
        providers: Any = None,
        provider_options: Any = None,
        wait: bool = False,
        **options: Any,
    ) -> None:
        threads = max(0, sess_options.intra_op_num_threads) if sess_options else 0
        settings = Settings.read(options, wait, threads)
        model = path_or_bytes if isinstance(path_or_bytes, bytes) else Path(path_or_bytes)
        is_bundle = isinstance(model, Path) and model.is_dir()
        if isinstance(model, Path) and is_bundle:
            read_manifest(model)
            path_or_bytes = model / REFERENCE_FILE
        theirs = {name: options[name] for name in OF_ONNX_RUNTIME & options.keys()}
        try:
            super().__init__(path_or_bytes, settings.with_libraries(sess_options), _CPU, **theirs)
        except Exception as error:
            # Only now, since ONNX Runtime serves an .ort file itself.
            if not is_bundle and (message := other_format(model)):
                raise ModelError(message) from error
            raise
        self._tensors = DeviceTensors(settings)
        self._callbacks = ThreadPoolExecutor(thread_name_prefix="trtsub")
        # Not a subclass's, which may need what its own constructor has yet to set.
        inputs, outputs = super().get_inputs(), super().get_outputs()
        self._is_plain = all(each.type in _PLAIN for each in (*inputs, *outputs))
        is_dynamic = any(not isinstance(n, int) for each in inputs for n in each.shape)
        self._supply = Supply(model, is_dynamic, settings)
        weakref.finalize(self, self._supply.stop)
        if replaces_weights(sess_options):
            self._supply.give_up("its session options replace weights, which engines cannot follow")
        else:
            self._supply.open(is_bundle)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Any, run_options: Any = None
    ) -> list[Any]:
        return self._request(output_names, input_feed, run_options)

    def _request(self, output_names: Any, input_feed: Any, run_options: Any) -> list[Any]:
        """Apart from `run`, which a subclass may give another meaning."""
        supply = self._supply
        if (serving := supply.serving) is not None:
            misses = serving.fallbacks.missed
            try:
                outputs = serving.session.run(output_names, input_feed)
            except RequestError:
                # It has just been replaced, or else ONNX Runtime has its own answer or error.
                pass
            else:
                serving.requests += 1
                if serving.fallbacks.missed != misses:
                    supply.note_miss(input_feed)
                return outputs
        outputs = list(super().run(output_names, input_feed, run_options))
        if supply.note_request(input_feed):
            return InferenceSession._request(self, output_names, input_feed, run_options)
        return outputs

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Any,
        callback: Callable[[list[Any], Any, str], None],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        feed = dict(input_feed)

        def answer() -> None:
            try:
                outputs, failure = self._request(output_names, feed, run_options), ""
            except Exception as error:
                outputs, failure = [], str(error)
            callback(outputs, user_data, failure)

        # The pool has no threads after a fork, and takes no work after `close`.
        if not self._supply.is_inherited:
            with contextlib.suppress(RuntimeError):
                self._callbacks.submit(answer)
                return
        threading.Thread(target=answer, name="trtsub").start()

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Any,
        run_options: Any = None,
    ) -> list[Any]:
        if not self._is_plain:
            outputs = super().run_with_ort_values(output_names, input_dict_ort_values, run_options)
            self._supply.unserved += 1
            return list(outputs)
        feed = {name: value.numpy() for name, value in input_dict_ort_values.items()}
        outputs = self._request(output_names, feed, run_options)
        return list(map(OrtValue.ortvalue_from_numpy, outputs))

    def io_binding(self) -> IOBinding:
        return IOBinding(Device(self._tensors.synchronize, self._tensors.download))

    def run_with_iobinding(self, iobinding: Any, run_options: Any = None) -> None:
        if isinstance(iobinding, IOBinding):
            iobinding._run(self._bound)
        else:
            # ONNX Runtime's own binding does not tell what it holds.
            super().run_with_iobinding(iobinding, run_options)
            self._supply.unserved += 1

    def get_providers(self) -> list[str]:
        """What serves now."""
        return self._supply.providers()

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {name: {} for name in self.get_providers()}

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """Providers do not choose the backend."""

    def wait_for_engines(self, timeout: float | None = None) -> bool:
        """Waits for the compile that is under way, or can start. Returns whether engines serve."""
        return self._supply.wait(timeout)

    def stats(self) -> dict[str, dict[str, Any]]:
        """A bundle's, and under "onnxruntime" the requests that the whole model answered."""
        return self._supply.stats()

    def close(self) -> None:
        """Stops any compile and frees the engines. Later requests are answered on the CPU."""
        # A callback may be the caller. Requests that are queued are still answered.
        self._callbacks.shutdown(wait=False)
        self._supply.close()
        self._tensors.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _bound(self, feed: Mapping[str, Any], wanted: Wanted) -> Results:
        supply, tensors = self._supply, self._tensors
        if (serving := supply.serving) is not None:
            misses = serving.fallbacks.missed
            try:
                results = bound_request(serving.session, feed, wanted)
            except RequestError:
                pass
            else:
                serving.requests += 1
                if serving.fallbacks.missed != misses:
                    supply.note_miss(tensors.on_host(feed))
                return results
        names, on_host = [*wanted.names, *wanted.places], tensors.on_host(feed)
        outputs = dict(zip(names, super().run(names, on_host), strict=True))
        if supply.note_request(on_host):
            return InferenceSession._bound(self, feed, wanted)
        return tensors.delivered(outputs, wanted), {}
