"""What a session is made of. trtsub's own checks, profiler and drop-in work with this directly."""

import os
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from trtsub.backends.cpu import Cpu
from trtsub.backends.runtime_protocol import Runtime
from trtsub.bundle.draft import Draft
from trtsub.bundle.reading import Bundle
from trtsub.errors import RequestError, listing, suggestion
from trtsub.options.readers import many
from trtsub.requests.feeds import BFLOAT16, Signature
from trtsub.runtime import engines
from trtsub.runtime.dispatch import Dispatcher, Results, Wanted
from trtsub.runtime.executor import Executor, NoEngines, Watcher
from trtsub.runtime.fallbacks import Fallbacks
from trtsub.runtime.forks import never_free_in_a_child
from trtsub.runtime.load_check import LoadCheck
from trtsub.runtime.pool import Pool
from trtsub.runtime.program.assembly import Assembly
from trtsub.values import Feed, Value


class SessionCore:
    """`open_runtime` gives None where the engines cannot run. They then fall back to the CPU."""

    def __init__(
        self,
        bundle: Bundle | Draft,
        cpu: Cpu,
        open_runtime: Callable[[], Runtime | None],
        fallback: str,
        concurrency: int,
        check: LoadCheck | None,
    ) -> None:
        self.manifest = manifest = bundle.manifest
        self.cpu, self.fallbacks = cpu, Fallbacks(fallback, bundle.path.name)
        assembly = Assembly(bundle, cpu, self.fallbacks)
        instructions = assembly.engine_instructions
        self.runtime = runtime = open_runtime() if instructions else None
        self.signature = Signature(
            manifest.inputs, manifest.defaults, partial(_admit, weakref.ref(self))
        )
        self.all_outputs = Wanted(manifest.program.outputs)
        self._narrow = [port.name for port in manifest.outputs if port.type == BFLOAT16]
        self._all_for_a_caller = replace(self.all_outputs, in_bfloat16=self._narrow)
        self._known_outputs = dict.fromkeys(manifest.program.outputs)
        self.pool = Pool(partial(_new_executor, runtime and weakref.proxy(runtime)), concurrency)
        self.dispatcher = Dispatcher(manifest, assembly, self.pool, self.fallbacks)
        never_free_in_a_child(self, assembly, self.pool)
        self._release = weakref.finalize(self, _release, self.pool, runtime, os.getpid())
        # At exit, a daemon thread may be inside a request that will never return.
        self._release.atexit = False
        if runtime is not None:
            try:
                failures = engines.load_plans(bundle, runtime, instructions)
                failures |= (
                    check.run(bundle, runtime, instructions, self.fallbacks) if check else {}
                )
                failures |= self.dispatcher.with_executor(
                    lambda executor: engines.create_runners(executor, instructions)
                )
                engines.settle_failures(bundle, runtime, instructions, failures, self.fallbacks)
            except BaseException:
                self.close()
                raise

    @property
    def bundle(self) -> Bundle | Draft:
        assert self.dispatcher.assembly is not None, "the session is closed"
        return self.dispatcher.assembly.bundle

    @property
    def device(self) -> Runtime | NoEngines:
        return self.runtime or NoEngines()

    def run(self, feed: Mapping[str, Value], wanted: Wanted) -> Results:
        """A request that may leave its outputs in buffers on the device."""
        self.check_output_names([*wanted.names, *wanted.output_buffers])
        return self.dispatcher.request(self.signature.check(feed), wanted)

    def run_watched(self, feed: Mapping[str, Value], watcher: Watcher) -> list[Value]:
        """A request whose instructions are run by `watcher`."""
        return self.dispatcher.request(self.signature.check(feed), self.all_outputs, watcher)[0]

    def run_uncounted(self, feed: Mapping[str, Value], on_device: bool = False) -> Feed:
        """All the outputs, by name. `stats` does not show the request."""
        checked, wanted = self.signature.check(feed), self.all_outputs
        wanted = replace(wanted, on_device=wanted.names) if on_device else wanted

        def run(executor: Executor) -> Results:
            executor.clock = defaultdict(float)
            try:
                return self.dispatcher.answer(checked, wanted, executor)
            finally:
                executor.clock = executor.seconds

        return dict(zip(wanted.names, self.dispatcher.with_executor(run)[0], strict=True))

    def wanted(self, names: Sequence[str] | None, on_device: bool | Sequence[str]) -> Wanted:
        """What a caller's request returns."""
        if names is None and not on_device:
            return self._all_for_a_caller
        names = self.check_output_names(() if names is None else names) or self.all_outputs.names
        if on_device in (True, False, None):
            on_device = names if on_device else ()
        kept = frozenset(self.check_output_names(many(on_device)))
        return Wanted(names, kept, in_bfloat16=[name for name in self._narrow if name in names])

    def check_output_names(self, names: Sequence[str]) -> list[str]:
        if isinstance(names, str) or not hasattr(names, "__iter__"):
            raise RequestError(f"output_names is a list or None. Write [{names!r}].")
        names, known = list(names), self._known_outputs
        for name in names:
            if name not in known:
                raise RequestError(
                    f"The model has no output '{name}'.{suggestion(name, known)} "
                    f"Its outputs are: {listing(known)}."
                )
        return names

    def check_is_open(self) -> None:
        if not self._release.alive:
            raise RequestError("The session is closed.")

    def close(self) -> None:
        self._release()
        # OpenVINO's threads live as long as it does, and would hang a forked child.
        self.dispatcher.assembly = self.runtime = None


def _new_executor(runtime: Runtime | None) -> Executor:
    return Executor(runtime.lane() if runtime else NoEngines())


def _admit(core: weakref.ref[SessionCore], name: str, value: Value) -> Value:
    """It is no method, so that no cycle keeps a session alive that nobody closed."""
    found = core()
    assert found is not None
    found.check_is_open()
    return found.device.admit(name, value)


def _release(pool: Pool, runtime: Runtime | None, pid: int) -> None:
    if os.getpid() == pid:
        for executor in pool.drain():
            executor.close()
        if runtime is not None:
            runtime.close()
