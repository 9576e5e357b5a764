"""Sends each request of a drop-in session to its engines, or else to ONNX Runtime."""

import os
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any, TypeVar

from trtsub.dropin import machine
from trtsub.dropin.bundles.recording import recorder_for
from trtsub.dropin.caller import Caller
from trtsub.dropin.counts import NO_ENGINE, SLOWER, DropInCounts
from trtsub.dropin.device_tensors import DeviceTensors
from trtsub.dropin.engines.states import FINAL, State
from trtsub.dropin.engines.switching import Engines
from trtsub.dropin.exec import folder as exec_folder
from trtsub.dropin.exec.folder import SERVED, TOO_SLOW, UNSERVED
from trtsub.dropin.kept_requests import Request
from trtsub.dropin.model_source import ModelSource
from trtsub.dropin.providers import Providers
from trtsub.dropin.request_screen import RequestScreen
from trtsub.dropin.settings import Settings
from trtsub.errors import OptionError, RequestError
from trtsub.runtime.fallbacks import FAILED_CHECK, OUT_OF_RANGE, OVERFLOW, Fallbacks, Refused
from trtsub.runtime.session import Session

_Answer = TypeVar("_Answer")
_Names = Sequence[str] | None
# The states that `stats()` counts as a cause of their own.
_CAUSES = {State.SLOWER: SLOWER, State.FAILED_CHECK: FAILED_CHECK}


class Router:
    """All that trtsub adds to a session. It does not keep the session alive."""

    def __init__(
        self,
        model: ModelSource,
        bundle: Path | None,
        options: Mapping[str, Any],
        screen: RequestScreen,
        session: weakref.ref[Any],
    ) -> None:
        self.screen, self.counts, self.first_pid = screen, DropInCounts(), os.getpid()
        self._model, self._bundle, self._options = model, bundle, options
        self._session, self._is_closed = session, False
        # By process, since a fork needs its own.
        self._all_engines: dict[int, Engines] = {}

    def open(self, providers: Providers) -> None:
        self._providers, self._settings = providers, self._settings_with(providers)
        self.device_tensors = DeviceTensors(self._settings, providers.user_stream)
        self.caller = Caller(self._session, self.device_tensors)
        self._fallbacks = Fallbacks(self._settings.fallback, self._model.name, "ONNX Runtime")
        self._join_this_process()
        given = self._model, self._settings, self.counts, self.caller, self._tally
        self._engines = self._all_engines[os.getpid()] = Engines(*given)
        self._engines.open(self._bundle)
        if machine.is_about_to_fork():
            os.register_at_fork(after_in_child=partial(_load_in_a_worker, weakref.ref(self)))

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
        self.device_tensors.user_stream = providers.user_stream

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
        names: _Names,
        given: object,
        run_options: Any,
        on_engines: Callable[[Session, _Names, Request], _Answer],
        on_onnx_runtime: Callable[[_Names, Any, Any], _Answer],
        is_bound: bool = False,
    ) -> _Answer:
        """The path of every request. `given` is None for one whose inputs engines cannot read.

        The two callbacks get the request as arguments, since making closures slows a short model.
        """
        engines, tensors = self._engines, self.device_tensors
        # Testing for a fork costs a system call, so it is skipped while engines serve. They make
        # that test themselves and raise RequestError, which is handled below.
        if (not engines.serving or tensors.user_stream) and engines.pid != os.getpid():
            engines = self.engines
        started, serving = monotonic(), engines.serving
        if not (serving or self._recorder):
            if (slower := engines.set_aside) and not slower.is_due(started):
                # This is `count_unserved` written out: a call shows in a short model's time.
                answer = on_onnx_runtime(names, given, run_options)
                self.counts.unserved[NO_ENGINE, SLOWER] += 1
                self._tally.counts[TOO_SLOW] += 1
                return answer
            if engines.state in FINAL:
                answer = on_onnx_runtime(names, given, run_options)
                self.count_unserved(NO_ENGINE, _CAUSES.get(engines.state, ""))
                return answer
        segment, (feed, cause) = NO_ENGINE, self.screen.feed_for_engines(given, run_options)
        if not cause:
            try:
                if not serving:
                    serving = engines.proved_for(partial(tensors.on_host, feed))
                    started = monotonic()
                if serving:
                    if tensors.user_stream:
                        tensors.wait_for_the_user(feed, is_bound)
                        started = monotonic()
                    answer = on_engines(serving.session, names, feed)
                    self._tally.counts[SERVED] += 1
                    if serving.is_due(started):
                        seconds = monotonic() - started
                        engines.replay(serving, feed, tensors.on_host, seconds, by_engines=True)
                    if self._recorder:
                        self._recorder.note(feed, tensors.on_host)
                    return answer
            except Refused as refusal:
                segment, cause = refusal.args[:2]
                self._fallbacks.allow(*refusal.args)
            except RequestError:
                if engines is not self.engines:
                    # The process has forked, and its own engines are yet to be asked.
                    sides = on_engines, on_onnx_runtime
                    return self.answer(names, given, run_options, *sides, is_bound)
                # They have just been replaced, or else ONNX Runtime has its own answer or error.
        answer, engines = on_onnx_runtime(names, given, run_options), self.engines
        self.count_unserved(segment, cause or _CAUSES.get(engines.state, ""))
        self._note_unserved(engines, feed, cause, started)
        return answer

    def _note_unserved(self, engines: Engines, feed: Request, cause: str, started: float) -> None:
        on_host = self.device_tensors.on_host
        if cause == OUT_OF_RANGE:
            engines.note_out_of_range(partial(on_host, feed))
        elif cause == OVERFLOW:
            engines.note_overflow(on_host(feed))
        elif not cause and engines.state is State.SLOWER:
            if (loaded := engines.loaded) and loaded.is_due(started):
                engines.replay(loaded, feed, on_host, monotonic() - started, by_engines=False)
        elif not cause:
            engines.note_unserved(feed, on_host)
        if self._recorder and feed:
            self._recorder.note(feed, on_host)

    def count_unserved(self, segment: str, cause: str) -> None:
        self.counts.unserved[segment, cause] += 1
        self._tally.counts[TOO_SLOW if cause == SLOWER else UNSERVED] += 1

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


def _load_in_a_worker(router: weakref.ref[Router]) -> None:
    """After each fork of a server that has loaded its application first."""
    if (found := router()) and machine.is_a_new_worker():
        found.engines.load_early()
