"""Sends each request of a drop-in session to its engines, or else to ONNX Runtime."""

import os
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any, TypeVar

from trtsub.errors import OptionError, RequestError
from trtsub.runtime.fallbacks import OUT_OF_RANGE, OVERFLOW, Fallbacks, Refused
from trtsub.runtime.session import Session
from trtsub.serving import exec_folder
from trtsub.serving.counts import NO_ENGINE, DropInCounts
from trtsub.serving.device_tensors import DeviceTensors
from trtsub.serving.engines import Engines
from trtsub.serving.exec_folder import SERVED, UNSERVED
from trtsub.serving.kept_requests import Request
from trtsub.serving.model_source import ModelSource
from trtsub.serving.providers import Providers
from trtsub.serving.recording import recorder_for
from trtsub.serving.replay import RunCaller
from trtsub.serving.request_screen import RequestScreen
from trtsub.serving.settings import Settings

_Answer = TypeVar("_Answer")


class Router:
    """All that trtsub adds to a session. It does not keep the session alive."""

    def __init__(
        self,
        model: ModelSource,
        bundle: Path | None,
        options: Mapping[str, Any],
        screen: RequestScreen,
        run_caller: RunCaller,
    ) -> None:
        self.screen, self.counts, self.first_pid = screen, DropInCounts(), os.getpid()
        self._model, self._bundle, self._options = model, bundle, options
        self._run_caller, self._is_closed = run_caller, False
        # By process, since a fork needs its own.
        self._all_engines: dict[int, Engines] = {}

    def open(self, providers: Providers) -> None:
        self._providers, self._settings = providers, self._settings_with(providers)
        self.device_tensors = DeviceTensors(self._settings)
        self._fallbacks = Fallbacks(self._settings.fallback, self._model.name, "ONNX Runtime")
        self._join_this_process()
        given = self._model, self._settings, self.counts, self._run_caller, self._tally
        self._engines = self._all_engines[os.getpid()] = Engines(*given)
        self._engines.open(self._bundle)

    def follow(self, providers: Providers) -> None:
        """Takes over the new providers, after the caller has set them again."""
        earlier = self._providers
        if providers.tensorrt and providers.tensorrt != earlier.tensorrt and not self._is_closed:
            self.engines.close()
            self.device_tensors.close()
            self.open(providers)
        elif earlier.has_gpu and not providers.has_gpu:
            # The program is leaving the GPU.
            self.engines.close()

    @property
    def engines(self) -> Engines:
        if (inherited := self._engines).pid != os.getpid():
            self._join_this_process()
            # Of several threads that get here together, all use the first one's.
            new = inherited.for_a_fork(self._tally)
            self._engines = self._all_engines.setdefault(os.getpid(), new)
        return self._engines

    def answer(
        self,
        given: object,
        run_options: Any,
        on_engines: Callable[[Session, Request], _Answer],
        on_onnx_runtime: Callable[[], _Answer],
    ) -> _Answer:
        """The path of every request. `given` is None for one whose inputs engines cannot read."""
        engines, tensors = self._engines, self.device_tensors
        if engines.pid != os.getpid():
            engines = self.engines
        feed, cause = self.screen.feed_for_engines(given, run_options)
        segment, serving = NO_ENGINE, engines.serving
        if not cause:
            try:
                if serving is None or serving.trials_left:
                    serving = engines.proved_for(partial(tensors.on_host, feed))
                if serving:
                    answer = on_engines(serving.session, feed)
                    self._tally.counts[SERVED] += 1
                    if monotonic() >= serving.next_comparison:
                        engines.compare_later(serving, partial(tensors.on_host, feed))
                    if self._recorder:
                        self._recorder.note(tensors.on_host(feed))
                    return answer
            except Refused as refusal:
                segment, cause = refusal.args[:2]
                self._fallbacks.allow(*refusal.args)
            except RequestError:
                # They have just been replaced, or else ONNX Runtime has its own answer or error.
                pass
        answer = on_onnx_runtime()
        self.count_unserved(segment, cause)
        if cause == OUT_OF_RANGE:
            engines.note_out_of_range(tensors.on_host(feed))
        elif cause == OVERFLOW:
            engines.note_overflow(tensors.on_host(feed))
        elif not cause:
            engines.note_unserved(partial(tensors.on_host, feed))
        if self._recorder and feed:
            self._recorder.note(tensors.on_host(feed))
        return answer

    def count_unserved(self, segment: str, cause: str) -> None:
        self.counts.unserved[segment, cause] += 1
        self._tally.counts[UNSERVED] += 1

    def close(self) -> None:
        self._is_closed = True
        self.engines.close()
        self.device_tensors.close()
        if self._recorder:
            self._recorder.finish()

    def end(self, how: Callable[[Engines], None]) -> None:
        """For a session that nobody closed. A fork that never used it has nothing to end."""
        if engines := self._all_engines.get(os.getpid()):
            how(engines)

    def _settings_with(self, providers: Providers) -> Settings:
        try:
            return Settings.read(self._options, providers.as_options(self.screen.dynamic_inputs))
        except OptionError as error:
            # This raises if the fault is in trtsub's own options.
            settings = Settings.read(self._options)
            warnings.warn(f"trtsub ignores the providers' options: {error}", stacklevel=4)
            return settings

    def _join_this_process(self) -> None:
        """Finds the tally and the recorder that this process has for the model."""
        self._tally, self._recorder = exec_folder.tally_for(self._model), None
        if (parent := self._settings.record) and not self._bundle:
            options, finishes = self._settings.of_compile, exec_folder.current() is None
            self._recorder = recorder_for(self._model, parent, options, finishes)
        if self._recorder:
            self._tally.note(recording=(self._recorder.folder, self._recorder.options))
