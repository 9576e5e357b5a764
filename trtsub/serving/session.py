"""`trtsub.InferenceSession`: ONNX Runtime's, with engines that arrive while it serves."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any, Self, TypeVar

from onnxruntime import SessionOptions
from onnxruntime.capi import onnxruntime_inference_collection as onnxruntime

from trtsub.bundle.manifest import REFERENCE_FILE
from trtsub.bundle.reading import read_manifest
from trtsub.errors import ModelError, RequestError
from trtsub.formats import other_format
from trtsub.runtime.binding import as_ort_value
from trtsub.runtime.dispatch import Results, Wanted
from trtsub.runtime.fallbacks import OUT_OF_RANGE, Fallbacks, Refused
from trtsub.runtime.session import Session, bound_request
from trtsub.serving import exec_folder
from trtsub.serving.binding import IOBinding
from trtsub.serving.counts import WHOLE_MODEL, DropInCounts
from trtsub.serving.device_tensors import DeviceTensors
from trtsub.serving.engines import Engines
from trtsub.serving.kept_requests import Feed
from trtsub.serving.model_source import ModelSource
from trtsub.serving.providers import Providers
from trtsub.serving.recording import recorder_for
from trtsub.serving.request_screen import OTHER_INTERFACE, RequestScreen
from trtsub.serving.settings import OF_ONNX_RUNTIME, Settings
from trtsub.settings import library_paths

_Answer = TypeVar("_Answer")
_ORIGINAL = onnxruntime.InferenceSession


class InferenceSession(_ORIGINAL):  # type: ignore[misc, valid-type]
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
        self._own_options = {"threads": threads, "wait": wait} | options
        model = path_or_bytes if isinstance(path_or_bytes, bytes) else Path(path_or_bytes)
        self._bundle = model.absolute() if isinstance(model, Path) and model.is_dir() else None
        if self._bundle:
            read_manifest(self._bundle)
            path_or_bytes = model = self._bundle / REFERENCE_FILE
        self._callers_providers = Providers.read(providers, provider_options)
        try:
            self._open_original(path_or_bytes, sess_options, options)
        except Exception as error:
            # Only now, since ONNX Runtime serves an .ort file itself.
            if message := other_format(model):
                raise ModelError(message) from error
            raise
        self._source = ModelSource.of(model, sess_options, self._bundle)
        self._screen = RequestScreen(self, sess_options)
        self.counts = DropInCounts()
        self._callbacks = ThreadPoolExecutor(thread_name_prefix="trtsub")
        # By process, since a fork needs its own.
        self._all_engines: dict[int, Engines] = {}
        self._open_engines()
        # At exit, a daemon thread may be inside a request, for which `close` would wait.
        weakref.finalize(self, _for_this_process, self._all_engines, Engines.close).atexit = False
        weakref.finalize(self, _for_this_process, self._all_engines, Engines.stop)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Any, run_options: Any = None
    ) -> list[Any]:
        return self._request(
            input_feed,
            run_options,
            lambda session, feed: session.run(output_names, feed),
            lambda: _ORIGINAL.run(self, output_names, input_feed, run_options),
        )

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Any,
        callback: Callable[[list[Any], Any, str], None],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        self._validate_input(list(feed := dict(input_feed)))

        def answer() -> None:
            try:
                outputs, failure = InferenceSession.run(self, output_names, feed, run_options), ""
            except Exception as error:
                outputs, failure = [], str(error)
            callback(outputs, user_data, failure)

        # The pool has no threads after a fork, and takes no work after `close`.
        if next(iter(self._all_engines)) == os.getpid():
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
        values = input_dict_ort_values
        is_plain = self._screen.is_plain and all(hasattr(v, "device_name") for v in values.values())
        return self._request(
            values if is_plain else None,
            run_options,
            lambda session, feed: list(map(as_ort_value, session.run(output_names, feed))),
            lambda: _ORIGINAL.run_with_ort_values(self, output_names, values, run_options),
        )

    def run_with_ortvaluevector(self, run_options: Any, *given: Any, **named: Any) -> None:
        _ORIGINAL.run_with_ortvaluevector(self, run_options, *given, **named)
        self._count_unserved(WHOLE_MODEL, OTHER_INTERFACE)

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: Any, run_options: Any = None) -> None:
        is_ours = isinstance(iobinding, IOBinding)

        def on_engines(session: Session, _: Feed) -> None:
            iobinding.for_engines._run(partial(bound_request, session))
            iobinding.keep_new_outputs(by_onnx_runtime=False)

        def on_onnx_runtime() -> None:
            if is_through_the_host := is_ours and iobinding.has_gpu_memory:
                iobinding.for_engines._run(partial(self._run_through_the_host, run_options))
            else:
                _ORIGINAL.run_with_iobinding(self, iobinding, run_options)
            if is_ours:
                iobinding.keep_new_outputs(by_onnx_runtime=not is_through_the_host)

        # ONNX Runtime's own binding does not tell what it holds.
        is_known = is_ours and iobinding.suits_engines and iobinding.is_for(self)
        feed = iobinding.for_engines.inputs if is_known and self._screen.is_plain else None
        self._request(feed, run_options, on_engines, on_onnx_runtime)

    def end_profiling(self) -> str:
        self._screen.is_profiling = False
        return str(super().end_profiling())

    def get_providers(self) -> list[str]:
        """That of the engines comes first, once they are loaded."""
        serving = self._engines_here().serving
        ours = serving.session.get_providers()[:1] if serving else []
        return list(dict.fromkeys([*ours, *super().get_providers()]))

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        theirs = super().get_provider_options()
        return {name: theirs.get(name, {}) for name in InferenceSession.get_providers(self)}

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        earlier, new = self._callers_providers, Providers.read(providers, provider_options)
        super().set_providers(new.kept)
        if new.tensorrt and new.tensorrt != earlier.tensorrt:
            self._callers_providers = new
            self._engines_here().close()
            self._open_engines()

    def wait_for_engines(self, timeout: float | None = None) -> bool:
        """Waits for the compile that is under way, or can start. Returns whether engines serve."""
        return self._engines_here().wait(timeout, needs_no_request=not self._screen.dynamic_inputs)

    def stats(self) -> dict[str, dict[str, Any]]:
        """A bundle's, and under "onnxruntime" the requests that no engine was asked to answer."""
        return self.counts.stats()

    def close(self) -> None:
        """Stops any compile and frees the engines. ONNX Runtime answers later requests."""
        # A callback may be the caller. Requests that are queued are still answered.
        self._callbacks.shutdown(wait=False)
        self._engines_here().close()
        self._device_tensors.close()
        if self._recorder:
            self._recorder.finish()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _request(
        self,
        given: Mapping[str, Any] | None,
        run_options: Any,
        on_engines: Callable[[Session, Feed], _Answer],
        on_onnx_runtime: Callable[[], _Answer],
    ) -> _Answer:
        """The path of every request. `given` is None for one whose inputs engines cannot read."""
        engines, on_host = self._engines, self._device_tensors.on_host
        if engines.pid != os.getpid():
            engines = self._engines_here()
        feed, cause = self._screen.feed_for_engines(given, run_options)
        segment, serving = WHOLE_MODEL, engines.serving
        if not cause:
            try:
                if serving is None or serving.doubts:
                    serving = engines.before(lambda: on_host(feed))
                if serving:
                    answer = on_engines(serving.session, feed)
                    self._tally.counts[0] += 1
                    if monotonic() >= serving.next_comparison:
                        engines.compare_later(serving, lambda: on_host(feed))
                    if self._recorder:
                        self._recorder.note(on_host(feed))
                    return answer
            except Refused as refusal:
                segment, cause = refusal.args[:2]
                self._fallbacks.allow(*refusal.args)
            except RequestError:
                # They have just been replaced, or else ONNX Runtime has its own answer or error.
                pass
        answer = on_onnx_runtime()
        self._count_unserved(segment, cause)
        if cause == OUT_OF_RANGE:
            engines.note_out_of_range(on_host(feed))
        elif not cause:
            engines.note_unserved(lambda: on_host(feed))
        if self._recorder and feed:
            self._recorder.note(on_host(feed))
        return answer

    def _count_unserved(self, segment: str, cause: str) -> None:
        self.counts.unserved[segment, cause] += 1
        self._tally.counts[1] += 1

    def _run_through_the_host(self, run_options: Any, feed: Feed, wanted: Wanted) -> Results:
        names, tensors = [*wanted.names, *wanted.places], self._device_tensors
        outputs = _ORIGINAL.run(self, names, tensors.on_host(feed), run_options)
        return tensors.delivered(dict(zip(names, outputs, strict=True)), wanted), {}

    def _open_original(self, model: Any, sess_options: Any, options: Mapping[str, Any]) -> None:
        theirs = {name: options[name] for name in OF_ONNX_RUNTIME & options.keys()}
        libraries = library_paths("op_libraries", options.get("op_libraries"))
        try:
            super().__init__(model, sess_options, self._callers_providers.kept, **theirs)
        except Exception:
            # Only now: ONNX Runtime refuses a library that the caller has registered already.
            if not libraries:
                raise
            sess_options = sess_options or SessionOptions()
            for path in libraries:
                sess_options.register_custom_ops_library(path)
            super().__init__(model, sess_options, self._callers_providers.kept, **theirs)

    def _open_engines(self) -> None:
        of_providers = self._callers_providers.as_options(self._screen.dynamic_inputs)
        self._settings = settings = Settings.read(self._own_options, of_providers)
        self._device_tensors = DeviceTensors(settings)
        self._fallbacks = Fallbacks(settings.fallback, self._source.name, "ONNX Runtime")
        self._join_this_process()
        run_caller = partial(_run_caller, weakref.ref(self))
        self._engines = Engines(self._source, settings, self.counts, run_caller, self._tally)
        self._all_engines[os.getpid()] = self._engines
        self._engines.open(self._bundle)

    def _engines_here(self) -> Engines:
        if (inherited := self._engines).pid != os.getpid():
            self._join_this_process()
            # Of several threads that get here together, all use the first one's.
            self._engines = self._all_engines.setdefault(
                os.getpid(), inherited.for_a_fork(self._tally)
            )
        return self._engines

    def _join_this_process(self) -> None:
        """Finds the tally and the recorder that this process has for the model."""
        self._tally, self._recorder = exec_folder.tally_for(self._source), None
        if (parent := self._settings.record) and not self._bundle:
            options, finishes = self._settings.of_compile, exec_folder.current() is None
            self._recorder = recorder_for(self._source, parent, options, finishes)
        if self._recorder:
            self._tally.note(recording=(self._recorder.folder, self._recorder.options))


def _run_caller(session: weakref.ref[InferenceSession], feed: Feed) -> dict[str, Any]:
    """It is no method, so that the engines do not keep a session alive that nobody holds."""
    found = session()
    try:
        names = [each.name for each in _ORIGINAL.get_outputs(found)]
        return dict(zip(names, _ORIGINAL.run(found, names, dict(feed)), strict=True))
    except Exception as error:
        raise RequestError(str(error)) from error


def _for_this_process(engines: Mapping[int, Engines], action: Callable[[Engines], None]) -> None:
    if found := engines.get(os.getpid()):
        action(found)
