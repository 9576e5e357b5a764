"""A loaded bundle, which answers requests as an ONNX Runtime session does."""

import asyncio
import copy
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

from trtsub.backends import BACKENDS
from trtsub.backends.cpu import Cpu
from trtsub.backends.cuda.device_arrays import ForeignTensor
from trtsub.backends.runtime_protocol import Runtime
from trtsub.bundle.draft import Draft
from trtsub.bundle.manifest import Metadata
from trtsub.bundle.reading import Bundle
from trtsub.errors import RequestError
from trtsub.requests.feeds import Port
from trtsub.runtime.binding import BindingDevice, IOBinding
from trtsub.runtime.core import SessionCore
from trtsub.runtime.executor import Executor
from trtsub.runtime.forks import never_free_in_a_child
from trtsub.runtime.load_check import LoadCheck
from trtsub.runtime.sequence.sequence import Steps
from trtsub.runtime.sequence.stepper import Stepper
from trtsub.runtime.stats import Counts
from trtsub.runtime.warming import made_up_requests, warm
from trtsub.values import Value


class Session:
    """Made by `trtsub.load`. Any number of threads may call it at once."""

    def __init__(
        self,
        bundle: Bundle | Draft,
        cpu: Cpu,
        open_runtime: Callable[[], Runtime | None],
        fallback: str,
        concurrency: int,
        check: LoadCheck | None = None,
    ) -> None:
        # The interface for the rest of trtsub. It is no part of the public API.
        self.core = core = SessionCore(bundle, cpu, open_runtime, fallback, concurrency, check)
        self.stats_source = Counts(core.manifest.program, core.pool.made, core.fallbacks)
        self._has_engines = core.runtime is not None
        self._stepper = Stepper(core)
        self._async_threads = ThreadPoolExecutor(concurrency, "trtsub")
        self._closing = threading.Lock()
        never_free_in_a_child(self)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Value],
        run_options: object = None,
        *,
        device_outputs: bool | Sequence[str] = False,
    ) -> list[Value]:
        """The named outputs, or all of them. They belong to the caller."""
        wanted = self.core.wanted(output_names, device_outputs)
        return self.core.dispatcher.request(self.core.signature.check(input_feed), wanted)[0]

    async def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Value],
        *,
        device_outputs: bool | Sequence[str] = False,
    ) -> list[Value]:
        """`run`, on one of the session's own threads, so that `close` knows of those that wait."""
        self.core.dispatcher.check_process()
        wanted = self.core.wanted(output_names, device_outputs)
        feed = self.core.signature.check(input_feed)
        try:
            answer = self._async_threads.submit(self.core.dispatcher.request, feed, wanted)
        except RuntimeError:
            raise RequestError("The session is closed.") from None
        return (await asyncio.wrap_future(answer))[0]

    def io_binding(self) -> IOBinding:
        return IOBinding(
            BindingDevice(lambda: self.core.device.synchronize(), self._download, self._write)
        )

    def run_with_iobinding(self, iobinding: IOBinding, run_options: object = None) -> None:
        iobinding.run_on(self.core.run)

    def sequence(self, carry: Mapping[str, str] | None = None) -> Steps:
        """Steps that carry outputs to inputs: a glob of outputs maps to one of inputs.

        A bundle that was compiled with `context` knows what is carried.
        """
        return Steps(self._stepper, carry)

    def run_batch(
        self,
        sequences: Sequence[Steps],
        output_names: Sequence[str] | None,
        input_feeds: Sequence[Mapping[str, Value]],
        *,
        logits_to_keep: int = 0,
    ) -> list[list[Value]]:
        """One step of each sequence, with the outputs that its own `run` would give.

        Steps of one token share a run of the engine. If one step raises, no sequence advances.
        """
        self.core.check_is_open()
        return Steps.run_batch(self._stepper, sequences, output_names, input_feeds, logits_to_keep)

    def warmup(
        self, feed: Mapping[str, Value] | None = None, *, fallbacks: bool = False
    ) -> list[str]:
        """Makes every context, and runs `feed`, or a made-up request, in each. None is counted.

        Returns what went wrong with engines, which the fallback policy has seen too.
        """
        assembly = self.core.dispatcher.with_executor(lambda _: self.core.dispatcher.assembly)
        assert assembly is not None
        requests = (
            [self.core.signature.check(feed)] if feed else made_up_requests(self.core.manifest)
        )
        try:
            with (claim := threading.Lock()):
                lanes = self.core.pool.take_idle(claim)
                failures = warm(
                    lanes, requests, bool(feed), self.core.dispatcher, self.core.fallbacks
                )
        finally:
            self.core.pool.notify()
        for instruction in assembly.standby if fallbacks else ():
            instruction.open()
        return failures

    def stats(self) -> dict[str, dict[str, Any]]:
        """For each segment, how many runs its engine and the CPU served, why, and for how long."""
        return self.stats_source.stats()

    def get_inputs(self) -> list[Port]:
        return copy.deepcopy(self.core.manifest.inputs)

    def get_outputs(self) -> list[Port]:
        return copy.deepcopy(self.core.manifest.outputs)

    def get_overridable_initializers(self) -> list[Port]:
        return copy.deepcopy(self.core.manifest.defaults)

    def get_modelmeta(self) -> Metadata:
        return copy.deepcopy(self.core.manifest.metadata)

    def get_providers(self) -> list[str]:
        """ONNX Runtime's names for what runs here. The backend is listed only if it does."""
        backend = [BACKENDS[self.core.manifest.build.backend].provider] if self._has_engines else []
        return [*backend, "CPUExecutionProvider"]

    def close(self) -> None:
        """Waits for the requests in flight, then frees everything."""
        if os.getpid() == self.core.dispatcher.pid:
            with self._closing:
                self._async_threads.shutdown()
                self.core.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _download(self, tensor: ForeignTensor) -> Value:
        def download(executor: Executor) -> Value:
            with executor.lane:
                executor.lane.expect((), {})
                return executor.to_host(executor.lane.take("", tensor))

        return self.core.dispatcher.with_executor(download)

    def _write(self, tensor: ForeignTensor, value: Value) -> None:
        def write(executor: Executor) -> None:
            lane = executor.lane
            with lane:
                lane.expect((), {"": tensor})
                lane.put(
                    "", lane.take("", value) if type(value) is ForeignTensor else value, tensor
                )
                lane.wait()

        self.core.dispatcher.with_executor(write)
