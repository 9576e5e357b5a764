"""A loaded bundle, which answers requests as an ONNX Runtime session does."""

import asyncio
import copy
import os
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, Self

from trtsub.backends import BACKENDS
from trtsub.backends.cuda.device_arrays import ForeignTensor
from trtsub.backends.protocol import Runtime
from trtsub.bundle.draft import Draft
from trtsub.bundle.manifest import Metadata
from trtsub.bundle.reading import Bundle
from trtsub.cpu import Cpu
from trtsub.errors import RequestError, listing, suggestion
from trtsub.feeds import Port, Signature
from trtsub.runtime import engines
from trtsub.runtime.assembly import Assembly
from trtsub.runtime.binding import Device, IOBinding
from trtsub.runtime.dispatch import Dispatcher, Results, Wanted
from trtsub.runtime.executor import Executor, NoEngines, Watcher
from trtsub.runtime.fallbacks import Fallbacks
from trtsub.runtime.forks import never_free_in_a_child
from trtsub.runtime.pool import Pool
from trtsub.runtime.sequences import Steps, Stores, carried_pairs, first_size
from trtsub.runtime.stats import Counts
from trtsub.runtime.warming import made_up_requests, warm
from trtsub.settings import many


class Session:
    """Made by `trtsub.load`. Any number of threads may call it at once."""

    def __init__(
        self,
        bundle: Bundle | Draft,
        cpu: Cpu,
        open_runtime: Callable[[], Runtime | None],
        fallback: str,
        concurrency: int,
    ) -> None:
        self._manifest = manifest = bundle.manifest
        self._cpu = cpu
        self._fallbacks = Fallbacks(fallback, bundle.path.name)
        assembly = Assembly(bundle, cpu, self._fallbacks)
        steps = assembly.engine_steps
        self._runtime = runtime = open_runtime() if steps else None
        self._has_engines = runtime is not None
        self._signature = Signature(
            manifest.inputs, manifest.defaults, partial(_admit, weakref.ref(self))
        )
        self._all = Wanted(manifest.program.outputs)
        self._known_outputs = dict.fromkeys(manifest.program.outputs)
        self._spare_stores: dict[tuple[str, ...], list[Stores]] = defaultdict(list)
        self._pool = Pool(partial(_new_executor, runtime and weakref.proxy(runtime)), concurrency)
        self.stats_source = Counts(manifest.program, self._pool.made, self._fallbacks)
        self._dispatcher = Dispatcher(manifest, assembly, self._pool, self._fallbacks)
        self._async_threads = ThreadPoolExecutor(concurrency, "trtsub")
        self._closing = threading.Lock()
        never_free_in_a_child(self, assembly, self._pool)
        self._release = weakref.finalize(self, _release, self._pool, runtime, os.getpid())
        # At exit, a daemon thread may be inside a request that will never return.
        self._release.atexit = False
        if runtime is not None:
            try:
                failures = engines.load_plans(bundle, runtime, steps)
                failures |= self._dispatcher.with_executor(
                    lambda executor: engines.create_runners(executor, steps)
                )
                engines.settle_failures(bundle, runtime, steps, failures, self._fallbacks)
            except BaseException:
                self.close()
                raise

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: object = None,
        *,
        device_outputs: bool | Sequence[str] = False,
    ) -> list[Any]:
        """The named outputs, or all of them. They belong to the caller."""
        wanted = self._wanted(output_names, device_outputs)
        return self._dispatcher.request(self._signature.check(input_feed), wanted)[0]

    async def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        *,
        device_outputs: bool | Sequence[str] = False,
    ) -> list[Any]:
        """`run`, on one of the session's own threads, so that `close` knows of those that wait."""
        self._dispatcher.check_process()
        wanted = self._wanted(output_names, device_outputs)
        feed = self._signature.check(input_feed)
        try:
            answer = self._async_threads.submit(self._dispatcher.request, feed, wanted)
        except RuntimeError:
            raise RequestError("The session is closed.") from None
        return (await asyncio.wrap_future(answer))[0]

    def io_binding(self) -> IOBinding:
        return IOBinding(Device(lambda: self._device().synchronize(), self._download))

    def run_with_iobinding(self, iobinding: IOBinding, run_options: object = None) -> None:
        iobinding._run(partial(bound_request, self))

    def sequence(self, carry: Mapping[str, str]) -> Steps:
        """Steps that carry outputs to inputs: a glob of outputs maps to one of inputs."""
        _check_is_open(self)
        pairs = carried_pairs(carry, self._manifest)
        spare = self._spare_stores[tuple(pairs)]
        try:
            stores = spare.pop()
        except IndexError:
            sizes = {name: first_size(self._manifest.tensors[name]) for name in pairs}
            one, other = ({n: self._device().store(sizes[n]) for n in pairs} for _ in range(2))
            stores = one, other
        return Steps(self._step, pairs, stores, spare)

    def warmup(
        self, feed: Mapping[str, Any] | None = None, *, fallbacks: bool = False
    ) -> list[str]:
        """Makes every context, and runs `feed`, or a made-up request, in each. None is counted.

        Returns what went wrong with engines, which the fallback policy has seen too.
        """
        assembly = self._dispatcher.with_executor(lambda _: self._dispatcher.assembly)
        assert assembly is not None
        requests = [self._signature.check(feed)] if feed else made_up_requests(self._manifest)
        try:
            with (claim := threading.Lock()):
                lanes = self._pool.take_idle(claim)
                failures = warm(lanes, requests, bool(feed), self._dispatcher, self._fallbacks)
        finally:
            self._pool.ring()
        for step in assembly.standby if fallbacks else ():
            step.open()
        return failures

    def stats(self) -> dict[str, dict[str, Any]]:
        """For each segment, how many runs its engine and the CPU served, why, and for how long."""
        return self.stats_source.stats()

    def get_inputs(self) -> list[Port]:
        return copy.deepcopy(self._manifest.inputs)

    def get_outputs(self) -> list[Port]:
        return copy.deepcopy(self._manifest.outputs)

    def get_overridable_initializers(self) -> list[Port]:
        return copy.deepcopy(self._manifest.defaults)

    def get_modelmeta(self) -> Metadata:
        return copy.deepcopy(self._manifest.metadata)

    def get_providers(self) -> list[str]:
        """ONNX Runtime's names for what runs here. The backend is listed only if it does."""
        backend = [BACKENDS[self._manifest.build.backend].provider] if self._has_engines else []
        return [*backend, "CPUExecutionProvider"]

    def close(self) -> None:
        """Waits for the requests in flight, then frees everything."""
        if os.getpid() == self._dispatcher.pid:
            with self._closing:
                self._async_threads.shutdown()
                self._release()
                # OpenVINO's threads live as long as it does, and would hang a forked child.
                self._dispatcher.assembly = self._runtime = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _device(self) -> Runtime | NoEngines:
        return self._runtime or NoEngines()

    def _step(
        self,
        output_names: Sequence[str] | None,
        feed: Mapping[str, Any],
        state: Mapping[str, Any],
        places: Mapping[str, Any],
        device_outputs: bool | Sequence[str],
    ) -> Results:
        wanted = replace(self._wanted(output_names, device_outputs), places=places)
        outputs, kept = self._dispatcher.request(self._signature.check(feed, state), wanted)
        # The caller may write to its outputs, so the state must not be the same arrays.
        pairs = zip(wanted.names, outputs, strict=True)
        return [copy.deepcopy(each) if each is kept.get(n) else each for n, each in pairs], kept

    def _download(self, tensor: ForeignTensor) -> Any:
        def download(executor: Executor) -> Any:
            with executor.lane:
                executor.lane.expect((), {})
                return executor.to_host(executor.lane.take("", tensor))

        return self._dispatcher.with_executor(download)

    def _wanted(self, names: Sequence[str] | None, on_device: bool | Sequence[str]) -> Wanted:
        if not (names or on_device):
            return self._all
        names = self._checked(names) if names else self._all.names
        if on_device in (True, False, None):
            return Wanted(names, frozenset(names if on_device else ()))
        return Wanted(names, frozenset(self._checked(many(on_device))))

    def _checked(self, names: Sequence[str]) -> list[str]:
        if isinstance(names, str):
            raise RequestError(f"output_names is a list or None. Write ['{names}'].")
        names, known = list(names), self._known_outputs
        for name in names:
            if name not in known:
                raise RequestError(
                    f"The model has no output '{name}'.{suggestion(name, known)} "
                    f"Its outputs are: {listing(known)}."
                )
        return names


