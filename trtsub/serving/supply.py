"""Gets a session its engines: from a bundle, the cache or a compile, and again when they miss."""

import contextlib
import logging
import os
import shutil
import tempfile
import threading
import time
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trtsub.backends.cuda import device
from trtsub.backends.failures import is_short_of_memory
from trtsub.backends.protocol import NoDevice
from trtsub.bundle.manifest import Manifest
from trtsub.bundle.reading import read_manifest
from trtsub.errors import EngineError, Error, FallbackWarning, printable
from trtsub.runtime.fallbacks import Fallbacks
from trtsub.runtime.loading import load
from trtsub.runtime.session import Session, fallbacks_of
from trtsub.serving.bundle_cache import BundleCache, digest_of
from trtsub.serving.job import DEVICE_IS_FULL, NEEDS_A_REQUEST, Job, Order
from trtsub.serving.kept_requests import KeptRequests
from trtsub.serving.settings import Settings

_MISSES_TO_WIDEN = 3
_MOST_COMPILES = 4
# After a full device, the wait before the next try. It doubles each time, up to a limit.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 30, 900
_log = logging.getLogger("trtsub")


@dataclass(eq=False)
class Serving:
    session: Session
    fallbacks: Fallbacks
    requests: int = 0


class Supply:
    def __init__(self, model: Path | bytes, is_dynamic: bool, settings: Settings) -> None:
        self.serving: Serving | None = None
        # Each bundle that has served, and the requests that none did.
        self.history: list[Serving] = []
        self.unserved = 0
        self.name = printable(model.name) if isinstance(model, Path) else "model.onnx"
        self._model = model if isinstance(model, bytes) else model.absolute()
        self._settings, self._is_dynamic = settings, is_dynamic
        self._kept = KeptRequests()
        self._had: Manifest | None = None
        self._misses = self._compiles = 0
        self._is_over, self._pid = False, os.getpid()
        # The garbage collector may call `stop` on a thread that holds it.
        self._lock = threading.RLock()
        self._thread: threading.Thread | None = None
        # Not `Thread.join`: once Ctrl-C has interrupted that, Python takes the thread for ended.
        self._done = threading.Event()
        self._done.set()
        self._job: Job | None = None
        self._pause = self._paused_until = 0.0

    def open(self, is_bundle: bool) -> None:
        model, settings = self._model, self._settings
        if isinstance(model, Path) and is_bundle:
            self._is_over = True
            self._serve(load(model, **settings.of_load))
        elif (gpu := self._find_gpu()) is not None:
            self._digest = digest_of(model)
            self._cache = self._open_cache(gpu)
            self._load_from_the_cache()
            if settings.has_ranges and not self.serving:
                self._start()
                if settings.wait:
                    self.wait(None)

    @property
    def is_inherited(self) -> bool:
        """After a fork, neither the engines nor the locks can be used."""
        return os.getpid() != self._pid

    def providers(self) -> list[str]:
        serving = None if self.is_inherited else self.serving
        return serving.session.get_providers() if serving else ["CPUExecutionProvider"]

    def note_request(self, feed: Mapping[str, Any]) -> bool:
        """For one that ONNX Runtime has answered. True if engines are to answer it instead."""
        if not (self._is_over or self.serving or self.is_inherited):
            self._keep(feed, is_miss=False)
            self._start()
            if self._settings.wait and self.wait(None):
                return True
        self.unserved += 1
        return False

    def note_miss(self, feed: Mapping[str, Any]) -> None:
        if not (self._is_over or "profiles" in self._settings.of_compile):
            self._keep(feed, is_miss=True)
            self._misses += 1
            if self._misses >= _MISSES_TO_WIDEN:
                self._start()

    def wait(self, timeout: float | None) -> bool:
        if not (self.serving or self._is_dynamic):
            self._start()
        if not self.is_inherited:
            self._done.wait(timeout)
        return len(self.providers()) > 1

    def stats(self) -> dict[str, dict[str, Any]]:
        """Counts add up over every bundle that has served. `missed` is the latest one's."""
        whole = {"kind": "cpu", "engine_runs": 0, "cpu_runs": self.unserved, "seconds": 0.0}
        total = {"onnxruntime": whole | {"fallbacks": {}, "missed": []}}
        for serving in self.history:
            total = _added(total, serving.session.stats())
        return total

    def stop(self) -> None:
        if not self.is_inherited:
            with self._lock:
                self._is_over = True
                if self._job:
                    self._job.kill()
            if self._thread is not threading.current_thread():
                self._done.wait()
            self._kept.clear()

    def close(self) -> None:
        """Only the counts remain."""
        self.stop()
        self._model = b""
        serving, self.serving = self.serving, None
        if serving:
            serving.session.close()

    def _keep(self, feed: Mapping[str, Any], is_miss: bool) -> None:
        try:
            self._kept.add(feed, is_miss)
        except Exception as error:
            self.give_up(f"its requests cannot be copied for the process that compiles: {error}")

    def _find_gpu(self) -> str | None:
        """What tells this machine's plans from another's. None if engines cannot run here."""
        backend = self._settings.of_compile["backend"]
        try:
            return "" if backend == "openvino" else device.open_device(*self._settings.gpu).name
        except (NoDevice, Error) as absent:
            remedy = "; backend='openvino' gives engines that need no GPU" * (backend == "auto")
            self.give_up(f"nothing is built, since {str(absent).rstrip('.')}{remedy}")
            return None

    def _open_cache(self, gpu: str) -> BundleCache | None:
        folder = self._model.parent if isinstance(self._model, Path) else Path.cwd()
        store, options = self._settings.store, self._settings.of_compile
        try:
            return BundleCache.of(store, self._digest, folder, options, gpu) if store else None
        except Exception as error:
            self.give_up(f"its options cannot be sent to the process that compiles: {error}")
            return None

    def _load_from_the_cache(self) -> None:
        # A bundle that does not load, as after an upgrade of the backend, is compiled again.
        with contextlib.suppress(Error, OSError), self._scratch() as bundle:
            if self._cache and self._cache.fetch(self._cache.key(), bundle):
                self._load(bundle, "from the cache")

    def _start(self) -> None:
        is_due = time.monotonic() >= self._paused_until
        if is_due and self._done.is_set() and not self.is_inherited:
            # No thread starts while Python exits, and the request must not fail for that.
            with self._lock, contextlib.suppress(RuntimeError):
                if self._done.is_set() and not self._is_over:
                    done = threading.Event()
                    self._thread = threading.Thread(None, self._work, "trtsub", [done], daemon=True)
                    self._thread.start()
                    self._done = done

    def _work(self, done: threading.Event) -> None:
        try:
            failure = self._compile()
            if failure == NEEDS_A_REQUEST and self._kept:
                failure = self._compile()
        except Exception as error:
            failure = str(error)
        try:
            if failure == DEVICE_IS_FULL:
                self._try_again_later()
            elif failure not in ("", NEEDS_A_REQUEST) and not self._is_over:
                self.give_up(f"its compile failed: {failure}")
        finally:
            self._misses = 0
            done.set()

    def _try_again_later(self) -> None:
        is_first = not self._pause
        self._pause = min(2 * self._pause or _FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)
        self._paused_until = time.monotonic() + self._pause
        if is_first:
            message = f"{self.name} gets no new engines for now: {DEVICE_IS_FULL}."
            warnings.warn(f"{message} A later request tries again.", FallbackWarning, stacklevel=2)

    def _compile(self) -> str:
        with self._scratch() as bundle, contextlib.ExitStack() as until_loaded:
            with self._lock:
                if self._is_over:
                    return ""
                self._job = Job(bundle.parent)
                # While it lives, it removes the folder if this process is killed.
                until_loaded.callback(self._job.close)
            _log.info("Compiling %s in another process.", self.name)
            failure = self._job.run(lambda: self._order(bundle))
            if not (failure or self._is_over):
                if not self._load(bundle, "after a compile"):
                    return DEVICE_IS_FULL
                self._compiles += 1
                if self._compiles == _MOST_COMPILES:
                    self._is_over = True
                    self._kept.clear()
        return failure

    def _order(self, bundle: Path) -> Order:
        model, requests = self._model, self._kept.all()
        if isinstance(model, bytes):
            bundle.with_suffix(".onnx").write_bytes(model)
            model = bundle.with_suffix(".onnx")
        learns = self.serving is not None or not self._settings.has_ranges
        options = self._settings.of_compile
        return Order(model, self._digest, bundle, options, requests, learns, self._had, self._cache)

    def _load(self, bundle: Path, whence: str) -> bool:
        """False if the device is too full for all its engines."""
        had, self._had = self._had, read_manifest(bundle)
        if not any(each.engine for each in self._had.program.walk()):
            self.give_up("none of its nodes goes into an engine; `trtsub explain` says why")
            return True
        try:
            session = load(bundle, **self._settings.of_load)
            if is_short_of_memory(failure := fallbacks_of(session).latest_failure):
                # That engine would stay on the CPU for as long as this session served.
                session.close()
                raise EngineError(failure)
        except EngineError as error:
            if not is_short_of_memory(str(error)):
                raise
            self._had = had
            return False
        self._serve(session)
        self._pause = 0
        _log.info("Engines now serve %s, %s.", self.name, whence)
        return True

    def _serve(self, session: Session) -> None:
        earlier, self.serving = self.serving, Serving(session, fallbacks_of(session))
        self.history.append(self.serving)
        if earlier:
            earlier.session.close()

    def give_up(self, why: str) -> None:
        self._is_over = True
        self._kept.clear()
        state = "keeps the engines that it has" if self.serving else "runs on the CPU"
        message = f"{self.name} {state}: {printable(' '.join(why.split()).rstrip('.'))}."
        warnings.warn(message, FallbackWarning, stacklevel=3)

    @contextlib.contextmanager
    def _scratch(self) -> Iterator[Path]:
        """The path for a bundle. A session holds what it needs, so the folder can go."""
        folder = tempfile.mkdtemp(prefix="trtsub-")
        try:
            yield Path(folder, f"{Path(self.name).stem[:100]}.trtsub")
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def _added(earlier: Any, later: Any) -> Any:
    if isinstance(later, dict):
        return earlier | {k: _added(earlier[k], v) if k in earlier else v for k, v in later.items()}
    return earlier + later if isinstance(later, int | float) else later
