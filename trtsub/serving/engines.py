"""Decides which engines serve a drop-in session: only those that agree with the caller's own."""

import copy
import logging
import os
import threading
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

from trtsub.backends.failures import is_short_of_memory
from trtsub.backends.protocol import NoDevice
from trtsub.errors import EngineError, Error, FallbackWarning, printable
from trtsub.runtime.engines import backend_of
from trtsub.runtime.fallbacks import Refused
from trtsub.runtime.loading import load_without_fallbacks
from trtsub.serving import machine
from trtsub.serving.background import BackgroundTask
from trtsub.serving.background_compiler import State
from trtsub.serving.bundle_finder import CACHED, GIVEN, BundleFinder, FoundBundle
from trtsub.serving.counts import DropInCounts
from trtsub.serving.exec_folder import Tally
from trtsub.serving.kept_requests import Request
from trtsub.serving.model_source import ModelSource
from trtsub.serving.replay import ComparedSession, Difference, RunCaller, UnequalAnswers
from trtsub.serving.settings import Settings
from trtsub.values import is_finite

_log = logging.getLogger("trtsub")


class Engines:
    """Loads a session's bundles in one process, and lets each serve while its answers hold."""

    def __init__(
        self,
        model: ModelSource,
        settings: Settings,
        counts: DropInCounts,
        run_caller: RunCaller,
        tally: Tally,
    ) -> None:
        self.serving: ComparedSession | None = None
        self.pid = os.getpid()
        self._model, self._settings, self._counts = model, settings, counts
        self._run_caller, self._tally = run_caller, tally
        self._finder = BundleFinder(model, settings, self._receive, self._give_up)
        self._compiler, self._comparing = self._finder.compiler, BackgroundTask()
        self._unloaded: FoundBundle | None = None
        self._loading = threading.RLock()
        self._may_use_gpu = False

    def open(self, bundle: Path | None) -> None:
        # With fallback="error", a bundle that cannot run must raise now, so it is loaded now.
        self._may_use_gpu = bundle is not None and self._settings.fallback == "error"
        found = self._finder.open(bundle)
        self._compiler.task.wait(None if self._settings.wait else 0)
        self._unloaded = self._unloaded or found
        self._put_on_trial()

    def for_a_fork(self, tally: Tally) -> "Engines":
        """A new one for a forked process, where the parent's threads, locks and engines are
        unusable.
        """
        new = Engines(self._model, self._settings, self._counts, self._run_caller, tally)
        new._finder.take_over(self._finder)
        if self.serving or not self._compiler.task.is_stopped:
            new._unloaded = self._unloaded or new._finder.stored()
        return new

    def proved_for(self, feed: Callable[[], Request]) -> ComparedSession | None:
        """The engines that may answer this request, while none have proved themselves.

        `feed` gives it in host memory. Raises RequestError or Refused if it is not one for them.
        """
        wait = self._settings.wait
        self._may_use_gpu = self._may_use_gpu or not machine.is_about_to_fork()
        self._put_on_trial(blocking=wait)
        if wait and not self.serving and self._compiler.state in (State.IDLE, State.COMPILING):
            # A request that the model refuses must not become a sample.
            self._run_caller(feed())
            self.note_unserved(feed)
            self.wait(None)
        trial = self.serving
        if not (trial and trial.trials_left):
            return trial
        if not self._comparing.is_running:
            if not (answers := trial.unequal_answers(feed())):
                self._announce(trial)
                return trial
            # Finding the cause takes seconds, and ONNX Runtime answers meanwhile.
            self._comparing.start(partial(self._settle_trial, trial, answers))
        self._comparing.wait(None if wait else 0)
        return None if trial.trials_left else self.serving

    def note_unserved(self, feed: Callable[[], Request]) -> None:
        """Takes note of a request that ONNX Runtime answered because no engine was loaded."""
        if not (self.serving or self._unloaded or self._compiler.state is State.FINISHED):
            self._finder.keep(feed())
            self._reopen_or_compile()

    def note_out_of_range(self, feed: Request) -> None:
        self._finder.note_miss(feed, is_out_of_range=True)

    def note_overflow(self, feed: Request) -> None:
        """A request that is not finite itself would teach the next compile nothing."""
        if all(map(is_finite, feed.values())):
            self._finder.note_miss(feed, is_out_of_range=False)

    def compare_later(self, serving: ComparedSession, feed: Callable[[], Request]) -> None:
        serving.pause_comparing(since=(started := time.monotonic()))
        if not self._comparing.is_running:
            self._comparing.start(partial(self._compare, serving, copy.deepcopy(feed()), started))

    def wait(self, timeout: float | None, needs_no_request: bool = False) -> bool:
        self._may_use_gpu = self._may_use_gpu or not machine.is_about_to_fork()
        if needs_no_request and not (self.serving or self._unloaded):
            self._reopen_or_compile()
        deadline = None if timeout is None else time.monotonic() + timeout
        # A comparison may start a compile.
        for task in self._comparing, self._compiler.task:
            task.wait(deadline and max(0, deadline - time.monotonic()))
        self._put_on_trial()
        return self.serving is not None

    def stop(self) -> None:
        if os.getpid() == self.pid:
            tasks = self._comparing, self._compiler.task
            for task in tasks:
                task.stop()
            for task in tasks:
                task.wait()
            self._finder.kept.clear()

    def close(self) -> None:
        self.stop()
        self._unloaded = None
        self._serve(None)

    def _reopen_or_compile(self) -> None:
        if found := self._finder.reopen_or_compile():
            self._unloaded = found

    def _put_on_trial(self, blocking: bool = True) -> None:
        if self._unloaded and self._loading.acquire(blocking):
            try:
                if loaded := self._load():
                    self._serve(loaded)
            finally:
                self._loading.release()

    def _receive(self, found: FoundBundle) -> None:
        """On the compiler's thread. Earlier engines serve until these have passed the replay."""
        with self._loading:
            self._unloaded = found
            if not (loaded := self._load()):
                return
            for feed in self._finder.kept.all():
                if difference := loaded.difference(feed):
                    loaded.session.close()
                    self._reject(difference, feed)
                    return
            self._serve(loaded)
            self._announce(loaded)

    def _load(self) -> ComparedSession | None:
        """A GPU is left alone until the session is used, since its process may be about to fork."""
        if not (found := self._unloaded):
            return None
        bundle, uses_gpu = found.bundle, backend_of(found.bundle).uses_gpu
        if not self._may_use_gpu and (uses_gpu or machine.is_about_to_fork()):
            return None
        self._tally.note(report=self._finder.report)
        try:
            if not any(each.engine for each in bundle.manifest.program.walk()):
                self._give_up("none of its nodes goes into an engine; `trtsub explain` says why")
                return None
            if uses_gpu:
                machine.claim_gpu()
            session = load_without_fallbacks(bundle, self._settings.load_options)
        except (NoDevice, Error) as error:
            self._note_load_failure(found, error)
            return None
        finally:
            self._unloaded = None
        self._finder.note_tried(bundle)
        self._counts.bundles.append(session.stats_source)
        metric = self._settings.of_compile.get("metric")
        others = self._run_caller, self._comparing, self._counts
        return ComparedSession(session, found, metric, *others)

    def _note_load_failure(self, found: FoundBundle, error: Exception) -> None:
        why = error.detail if isinstance(error, Refused) else str(error)
        if found.origin == GIVEN and self._settings.fallback == "error":
            raise EngineError(f"{why.rstrip('.')}, and fallback is 'error'.") from error
        if is_short_of_memory(why):
            self._compiler.pause()
        elif found.origin == CACHED and not isinstance(error, NoDevice):
            # It is compiled again, as it must be after an upgrade of the backend.
            self._finder.note_tried(found.bundle)
        else:
            self._give_up(f"its engines cannot run here: {why}")

    def _serve(self, loaded: ComparedSession | None) -> None:
        earlier, self.serving = self.serving, loaded
        if earlier:
            earlier.session.close()

    def _announce(self, loaded: ComparedSession) -> None:
        if loaded.has_agreed and not loaded.is_announced:
            loaded.is_announced = True
            _log.info("Engines now serve %s, %s.", self._model.name, loaded.found.origin)

    def _settle_trial(self, trial: ComparedSession, answers: UnequalAnswers) -> None:
        if (difference := trial.judged(answers)) and self.serving is trial:
            self._serve(None)
            self._reject(difference, answers.feed)
        self._announce(trial)

    def _compare(self, serving: ComparedSession, feed: Request, started: float) -> None:
        difference = serving.difference(feed)
        serving.pause_comparing(since=started)
        if difference and difference.is_gross and self.serving is serving:
            self._serve(None)
            self._reject(difference, feed)
        elif difference:
            self._finder.note_miss(feed, is_out_of_range=False)

    def _reject(self, difference: Difference, feed: Request) -> None:
        why = f"its engines are not used, since on one request {difference.description}"
        if not difference.is_callers:
            self._finder.forget_cached()
        if difference.is_gross or not self._finder.can_compile:
            self._give_up(why)
        else:
            self._finder.keep(feed, is_pinned=True)
            self._warn(f"{why}. That request is a sample of the next compile")

    def _give_up(self, why: str) -> None:
        self._compiler.task.stop()
        self._finder.kept.clear()
        self._warn(why)

    def _warn(self, why: str) -> None:
        if not self._comparing.is_stopped:
            state = "keeps the engines that it has" if self.serving else "runs on ONNX Runtime"
            message = f"{self._model.name} {state}: {printable(' '.join(why.split()).rstrip('.'))}."
            warnings.warn(message, FallbackWarning, stacklevel=3)
