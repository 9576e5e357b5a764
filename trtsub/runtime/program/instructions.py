"""An instruction runs a segment: on ONNX Runtime, or on an engine that can fall back to it."""

import copy
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from trtsub.backends.cpu import complaint
from trtsub.backends.runtime_protocol import DeviceFault, Runner, UnsafeValues, Wiring
from trtsub.bundle.manifest import SegmentEntry
from trtsub.errors import EngineError, RequestError
from trtsub.runtime import fallbacks as causes
from trtsub.runtime.executor import Executor
from trtsub.runtime.fallbacks import Fallbacks
from trtsub.runtime.program.profiles import Miss, Profiles
from trtsub.values import Feed, Value

Slots = Mapping[str, int]


class CpuInstruction:
    def __init__(
        self, segment: SegmentEntry, slots: Slots, open_session: Callable[[], Any]
    ) -> None:
        self.segment = segment
        self._open_session = open_session
        self._session: Any = None
        self._opening = threading.Lock()
        self.slots = slots
        self._inputs: list[tuple[str, int]] = []
        self._outputs = [slots[name] for name in segment.outputs]
        self._served = segment.name, "cpu", ""

    def open(self) -> Any:
        with self._opening:
            if self._session is None:
                session = self._open_session()
                wanted = {each.name for each in session.get_inputs()}
                self._inputs = [(n, self.slots[n]) for n in self.segment.inputs if n in wanted]
                self._session = session
        return self._session

    def run(self, values: list[Value], executor: Executor) -> None:
        self.compute(values, executor)
        executor.trail.append(self._served)

    def compute(self, values: list[Value], executor: Executor) -> None:
        session = self._session or self.open()
        to_host = executor.to_host
        feed = {name: to_host(values[slot]) for name, slot in self._inputs}
        if executor.overrides:
            overrides = executor.overrides
            feed.update({n: overrides[n] for n in self.segment.defaults if n in overrides})
        if lap := executor.lap:
            lap("transfer")
        try:
            results = session.run(self.segment.outputs, feed)
        except Exception as error:
            raise RequestError(
                f"The model fails on this request, in {self.segment.name}: {complaint(error)}"
            ) from error
        if lap:
            lap("compute")
        for slot, result in zip(self._outputs, results, strict=True):
            values[slot] = result