def watched_run(session: Session, feed: Mapping[str, Any], watcher: Watcher) -> list[Any]:
    """A request whose steps are run by `watcher`."""
    return session._dispatcher.request(session._signature.check(feed), session._all, watcher)[0]


def uncounted_run(session: Session, feed: Mapping[str, Any]) -> dict[str, Any]:
    """All the outputs, by name. `stats` does not show the request."""
    checked, dispatcher = session._signature.check(feed), session._dispatcher

    def run(executor: Executor) -> Results:
        executor.clock = defaultdict(float)
        try:
            return dispatcher.answer(checked, session._all, executor)
        finally:
            executor.clock = executor.seconds

    return dict(zip(session._all.names, dispatcher.with_executor(run)[0], strict=True))


def bound_request(session: Session, feed: Mapping[str, Any], wanted: Wanted) -> Results:
    session._checked([*wanted.names, *wanted.places])
    return session._dispatcher.request(session._signature.check(feed), wanted)


def fallbacks_of(session: Session) -> Fallbacks:
    return session._fallbacks


def parts_of(session: Session) -> tuple[Bundle | Draft, Cpu, Runtime | None]:
    assert session._dispatcher.assembly is not None
    return session._dispatcher.assembly.bundle, session._cpu, session._runtime


def _new_executor(runtime: Runtime | None) -> Executor:
    return Executor(runtime.lane() if runtime else NoEngines())


def _admit(session: weakref.ref[Session], name: str, value: Any) -> Any:
    """It is no method, so that no cycle keeps a session alive that nobody closed."""
    found = session()
    assert found is not None
    _check_is_open(found)
    return found._device().admit(name, value)


def _check_is_open(session: Session) -> None:
    if not session._release.alive:
        raise RequestError("The session is closed.")


def _release(pool: Pool, runtime: Runtime | None, pid: int) -> None:
    if os.getpid() == pid:
        for executor in pool.drain():
            executor.close()
        if runtime is not None:
            runtime.close()
