"""A loaded bundle, which answers requests as an ONNX Runtime session does."""

import asyncio
import contextlib
import copy
import os
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

from trtsub.backends import BACKENDS
from trtsub.backends.cuda.device_arrays import ForeignTensor
from trtsub.backends.protocol import Runtime
from trtsub.bundle.draft import Draft
from trtsub.bundle.manifest import Metadata
from trtsub.bundle.reading import Bundle
from trtsub.cpu import Cpu
from trtsub.errors import EngineError, OptionError, RequestError, listing, suggestion
from trtsub.feeds import Port, Signature, made_up
from trtsub.runtime import engines
from trtsub.runtime.assembly import Assembly
from trtsub.runtime.executor import Executor, NoEngines, Pool, Served, Watcher
from trtsub.runtime.fallbacks import CAUSES, RUN_FAILED, Fallbacks, Refused
from trtsub.runtime.forks import never_free_in_a_child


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
        self._signature = Signature(manifest.inputs, manifest.defaults)
        self._positions = {name: index for index, name in enumerate(manifest.program.outputs)}
        self._echoed = [
            i for i, name in enumerate(manifest.program.outputs) if self._is_input(name)
        ]
        self._cpu = cpu
        self._fallbacks = Fallbacks(fallback)
        self._assembly: Assembly | None = Assembly(bundle, cpu, self._fallbacks)
        steps = self._assembly.engine_steps
        runtime = open_runtime() if steps else None
        self._runtime = runtime
        self._pool = Pool(lambda: Executor(runtime.lane() if runtime else NoEngines()), concurrency)
        self._async_threads = ThreadPoolExecutor(concurrency, "trtsub")
        self._closing = threading.Lock()
        self._pid = os.getpid()
        never_free_in_a_child(self, self._assembly, self._pool)
        self._release = weakref.finalize(self, _release, self._pool, runtime, self._pid)
        # At exit, a daemon thread may be inside a request that will never return.
        self._release.atexit = False
        if runtime is not None:
            try:
                failures = engines.load_plans(bundle, runtime, steps)
                executor = self._pool.take()
                try:
                    failures |= engines.create_runners(executor, steps)
                finally:
                    self._pool.give_back(executor)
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
        device_outputs: bool = False,
    ) -> list[Any]:
        """The named outputs, or all of them. They belong to the caller."""
        return self._request(output_names, input_feed, None, device_outputs)

    async def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        *,
        device_outputs: bool = False,
    ) -> list[Any]:
        """`run`, on one of the session's own threads, so that `close` knows of those that wait."""
        self._check_process()
        try:
            answer = self._async_threads.submit(
                self._request, output_names, input_feed, None, device_outputs
            )
        except RuntimeError:
            raise RequestError("The session is closed.") from None
        return await asyncio.wrap_future(answer)

    def warmup(self, feed: Mapping[str, Any] | None = None, *, fallbacks: bool = False) -> None:
        """Makes every context, and runs `feed`, or a made-up request, in each. None is counted."""
        self._pool.give_back(self._take())
        assembly, executors = self._assembly, self._pool.take_idle()
        try:
            for executor in executors if assembly else ():
                # The model may refuse a made-up request. The contexts are made all the same.
                with contextlib.suppress(*(() if feed else (OptionError, RequestError, Refused))):
                    engines.create_runners(executor, assembly.engine_steps)  # type: ignore[union-attr]
                    request = feed or made_up(self._manifest.inputs, self._manifest.opt_points)
                    self._answer(self._signature.check(request), executor, False)
            for step in assembly.standby if fallbacks and assembly else ():
                step.open()
        finally:
            for executor in reversed(executors):
                self._pool.give_back(executor)

    def stats(self) -> dict[str, dict[str, Any]]:
        """For each segment, how many runs its engine and the CPU served, and why."""
        counts: Counter[Served] = Counter()
        for executor in list(self._pool.made):
            counts.update(dict.copy(executor.counts))
        stats = {}
        for segment in self._manifest.program.walk():
            name = segment.name
            causes = {cause: counts[name, cause] for cause in CAUSES if counts[name, cause]}
            stats[name] = {
                "kind": segment.kind,
                "engine_runs": counts[name, "engine"],
                "cpu_runs": counts[name, "cpu"] + sum(causes.values()),
                "fallbacks": causes,
                "missed": self._fallbacks.misses(name),
            }
        return stats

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
        backend = [BACKENDS[self._manifest.build.backend].provider] if self._runtime else []
        return [*backend, "CPUExecutionProvider"]

    def close(self) -> None:
        """Waits for the requests in flight, then frees everything."""
        if os.getpid() == self._pid:
            with self._closing:
                self._async_threads.shutdown()
                self._release()
                self._assembly = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _request(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        watcher: Watcher | None,
        on_device: bool = False,
    ) -> list[Any]:
        positions = self._find(output_names) if output_names else None
        feed = self._signature.check(input_feed)
        executor = self._take()
        try:
            executor.watcher = watcher
            outputs = self._answer(feed, executor, on_device)
            counts = executor.counts
            for served in executor.trail:
                counts[served] += 1
        finally:
            executor.overrides, executor.watcher = {}, None
            self._pool.give_back(executor)
        for position in () if on_device else self._echoed:
            outputs[position] = copy.deepcopy(outputs[position])
        return outputs if positions is None else [outputs[position] for position in positions]

    def _take(self) -> Executor:
        self._check_process()
        return self._pool.take()

    def _check_process(self) -> None:
        if os.getpid() != self._pid:
            raise RequestError(
                "This session was loaded before the process forked, and neither CUDA nor thread "
                "pools survive that. Start workers with 'spawn', or load the bundle after the fork."
            )

    def _answer(self, feed: Mapping[str, Any], executor: Executor, on_device: bool) -> list[Any]:
        try:
            with executor.lane:
                return self._run_program(feed, executor, on_device)
        except Refused:
            raise
        except EngineError as fault:
            # It surfaced after the engines were started, so any of them may be at fault.
            started = listing(dict.fromkeys(n for n, how in executor.trail if how == "engine"))
            self._fallbacks.allow(f"The request to {started}", RUN_FAILED, str(fault))
            if on_device or any(type(value) is ForeignTensor for value in feed.values()):
                raise
        executor.engines_off = True
        try:
            return self._run_program(feed, executor, False)
        finally:
            executor.engines_off = False

    def _run_program(
        self, feed: Mapping[str, Any], executor: Executor, on_device: bool
    ) -> list[Any]:
        assembly, lane = self._assembly, executor.lane
        assert assembly is not None
        executor.trail.clear()
        lane.expect_device_outputs(on_device)
        try:
            values = {
                n: lane.take(n, v) if type(v) is ForeignTensor else v for n, v in feed.items()
            }
            if self._manifest.defaults:
                executor.overrides = {
                    n: lane.to_host(v) for n, v in values.items() if not self._is_input(n)
                }
            inputs = [values.get(name) for name in self._manifest.program.inputs]
            return assembly.schedule.run(inputs, [None] * len(assembly.slots), executor, on_device)
        except BaseException:
            # The next request must not find this one's copies still under way.
            with contextlib.suppress(EngineError):
                executor.wait()
            raise

    def _is_input(self, name: str) -> bool:
        return name in self._manifest.program.inputs

    def _find(self, output_names: Sequence[str]) -> list[int]:
        if isinstance(output_names, str):
            raise RequestError(f"output_names is a list or None. Write ['{output_names}'].")
        output_names = list(output_names)
        for name in output_names:
            if name not in self._positions:
                raise RequestError(
                    f"The model has no output '{name}'.{suggestion(name, self._positions)} "
                    f"Its outputs are: {listing(self._positions)}."
                )
        return [self._positions[name] for name in output_names]


def watched_run(session: Session, feed: Mapping[str, Any], watcher: Watcher) -> list[Any]:
    """A request whose steps are run by `watcher`."""
    return session._request(None, feed, watcher)


def parts_of(session: Session) -> tuple[Bundle | Draft, Cpu, Runtime | None]:
    assert session._assembly is not None
    return session._assembly.bundle, session._cpu, session._runtime


def _release(pool: Pool, runtime: Runtime | None, pid: int) -> None:
    if os.getpid() == pid:
        for executor in pool.drain():
            executor.close()
        if runtime is not None:
            runtime.close()
