"""Takes one checked request through the program, and again on the CPU if the device faults."""

import contextlib
import copy
import os
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from trtsub.backends.cuda.device_arrays import ForeignTensor
from trtsub.backends.runtime_protocol import Lane
from trtsub.bundle.manifest import Manifest
from trtsub.errors import EngineError, RequestError, listing
from trtsub.runtime.executor import Executor, Watcher
from trtsub.runtime.fallbacks import RUN_FAILED, Fallbacks, Refused
from trtsub.runtime.pool import Pool
from trtsub.runtime.program.assembly import Assembly
from trtsub.runtime.sequence.kv_cache import KeptCache
from trtsub.values import Value

Results = tuple[list[Any], dict[str, Any]]
_T = TypeVar("_T")


@dataclass(frozen=True)
class Wanted:
    """The outputs that a request returns, and those that it leaves in buffers on the device."""

    names: Sequence[str]
    # Those of `names` that are returned as new tensors on the device.
    on_device: Collection[str] = ()
    # An output whose buffer is None is kept on the host.
    output_buffers: Mapping[str, Any] = field(default_factory=dict)
    # Whether it is a step of a sequence that carries all of a decoder's caches.
    in_sequence: bool = False
    # The outputs that the model has in bfloat16, and the program in float32.
    in_bfloat16: Collection[str] = ()
    # For a decoder: how many of the last tokens need their logits, or 0 for all.
    logits_to_keep: int = 0


class Dispatcher:
    def __init__(
        self, manifest: Manifest, assembly: Assembly, pool: Pool, fallbacks: Fallbacks
    ) -> None:
        self.assembly: Assembly | None = assembly
        self.pid = os.getpid()
        self._pool, self._fallbacks = pool, fallbacks
        self._inputs, self._outputs = manifest.program.inputs, manifest.program.outputs
        self._echoed = set(self._inputs).intersection(self._outputs)
        self._caches = manifest.decoder.caches if manifest.decoder else {}
        self._logits = (manifest.decoder and manifest.decoder.logits) or ""
        self._has_defaults = bool(manifest.defaults)

    def request(
        self, feed: Mapping[str, Value], wanted: Wanted, watcher: Watcher | None = None
    ) -> Results:
        """Returns the named outputs, and the value that each buffer now holds."""

        def counted(executor: Executor) -> Results:
            results, counts = self.answer(feed, wanted, executor, watcher), executor.counts
            for served in executor.trail:
                counts[served] += 1
            return results

        return self.with_executor(counted)

    def with_executor(self, action: Callable[[Executor], _T]) -> _T:
        self.check_process()
        try:
            with (claim := threading.Lock()):
                return action(self._pool.take(claim))
        finally:
            self._pool.notify()

    def check_process(self) -> None:
        if os.getpid() != self.pid:
            raise RequestError(
                "This session was loaded before the process forked, and neither CUDA nor thread "
                "pools survive that. Start workers with 'spawn', or load the bundle after the fork."
            )

    def answer(
        self,
        feed: Mapping[str, Value],
        wanted: Wanted,
        executor: Executor,
        watcher: Watcher | None = None,
    ) -> Results:
        executor.watcher, executor.engines_off, executor.has_failed = watcher, False, False
        try:
            with executor.lane:
                return self._run_program(feed, wanted, executor)
        except Refused:
            raise
        except EngineError as fault:
            # It surfaced after the engines were started, so any of them may be at fault.
            executor.has_failed = True
            started = listing(dict.fromkeys(n for n, how, _ in executor.trail if how == "engine"))
            self._fallbacks.allow(f"The request to {started}", RUN_FAILED, str(fault))
            tensors = (*feed.values(), *wanted.output_buffers.values())
            if wanted.on_device or any(type(each) is ForeignTensor for each in tensors):
                raise
        executor.engines_off = True
        # A sequence's state may be on the device. Nothing else needs it, and it may be unusable.
        with executor.lane if wanted.output_buffers else contextlib.nullcontext():
            return self._run_program(feed, wanted, executor)

    def _run_program(
        self, feed: Mapping[str, Value], wanted: Wanted, executor: Executor
    ) -> Results:
        assembly, lane, on_device = self.assembly, executor.lane, wanted.on_device
        assert assembly is not None
        executor.trail.clear()
        executor.in_sequence, executor.logits_to_keep = wanted.in_sequence, wanted.logits_to_keep
        on_host = [name for name in wanted.names if name not in on_device]
        lane.expect(on_host, wanted.output_buffers)

        def finish(outputs: list[Value]) -> Results:
            found = dict(zip(self._outputs, outputs, strict=True))
            for name in self._echoed:
                is_hosts = lane.is_on_host(found[name])
                found[name] = copy.deepcopy(found[name]) if is_hosts else found[name]
            kept = {
                name: lane.put(name, found[name], at) if at else lane.to_host(found[name])
                for name, at in wanted.output_buffers.items()
            }
            for name in wanted.names if wanted.in_sequence else ():
                if type(found[name]) is KeptCache:
                    found[name] = found[name].read(self._caches[name], executor)
            if (count := wanted.logits_to_keep) and self._logits in wanted.names:
                found[self._logits] = _last_rows(found[self._logits], count, lane)
            for name in wanted.in_bfloat16:
                found[name] = to_bfloat16(name, lane.to_host(found[name]), name in on_device)
            return [
                lane.give(name, found[name]) if name in on_device else lane.to_host(found[name])
                for name in wanted.names
            ], kept

        try:
            values = {
                n: lane.take(n, v) if type(v) is ForeignTensor else v for n, v in feed.items()
            }
            if self._has_defaults:
                given = (name for name in values if name not in self._inputs)
                executor.overrides = {name: lane.to_host(values[name]) for name in given}
            inputs = [values.get(name) for name in self._inputs]
            return assembly.schedule.run(inputs, [None] * len(assembly.slots), executor, finish)
        except BaseException:
            # The next request must not find this one's copies still under way.
            with contextlib.suppress(EngineError):
                executor.wait()
            raise


def _last_rows(logits: Value, count: int, lane: Lane) -> Value:
    """The fallback computes them all, and so does an engine whose head could not be sliced."""
    has_more = len(logits.shape) == 3 and logits.shape[1] > count
    return lane.to_host(logits)[:, -count:].copy() if has_more else logits


def to_bfloat16(name: str, array: Value, is_for_the_device: bool) -> Value:
    # It takes a second to load, so only at need.
    import ml_dtypes

    if is_for_the_device:
        raise RequestError(f"'{name}' is in bfloat16, which is returned only on the host.")
    return array.astype(ml_dtypes.bfloat16)
