"""`trtsub.InferenceSession`: ONNX Runtime's, with engines that arrive while it serves."""

import contextlib
import os
import re
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, Self

from onnxruntime import SessionOptions
from onnxruntime.capi import onnxruntime_inference_collection as onnxruntime

from trtsub.bundle.manifest import REFERENCE_FILE
from trtsub.bundle.reading import read_manifest
from trtsub.dropin.binding import IOBinding
from trtsub.dropin.counts import NO_ENGINE
from trtsub.dropin.engines.states import State
from trtsub.dropin.engines.switching import Engines
from trtsub.dropin.model_source import ModelSource
from trtsub.dropin.providers import Providers
from trtsub.dropin.request_screen import OTHER_INTERFACE, RequestScreen
from trtsub.dropin.router import Router
from trtsub.dropin.settings import OF_ONNX_RUNTIME
from trtsub.dropin.standard_ops import in_standard_ops
from trtsub.errors import ModelError
from trtsub.frontend.formats import other_format
from trtsub.options.readers import library_paths
from trtsub.runtime.binding import DeviceValue, as_ort_value
from trtsub.runtime.dispatch import Wanted
from trtsub.runtime.session import Session

_ORIGINAL = onnxruntime.InferenceSession
_LACKS_AN_OP = re.compile(
    r"not a registered|No Op registered|Could not find an implementation|_TRT"
)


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
        model = path_or_bytes if isinstance(path_or_bytes, bytes) else Path(path_or_bytes)
        bundle = model.absolute() if isinstance(model, Path) and model.is_dir() else None
        if bundle:
            read_manifest(bundle)
            path_or_bytes = model = bundle / REFERENCE_FILE
        callers = Providers.read(providers, provider_options)
        # ONNX Runtime reads the model's file again when its providers are set.
        files = self._trtsub_files = contextlib.ExitStack()
        try:
            _open_original(super().__init__, path_or_bytes, sess_options, callers, options, files)
        except Exception as error:
            # Only now, since ONNX Runtime serves an .ort file itself.
            if message := other_format(model):
                raise ModelError(message) from error
            raise
        # A program's own subclass has attributes too, so trtsub's are few and have its name.
        self._trtsub = router = Router(
            ModelSource.of(model, sess_options, bundle),
            bundle,
            {"threads": threads, "wait": wait} | options,
            RequestScreen(self, sess_options),
            weakref.ref(self),
        )
        self._trtsub_callbacks = ThreadPoolExecutor(thread_name_prefix="trtsub")
        self.stats_source = router.counts
        # At exit, a daemon thread may be inside a request, for which `close` would wait.
        weakref.finalize(self, router.end, Engines.close).atexit = False
        weakref.finalize(self, router.end, Engines.stop)
        router.open(callers)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Any, run_options: Any = None
    ) -> list[Any]:
        return self._trtsub.answer(
            output_names, input_feed, run_options, Session.run, self._trtsub_run_by_the_caller
        )

    def _trtsub_run_by_the_caller(self, names: Any, given: Any, run_options: Any) -> list[Any]:
        # Without a value on the GPU, a short request is spared one more call.
        if type(given) is dict and DeviceValue not in map(type, given.values()):
            return _ORIGINAL.run(self, names, given, run_options)  # type: ignore[no-any-return]
        return _by_the_caller(self, _ORIGINAL.run, names, given, run_options)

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
        if self._trtsub.first_pid == os.getpid():
            with contextlib.suppress(RuntimeError):
                self._trtsub_callbacks.submit(answer)
                return
        threading.Thread(target=answer, name="trtsub").start()

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Any,
        run_options: Any = None,
    ) -> list[Any]:
        values = input_dict_ort_values
        is_plain = self._trtsub.screen.is_plain and all(
            hasattr(v, "device_name") for v in values.values()
        )
        return self._trtsub.answer(
            output_names,
            values if is_plain else None,
            run_options,
            lambda session, names, feed: list(map(as_ort_value, session.run(names, feed))),
            lambda *_: _by_the_caller(
                self, _ORIGINAL.run_with_ort_values, output_names, values, run_options
            ),
        )

    def run_with_ortvaluevector(self, run_options: Any, *given: Any, **named: Any) -> None:
        _ORIGINAL.run_with_ortvaluevector(self, run_options, *given, **named)
        self._trtsub.count_unserved(NO_ENGINE, OTHER_INTERFACE)

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: Any, run_options: Any = None) -> None:
        is_ours = isinstance(iobinding, IOBinding)

        def on_engines(session: Session, *_: object) -> None:
            iobinding.for_engines.run_on(session.core.run)
            iobinding.keep_new_outputs(by_onnx_runtime=False)

        def on_onnx_runtime(*_: object) -> None:
            if has_gpu_memory := is_ours and iobinding.has_gpu_memory:
                caller = self._trtsub.caller
                iobinding.for_engines.run_on(partial(caller.run, run_options=run_options))
            else:
                _ORIGINAL.run_with_iobinding(self, iobinding, run_options)
            if is_ours:
                iobinding.keep_new_outputs(by_onnx_runtime=not has_gpu_memory)

        # ONNX Runtime's own binding does not tell what it holds.
        is_known = is_ours and iobinding.suits_engines and iobinding.is_for(self)
        feed = iobinding.for_engines.inputs if is_known and self._trtsub.screen.is_plain else None
        self._trtsub.answer(None, feed, run_options, on_engines, on_onnx_runtime, is_bound=True)

    def end_profiling(self) -> str:
        self._trtsub.screen.is_profiling = False
        return str(super().end_profiling())

    def get_providers(self) -> list[str]:
        """The engines' provider comes first, once they are loaded."""
        engines = self._trtsub.engines
        loaded = None if engines.state is State.SLOWER else engines.loaded
        ours = loaded.session.get_providers()[:1] if loaded else []
        return list(dict.fromkeys([*ours, *super().get_providers()]))

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        theirs = super().get_provider_options()
        return {name: theirs.get(name, {}) for name in InferenceSession.get_providers(self)}

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        callers = Providers.read(providers, provider_options)
        super().set_providers(*callers.kept)
        self._trtsub.follow(callers)

    def wait_for_engines(self, timeout: float | None = None) -> bool:
        """Waits for the compile that is under way, or can start. Returns whether engines serve."""
        return self._trtsub.engines.wait(
            timeout, needs_no_request=not self._trtsub.screen.dynamic_inputs
        )

    def stats(self) -> dict[str, dict[str, Any]]:
        """A bundle's, and under "onnxruntime" the requests that no engine was asked to answer."""
        return self._trtsub.counts.stats()

    def close(self) -> None:
        """Stops any compile and frees the engines. ONNX Runtime answers later requests."""
        # A callback may be the caller. Requests that are queued are still answered.
        self._trtsub_callbacks.shutdown(wait=False)
        self._trtsub.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _open_original(
    construct: Callable[..., None],
    model: Any,
    sess_options: Any,
    providers: Providers,
    options: Mapping[str, Any],
    keep: contextlib.ExitStack,
) -> None:
    """`keep` gets any file that must last as long as the session."""
    theirs = {name: options[name] for name in OF_ONNX_RUNTIME & options.keys()}
    libraries = library_paths("op_libraries", options.get("op_libraries"))

    def with_its_libraries(file: Any) -> None:
        nonlocal sess_options
        try:
            construct(file, sess_options, *providers.kept, **theirs)
        except Exception:
            # Only now: ONNX Runtime refuses a library that the caller has registered already.
            if not libraries or file is not model:
                raise
            sess_options = sess_options or SessionOptions()
            for path in libraries:
                sess_options.register_custom_ops_library(path)
            construct(file, sess_options, *providers.kept, **theirs)

    try:
        with_its_libraries(model)
    except Exception as error:
        if not _LACKS_AN_OP.search(str(error)):
            raise
        source = ModelSource.of(
            model if isinstance(model, bytes) else Path(model), sess_options, None
        )
        if not (converted := keep.enter_context(in_standard_ops(source, libraries))):
            raise
        with_its_libraries(converted)


def _by_the_caller(
    session: InferenceSession, method: Any, names: Any, given: Any, run_options: Any
) -> list[Any]:
    """`method` is ONNX Runtime's, which does not know the values that a binding puts on the GPU."""
    if not (type(given) is dict and DeviceValue in map(type, given.values())):
        return method(session, names, given, run_options)  # type: ignore[no-any-return]
    router = session._trtsub
    if not (feed := router.screen.feed_for_engines(given, None)[0]):
        on_host = {n: as_ort_value(e.numpy()) for n, e in given.items() if type(e) is DeviceValue}
        return method(session, names, given | on_host, run_options)  # type: ignore[no-any-return]
    wanted = Wanted(names or [each.name for each in _ORIGINAL.get_outputs(session)])
    outputs = router.caller.run(feed, wanted, run_options)[0]
    return outputs if method is _ORIGINAL.run else list(map(as_ort_value, outputs))