class EngineInstruction:
    def __init__(
        self,
        segment: SegmentEntry,
        slots: Slots,
        wiring: Wiring,
        cpu: CpuInstruction,
        fallbacks: Fallbacks,
    ) -> None:
        assert segment.engine is not None
        self.segment, self.cpu, self.slots = segment, cpu, slots
        self.engine: Any = None
        # The cause of the fallback, until an engine is loaded.
        self.absence, self.load_error = causes.NO_DEVICE, "there is no device to run it on"
        self._wiring, self._fallbacks = wiring, fallbacks
        self._inputs = [slots[name] for name in wiring.inputs]
        self._outputs = [slots[name] for name in segment.outputs if name in wiring.outputs]
        self._counts_unsafe = segment.engine.unsafe_count is not None
        self._watches_overflow = segment.engine.overflow_sum is not None
        ranges = segment.engine.index_ranges.items()
        self._index_ranges = [(slots[name], low, high) for name, (low, high) in ranges]
        self._unsafe_reals = [(slots[n], e.test()) for n, e in segment.engine.unsafe_reals.items()]
        self._profiles = Profiles(segment.engine, (*wiring.inputs, *wiring.held))
        self._served = [(segment.name, "engine", name) for name in segment.engine.profiles or [""]]

    def runner(self, executor: Executor) -> Runner:
        name = self.segment.name
        if name not in executor.runners:
            executor.runners[name] = executor.lane.runner(self.engine, self._wiring)
        return executor.runners[name]

    def run(self, values: list[Value], executor: Executor) -> None:
        if cause := self._on_the_engine(values, executor):
            self._fall_back(values, executor)
            if cause == causes.UNSAFE_VALUES:
                # Only now, so that a bad index gets ONNX Runtime's own error under every policy.
                self._allowed(cause, "it would not be exact for this request's values")
            executor.trail.append((self.segment.name, cause, ""))

    def run_alone(self, inputs: Feed, executor: Executor) -> tuple[Feed, str]:
        """The engine's answer to the segment's inputs, which is neither counted nor logged.

        It is empty, with a cause, if the request is not for the engine. A failure raises.
        """
        strict, values = copy.copy(self), [None] * len(self.slots)
        strict._fallbacks = Fallbacks("error", "")
        for name, value in inputs.items():
            values[self.slots[name]] = value
        executor.lane.expect(self.segment.outputs, {})
        try:
            cause = strict._on_the_engine(values, executor)
        except causes.Refused as refusal:
            if (cause := refusal.cause) not in causes.BY_DESIGN:
                raise
        names = () if cause else self.segment.outputs
        answer = {name: np.array(executor.to_host(values[self.slots[name]])) for name in names}
        executor.wait()
        return answer, cause

    def miss(self, values: list[Value], executor: Executor) -> Miss | None:
        """What would keep the request from the engine. A compile asks, with no engine loaded."""
        inputs = [values[slot] for slot in self._inputs]
        found = self._profiles.first_that_holds(inputs, executor.to_host)
        return found if isinstance(found, Miss) else None

    def _on_the_engine(self, values: list[Value], executor: Executor) -> str:
        """Writes the outputs into `values`, or returns the cause of a fallback."""
        may_be_unusable = self.engine is None or executor.engines_off or executor.overrides
        if may_be_unusable and (cause := self._why_unusable(executor)):
            return cause
        inputs = [values[slot] for slot in self._inputs]
        profile = self._profiles.first_that_holds(inputs, executor.to_host)
        if isinstance(profile, Miss):
            return self._missed(profile)
        return self._launch(inputs, profile, values, executor)

    def _fall_back(self, values: list[Value], executor: Executor) -> None:
        self.cpu.compute(values, executor)

    def _launch(
        self, inputs: Sequence[Value], profile: int, values: list[Value], executor: Executor
    ) -> str:
        for slot, low, high in self._index_ranges:
            # On a small array, argmin and argmax are several times as quick as min and max.
            x = executor.to_host(values[slot])
            if x.size and not (low <= x.item(x.argmin()) and x.item(x.argmax()) <= high):
                return causes.UNSAFE_VALUES
        for slot, is_unsafe in self._unsafe_reals:
            if isinstance(values[slot], np.ndarray) and is_unsafe(values[slot]):
                return causes.UNSAFE_VALUES
        try:
            runner = executor.runners.get(self.segment.name) or self.runner(executor)
            runner.send(inputs, profile)
            if lap := executor.lap:
                lap("transfer")
            runner.launch()
            if lap:
                lap("compute")
            results = runner.collect()
            if lap:
                lap("transfer")
        except EngineError as error:
            return self._failed(error, executor)
        total = executor.to_host(results.pop()).item() if self._watches_overflow else 0
        if self._counts_unsafe and executor.to_host(results.pop()):
            return causes.UNSAFE_VALUES
        if not math.isfinite(total):
            return self._overflowed()
        for slot, result in zip(self._outputs, results, strict=True):
            values[slot] = result
        executor.trail.append(self._served[profile])
        return ""

    def _why_unusable(self, executor: Executor) -> str:
        if self.engine is None:
            return self.absence
        if executor.engines_off:
            return causes.RUN_FAILED
        if names := executor.overrides.keys() & self.segment.defaults:
            detail = f"the request overrides '{min(names)}', which is built into the engine"
            return self._allowed(causes.OVERRIDDEN, detail)
        return ""

    def _missed(self, miss: Miss) -> str:
        for name, kind, seen in miss.inputs:
            self._fallbacks.record_miss(self.segment.name, name, kind, seen, miss.length)
        return self._allowed(causes.OUT_OF_RANGE, miss.detail)

    def _overflowed(self) -> str:
        detail = (
            "a number became NaN or infinite in fp16. If such requests are common, compile again "
            "with one of them among the samples"
        )
        return self._allowed(causes.OVERFLOW, detail)

    def _failed(self, error: EngineError, executor: Executor) -> str:
        if isinstance(error, DeviceFault | causes.Refused):
            raise error
        if isinstance(error, UnsafeValues):
            return causes.UNSAFE_VALUES
        executor.has_failed = True
        return self._allowed(causes.RUN_FAILED, str(error))

    def _allowed(self, cause: str, detail: str) -> str:
        self._fallbacks.allow(self.segment.name, cause, detail)
        return cause
