"""The steps that run a segment: on ONNX Runtime, or on an engine that can fall back to it."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from trtsub.backends.cpu import complaint
from trtsub.backends.protocol import DeviceFault, Runner, Wiring
from trtsub.bundle.manifest import SegmentEntry
from trtsub.errors import EngineError, RequestError
from trtsub.runtime import fallbacks as causes
from trtsub.runtime.executor import Executor
from trtsub.runtime.fallbacks import Fallbacks
from trtsub.runtime.profiles import Miss, Profiles
from trtsub.values import Value

Slots = Mapping[str, int]


class CpuStep:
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


class EngineStep:
    def __init__(
        self,
        segment: SegmentEntry,
        slots: Slots,
        wiring: Wiring,
        cpu: CpuStep,
        fallbacks: Fallbacks,
    ) -> None:
        assert segment.engine is not None
        self.segment, self.cpu, self.slots = segment, cpu, slots
        self.engine: Any = None
        # Why there is no engine, while there is none.
        self.absence, self.load_error = causes.NO_DEVICE, "there is no device to run it on"
        self._wiring, self._fallbacks = wiring, fallbacks
        self._inputs = [slots[name] for name in wiring.inputs]
        self._outputs = [slots[name] for name in segment.outputs]
        self._counts_unsafe = segment.engine.unsafe_count is not None
        ranges = segment.engine.index_ranges.items()
        self._index_ranges = [(slots[name], low, high) for name, (low, high) in ranges]
        self._profiles = Profiles(segment.engine, wiring.inputs)
        self._served = [(segment.name, "engine", name) for name in segment.engine.profiles or [""]]

    def runner(self, executor: Executor) -> Runner:
        name = self.segment.name
        if name not in executor.runners:
            executor.runners[name] = executor.lane.runner(self.engine, self._wiring)
        return executor.runners[name]

    def run(self, values: list[Value], executor: Executor) -> None:
        inputs = [values[slot] for slot in self._inputs]
        profile, cause = self._route(inputs, executor)
        for slot, low, high in () if cause else self._index_ranges:
            indices = executor.to_host(values[slot])
            if indices.size and not low <= indices.min() <= indices.max() <= high:
                cause = causes.UNSAFE_VALUES
        if not cause:
            try:
                results = self._launch(inputs, profile, executor)
            except DeviceFault:
                raise
            except EngineError as error:
                executor.has_failed = True
                cause = self._allowed(causes.RUN_FAILED, str(error))
            else:
                if not (self._counts_unsafe and executor.to_host(results.pop())):
                    for slot, result in zip(self._outputs, results, strict=True):
                        values[slot] = result
                    executor.trail.append(self._served[profile])
                    return
                cause = causes.UNSAFE_VALUES
        self.cpu.compute(values, executor)
        if cause == causes.UNSAFE_VALUES:
            # Only now, so that a bad index gets ONNX Runtime's own error under every policy.
            self._allowed(cause, "it would not compute this request's integers exactly")
        executor.trail.append((self.segment.name, cause, ""))

    def _launch(self, inputs: Sequence[Value], profile: int, executor: Executor) -> list[Any]:
        runner, lap = self.runner(executor), executor.lap
        runner.send(inputs, profile)
        if lap:
            lap("transfer")
        runner.launch()
        if lap:
            lap("compute")
        results = runner.collect()
        if lap:
            lap("transfer")
        return results

    def _route(self, inputs: Sequence[Value], executor: Executor) -> tuple[int, str]:
        """The profile that takes the request, or else the cause of its fallback."""
        if self.engine is None:
            return 0, self.absence
        if executor.engines_off:
            return 0, causes.RUN_FAILED
        if executor.overrides and (names := executor.overrides.keys() & self.segment.defaults):
            detail = f"the request overrides '{min(names)}', which is built into the engine"
            return 0, self._allowed(causes.OVERRIDDEN, detail)
        found = self._profiles.first_that_holds(inputs, executor.to_host)
        if not isinstance(found, Miss):
            return found, ""
        for name, kind, seen in found.inputs:
            self._fallbacks.record_miss(self.segment.name, name, kind, seen)
        return 0, self._allowed(causes.OUT_OF_RANGE, found.detail)

    def _allowed(self, cause: str, detail: str) -> str:
        self._fallbacks.allow(self.segment.name, cause, detail)
        return cause
