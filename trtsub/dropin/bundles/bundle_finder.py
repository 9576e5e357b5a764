"""Gets a session its next bundle: the user's own, one from the cache, or one that is compiled."""

import contextlib
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from functools import partial
from pathlib import Path

from trtsub.backends import BACKENDS
from trtsub.backends.runtime_protocol import NoDevice
from trtsub.bundle.manifest import Manifest
from trtsub.bundle.reading import Bundle, is_bundle, read_manifest
from trtsub.child import Died
from trtsub.dropin import machine
from trtsub.dropin.bundles.background_compiler import BackgroundCompiler
from trtsub.dropin.bundles.bundle_cache import BundleCache
from trtsub.dropin.bundles.compile_job import CompileOrder
from trtsub.dropin.kept_requests import KeptRequests, Request, ToHost
from trtsub.dropin.model_source import ModelSource
from trtsub.dropin.settings import Settings
from trtsub.errors import BundleError, Error, FallbackWarning, OptionError, printable

_KEPT_REQUESTS = 8
_MISSES_TO_COMPILE = 3


class Origin(Enum):
    GIVEN = "from its bundle"
    CACHED = "from the cache"
    COMPILED = "after a compile"


@dataclass(frozen=True)
class FoundBundle:
    bundle: Bundle
    origin: Origin


class BundleFinder:
    """`deliver` gets each bundle that is compiled, and `fail` the reason why there will be none."""

    def __init__(
        self,
        model: ModelSource,
        settings: Settings,
        deliver: Callable[[FoundBundle], None],
        fail: Callable[[str], None],
    ) -> None:
        self.compiler = BackgroundCompiler(
            model.name,
            self._order,
            lambda bundle: deliver(FoundBundle(bundle, Origin.COMPILED)),
            fail,
        )
        self.kept = KeptRequests(_KEPT_REQUESTS)
        # The user's own bundle, which is never compiled again.
        self.given: Path | None = None
        self._model, self._settings, self._fail = model, settings, fail
        self._cache: BundleCache | None = None
        self._tried: Manifest | None = None
        self._misses, self._has_outgrown_its_ranges = 0, False

    @property
    def report(self) -> Path | None:
        """A folder from which `trtsub explain` shows the latest bundle's report."""
        return self.given or (self._cache.report if self._cache else None)

    def open(self, bundle: Path | None) -> FoundBundle | None:
        """Returns a bundle that exists already, or starts a compile if the options have ranges."""
        if bundle:
            self.given = bundle
            return FoundBundle(Bundle(bundle), Origin.GIVEN)
        if self._settings.bundles and (found := self._match_in(self._settings.bundles)):
            return found
        if self._settings.require_bundles:
            raise OptionError("require_bundles needs `bundles`, the folder to find them in.")
        self._open_cache()
        if not (found := self.stored()) and self._settings.has_ranges:
            self.compiler.start()
        return found

    def take_over(self, parent: "BundleFinder") -> None:
        """In a fork: copies the parent's bundle path, cache and kept requests."""
        self.given, self._cache = parent.given, parent._cache
        for feed in parent.kept.all():
            self.kept.add(feed)
        if parent.compiler.task.is_stopped:
            self.compiler.task.stop()

    def stored(self) -> FoundBundle | None:
        if self.given:
            try:
                return FoundBundle(Bundle(self.given), Origin.GIVEN)
            except Error as error:
                self._fail(str(error))
        elif self._cache and (key := self._cache.key()):
            # A bundle holds its files open, so the folder can go.
            scratch = partial(
                tempfile.TemporaryDirectory, prefix="trtsub-", ignore_cleanup_errors=True
            )
            with contextlib.suppress(OSError), scratch() as folder:
                if bundle := self._cache.fetch(key, self._model.bundle_path(Path(folder))):
                    return FoundBundle(bundle, Origin.CACHED)
        return None

    def reopen_or_compile(self) -> FoundBundle | None:
        """Starts a compile, or reopens the user's own bundle if the device was full earlier."""
        if not self.given:
            self.compiler.start()
        return self.stored() if self.given and self.compiler.may_deliver_soon else None

    def note_tried(self, bundle: Bundle) -> None:
        """The next compile must build a new bundle, and not fetch this one from the cache."""
        self._tried, self._misses = bundle.manifest, 0

    def forget_cached(self) -> None:
        """Drops the bundle from the cache, so that a restart does not begin with wrong engines."""
        if self._cache and (key := self._cache.key()):
            self._cache.store.remove(key)

    def keep(self, feed: Request, to_host: ToHost) -> None:
        self._keeping(partial(self.kept.offer, feed, to_host))

    def pin(self, feed: Request) -> None:
        self._keeping(partial(self.kept.add, feed, is_pinned=True))

    def note_miss(self, feed: Callable[[], Request], is_out_of_range: bool) -> None:
        """Keeps a request that the engines could not take or got wrong, for the next compile."""
        if self.can_compile and not (is_out_of_range and "profiles" in self._settings.of_compile):
            self._has_outgrown_its_ranges |= is_out_of_range
            self.kept.add(feed(), is_pinned=not is_out_of_range)
            self._misses += 1
            if self._misses >= _MISSES_TO_COMPILE:
                self.compiler.start()

    @property
    def can_compile(self) -> bool:
        return not self.given and not self.compiler.is_finished

    def _keeping(self, keep: Callable[[], None]) -> None:
        if self.can_compile:
            try:
                keep()
            except Exception as error:
                self._fail(f"its requests cannot be copied for the process that compiles: {error}")

    def _match_in(self, folder: Path) -> FoundBundle | None:
        """The first bundle, by name, that was compiled from this model and is not damaged."""
        damage = ""
        for path in filter(is_bundle, (folder, *sorted(folder.iterdir()))):
            try:
                if self._model.has_files(read_manifest(path).model_files):
                    bundle, self.given = Bundle(path), path
                    return FoundBundle(bundle, Origin.GIVEN)
            except Error as error:
                damage += f" {error}"
        message = f"No bundle in '{folder}' was compiled from {self._model.name}.{damage}"
        if self._settings.require_bundles:
            raise BundleError(printable(f"{message} require_bundles forbids a compile."))
        warnings.warn(printable(message), FallbackWarning, stacklevel=6)
        return None

    def _open_cache(self) -> None:
        settings = self._settings
        name, store = settings.of_compile["backend"], settings.store
        try:
            is_on_gpu = name == "auto" or BACKENDS[name].uses_gpu
            gpu = machine.gpu_name(*settings.gpu) if is_on_gpu else ""
        except (NoDevice, Error, Died, OSError) as absent:
            remedy = "; backend='openvino' gives engines that need no GPU" * (name == "auto")
            self._fail(f"nothing is built, since {str(absent).rstrip('.')}{remedy}")
            return
        try:
            if store:
                self._cache = BundleCache.of(store, self._model, settings.of_compile, gpu)
        except Exception as error:
            self._fail(f"its options cannot be sent to the process that compiles: {error}")

    def _order(self) -> CompileOrder:
        learns = self._has_outgrown_its_ranges or not self._settings.has_ranges
        options, requests = self._settings.of_compile, self.kept.all()
        return CompileOrder(self._model, options, requests, learns, self._tried, self._cache)
