"""Decides which engines serve a drop-in session: those that agree with the caller's own session,
and are not clearly slower.
"""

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
from trtsub.backends.runtime_protocol import NoDevice
from trtsub.dropin import machine
from trtsub.dropin.bundles.bundle_finder import BundleFinder, FoundBundle, Origin
from trtsub.dropin.caller import Caller
from trtsub.dropin.counts import DropInCounts
from trtsub.dropin.engines.background import BackgroundTask
from trtsub.dropin.engines.replay import ComparedSession, Difference, UnequalAnswers
from trtsub.dropin.engines.states import FINAL, State
from trtsub.dropin.engines.timings import is_slower
from trtsub.dropin.exec.folder import SERVED, Tally
from trtsub.dropin.kept_requests import Request, ToHost
from trtsub.dropin.model_source import ModelSource
from trtsub.dropin.settings import Settings
from trtsub.errors import EngineError, Error, FallbackWarning, printable
from trtsub.runtime.engines import backend_of
from trtsub.runtime.fallbacks import FAILED_CHECK, Refused
from trtsub.runtime.loading import load_without_fallbacks
from trtsub.values import is_finite

_log = logging.getLogger("trtsub")


class Engines:
    """Loads a session's bundles in one process, and takes them through the states."""

    def __init__(
        self,
        model: ModelSource,
        settings: Settings,
        counts: DropInCounts,
        caller: Caller,
        tally: Tally,
    ) -> None:
        self.state, self.pid = State.WAITING, os.getpid()
        # What the state has: the bundle in FOUND, and the engines in the three that follow it.
        self._found: FoundBundle | None = None
        self.loaded: ComparedSession | None = None
        # The first is `loaded` in the state SERVING, and the second in SLOWER. Otherwise each is
        # None. A request reads these, which is quicker than comparing the state.
        self.serving: ComparedSession | None = None
        self.set_aside: ComparedSession | None = None
        self._model, self._settings, self._counts = model, settings, counts
        self._caller, self._tally = caller, tally
        self._finder = BundleFinder(model, settings, self._receive, self._give_up)
        self._compiler, self._comparing = self._finder.compiler, BackgroundTask()
        self._changing, self._loading = threading.RLock(), threading.RLock()
        self._timing, self._may_use_gpu = threading.Lock(), False

    def open(self, bundle: Path | None) -> None:
        # With fallback="error", a bundle that cannot run must raise now, so it is loaded now.
        must_raise_now = bundle is not None and self._settings.fallback == "error"
        self._may_use_gpu = must_raise_now or machine.is_a_servers_worker()
        self._offer(self._finder.open(bundle))
        self._compiler.task.wait(None if self._settings.wait else 0)
        self._put_on_trial()

    def for_a_fork(self, tally: Tally) -> "Engines":
        """A new one for a forked process, where the parent's threads, locks and engines are
        unusable.
        """
        new = Engines(self._model, self._settings, self._counts, self._caller, tally)
        new._finder.take_over(self._finder)
        if self.state in FINAL:
            new._enter(State.CLOSED if self.state is State.CLOSED else State.GAVE_UP)
        else:
            new._offer(self._found or new._finder.stored())
        return new

    def load_early(self) -> None:
        """For a server's new worker. ONNX Runtime answers a request that comes meanwhile."""
        self._may_use_gpu = True
        self._comparing.start(self._put_on_trial)

    def proved_for(self, feed: Callable[[], Request]) -> ComparedSession | None:
        """The engines that may answer this request, in any state but SERVING.

        `feed` gives it in host memory. Raises RequestError or Refused if it is not one for them.
        """
        if self.state in FINAL or self.state is State.SLOWER:
            return None
        wait = self._settings.wait
        self._may_use_gpu = self._may_use_gpu or not machine.is_about_to_fork()
        self._put_on_trial(blocking=wait)
        if wait and self.state is State.WAITING and self._compiler.may_deliver_soon:
            # A request that the model refuses must not become a sample.
            self._caller.all_outputs(on_host := feed())
            self.note_unserved(on_host, dict)
            self.wait(None)
        if self.state is not State.ON_TRIAL or not (trial := self.loaded):
            return self.serving
        if not self._comparing.is_running:
            had_agreed = trial.has_agreed
            if not (answers := trial.unequal_answers(feed())):
                self._note_agreement(trial, had_agreed)
                return trial
            # Finding the cause takes seconds, and ONNX Runtime answers meanwhile.
            self._comparing.start(partial(self._settle_trial, trial, answers))
        self._comparing.wait(None if wait else 0)
        return self.serving

    def note_unserved(self, feed: Request, to_host: ToHost) -> None:
        """Takes note of a request that ONNX Runtime answered because no engine was loaded."""
        if self.state is State.WAITING and not self._compiler.is_finished:
            self._finder.keep(feed, to_host)
            self._offer(self._finder.reopen_or_compile())

    def note_out_of_range(self, feed: Callable[[], Request]) -> None:
        self._finder.note_miss(feed, is_out_of_range=True)

    def note_overflow(self, feed: Request) -> None:
        """A request that is not finite itself would teach the next compile nothing."""
        if all(map(is_finite, feed.values())):
            self._finder.note_miss(lambda: feed, is_out_of_range=False)

    def replay(
        self,
        loaded: ComparedSession,
        feed: Request,
        to_host: ToHost,
        seconds: float,
        by_engines: bool,
    ) -> None:
        """For a request that was due, and has been answered in that many seconds."""
        is_paused = time.monotonic() < loaded.paused_until
        is_alone = not self._comparing.is_running and self._timing.acquire(blocking=False)
        try:
            if (
                is_alone
                and loaded.timings.takes_this_request()
                and loaded.time(feed, seconds, by_engines)
            ):
                self._judge_speed(loaded)
        finally:
            if is_alone:
                self._timing.release()
        if not is_paused:
            loaded.pause_replays(since=(started := time.monotonic()))
            if not self._comparing.is_running:
                copied = copy.deepcopy(to_host(feed))
                self._comparing.start(partial(self._compare, loaded, copied, started))

    def wait(self, timeout: float | None, needs_no_request: bool = False) -> bool:
        self._may_use_gpu = self._may_use_gpu or not machine.is_about_to_fork()
        if needs_no_request and self.state is State.WAITING:
            self._offer(self._finder.reopen_or_compile())
        deadline = None if timeout is None else time.monotonic() + timeout
        # A comparison may start a compile.
        for task in self._comparing, self._compiler.task:
            task.wait(deadline and max(0, deadline - time.monotonic()))
        self._put_on_trial()
        return self.state in (State.ON_TRIAL, State.SERVING)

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
        self._enter(State.CLOSED)

    def _enter(
        self, state: State, loaded: ComparedSession | None = None, found: FoundBundle | None = None
    ) -> None:
        """Only this changes the state. It closes the engines that the new state does not keep.

        A change that `states.py` forbids was overtaken by another thread, and is ignored.
        """
        with self._changing:
            dropped = loaded
            if self.state.may_become(state):
                dropped, self.serving = self.loaded, loaded if state is State.SERVING else None
                self.set_aside = loaded if state is State.SLOWER else None
                self.state, self.loaded, self._found = state, loaded, found
            is_kept = dropped is self.loaded
        if dropped and not is_kept:
            dropped.session.close()

    def _move(self, loaded: ComparedSession, state: State) -> bool:
        """Changes the state of these engines, unless others have taken their place."""
        with self._changing:
            if is_current := self.loaded is loaded:
                self._enter(state, None if state is State.WAITING else loaded)
        return is_current

    def _offer(self, found: FoundBundle | None) -> None:
        if found:
            self._enter(State.FOUND, found=found)

    def _put_on_trial(self, blocking: bool = True) -> None:
        if self._found and self._loading.acquire(blocking):
            try:
                if (found := self._found) and (loaded := self._load(found)):
                    self._enter(State.ON_TRIAL, loaded)
            finally:
                self._loading.release()

    def _receive(self, found: FoundBundle) -> None:
        """On the compiler's thread. Earlier engines serve until these have passed the replay."""
        with self._loading:
            self._offer(found)
            if not (loaded := self._load(found)):
                return
            for feed in self._finder.kept.all():
                if difference := loaded.difference(feed):
                    loaded.session.close()
                    self._reject(difference, feed)
                    self._drop(found)
                    return
            self._enter(State.ON_TRIAL, loaded)
            self._note_agreement(loaded, had_agreed=False)

    def _load(self, found: FoundBundle) -> ComparedSession | None:
        """A GPU is left alone until no fork can follow, since CUDA does not survive one."""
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
            try:
                self._note_load_failure(found, error)
            finally:
                self._drop(found)
            return None
        self._finder.note_tried(bundle)
        self._counts.bundles.append(session.stats_source)
        metric = self._settings.of_compile.get("metric")
        return ComparedSession(session, found, metric, self._caller, self._comparing, self._counts)

    def _drop(self, found: FoundBundle) -> None:
        if self._found is found:
            self._enter(State.WAITING)

    def _note_load_failure(self, found: FoundBundle, error: Exception) -> None:
        why = error.detail if isinstance(error, Refused) else str(error)
        if found.origin is Origin.GIVEN and self._settings.fallback == "error":
            raise EngineError(f"{why.rstrip('.')}, and fallback is 'error'.") from error
        if is_short_of_memory(why):
            self._compiler.pause()
        elif found.origin is Origin.CACHED and not isinstance(error, NoDevice):
            # It is compiled again, as it must be after an upgrade of the backend.
            self._finder.note_tried(found.bundle)
        elif isinstance(error, Refused) and error.cause == FAILED_CHECK:
            self._give_up(f"an engine fails its check {why}", State.FAILED_CHECK)
        else:
            self._give_up(f"its engines cannot run here: {why}")

    def _note_agreement(self, trial: ComparedSession, had_agreed: bool) -> None:
        if not trial.trials_left and self.state is State.ON_TRIAL:
            self._move(trial, State.SERVING)
        if trial.has_agreed and not had_agreed:
            _log.info("Engines now serve %s, %s.", self._model.name, trial.found.origin.value)

    def _settle_trial(self, trial: ComparedSession, answers: UnequalAnswers) -> None:
        had_agreed = trial.has_agreed
        if not (difference := trial.judged(answers)):
            self._note_agreement(trial, had_agreed)
        elif self._move(trial, State.WAITING):
            self._reject(difference, answers.feed)

    def _compare(self, loaded: ComparedSession, feed: Request, started: float) -> None:
        difference = loaded.difference(feed)
        loaded.pause_replays(since=started, is_set_aside=self.set_aside is loaded)
        cannot_be_mended = loaded.is_often_off and not self._finder.can_compile
        is_final = difference and (difference.is_gross or cannot_be_mended)
        if difference and is_final and self._move(loaded, State.WAITING):
            self._reject(difference, feed)
        elif difference:
            self._finder.note_miss(lambda: feed, is_out_of_range=False)
        elif self._settings.weighs_speed and loaded.replay_times:
            loaded.timings.hint(loaded.replay_times, self.state is not State.SLOWER)

    def _judge_speed(self, loaded: ComparedSession) -> None:
        times, was = loaded.timings.mean, self.state is State.SLOWER
        self._tally.note(times=times)
        if loaded.timings.left_in_the_round or not self._settings.weighs_speed:
            return
        if is_slower(times, self._tally.counts[SERVED], was) != was:
            serving = State.ON_TRIAL if loaded.trials_left else State.SERVING
            self._move(loaded, serving if was else State.SLOWER)
            if was:
                loaded.timings.start_again()
            _log.info(
                "%s %s: a request takes %.3g ms on engines, and %.3g ms on ONNX Runtime.",
                self._model.name,
                "is back on its engines" if was else "goes back to ONNX Runtime",
                *(1e3 * each for each in times),
            )

    def _reject(self, difference: Difference, feed: Request) -> None:
        why = f"its engines are not used, since on one request {difference.description}"
        if difference.blames_the_bundle:
            self._finder.forget_cached()
        if difference.is_gross or not self._finder.can_compile:
            self._give_up(why)
        else:
            self._finder.pin(feed)
            self._warn(f"{why}. That request is a sample of the next compile")

    def _give_up(self, why: str, state: State = State.GAVE_UP) -> None:
        """There will be no new bundle. Engines that are loaded stay."""
        self._compiler.task.stop()
        self._finder.kept.clear()
        if not self.loaded:
            self._enter(state)
        self._warn(why)

    def _warn(self, why: str) -> None:
        if not self._comparing.is_stopped:
            state = "keeps the engines that it has" if self.loaded else "runs on ONNX Runtime"
            message = f"{self._model.name} {state}: {printable(' '.join(why.split()).rstrip('.'))}."
            warnings.warn(message, FallbackWarning, stacklevel=3)
