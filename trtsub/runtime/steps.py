"""The steps that run a segment: on ONNX Runtime, or on an engine that can fall back to it."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from trtsub.backends.protocol import DeviceFault, Points, Runner, Wiring, within
from trtsub.bundle.manifest import SegmentEntry
from trtsub.cpu import complaint
from trtsub.errors import EngineError, RequestError, listing
from trtsub.runtime import fallbacks as causes
from trtsub.runtime.executor import Executor
from trtsub.runtime.fallbacks import Fallbacks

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
        self._served = segment.name, "cpu"

    def open(self) -> Any:
        with self._opening:
            if self._session is None:
                session = self._open_session()
                wanted = {each.name for each in session.get_inputs()}
                self._inputs = [(n, self.slots[n]) for n in self.segment.inputs if n in wanted]
                self._session = session
        return self._session

    def run(self, values: list[Any], executor: Executor) -> None:
        self.compute(values, executor)
        executor.trail.append(self._served)

    def compute(self, values: list[Any], executor: Executor) -> None:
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
        self.absence = causes.NO_DEVICE
        self._wiring, self._fallbacks = wiring, fallbacks
        self._inputs = [slots[name] for name in wiring.inputs]
        self._outputs = [slots[name] for name in wiring.outputs]
        self._shapes = [(name, segment.engine.shapes[name]) for name in wiring.inputs]
        self._sizes = [
            (name, slots[name], points) for name, points in segment.engine.values.items()
        ]
        self._equal = segment.engine.equal
        self._fitted: list[tuple[int, ...]] | None = None
        self._served = segment.name, "engine"

    def runner(self, executor: Executor) -> Runner:
        name = self.segment.name
        if name not in executor.runners:
            executor.runners[name] = executor.lane.runner(self.engine, self._wiring)
        return executor.runners[name]

    def run(self, values: list[Any], executor: Executor) -> None:
        inputs = [values[slot] for slot in self._inputs]
        cause = self._obstacle(inputs, values, executor)
        if cause is None:
            try:
                results = self._launch(inputs, executor)
            except DeviceFault:
                raise
            except EngineError as error:
                cause = self._allowed(causes.RUN_FAILED, str(error))
            else:
                for slot, result in zip(self._outputs, results, strict=True):
                    values[slot] = result
                executor.trail.append(self._served)
                return
        self.cpu.compute(values, executor)
        executor.trail.append((self.segment.name, cause))

    def _launch(self, inputs: Sequence[Any], executor: Executor) -> list[Any]:
        runner, lap = self.runner(executor), executor.lap
        runner.send(inputs)
        if lap:
            lap("transfer")
        runner.launch()
        if lap:
            lap("compute")
        results = runner.collect()
        if lap:
            lap("transfer")
        return results

    def _obstacle(self, inputs: Sequence[Any], values: list[Any], executor: Executor) -> str | None:
        if self.engine is None:
            return self.absence
        if executor.engines_off:
            return causes.RUN_FAILED
        if executor.overrides and (names := executor.overrides.keys() & self.segment.defaults):
            detail = f"the request overrides '{min(names)}', which is built into the engine"
            return self._allowed(causes.OVERRIDDEN, detail)
        shapes = [value.shape for value in inputs]
        if shapes != self._fitted:
            for shape, (name, points) in zip(shapes, self._shapes, strict=True):
                if not within(shape, points):
                    return self._missed(name, "shape", shape, points)
            by_name = dict(zip(self._wiring.inputs, shapes, strict=True))
            for group in self._equal:
                if len({by_name[name][axis] for name, axis in group}) > 1:
                    for name, _ in group:
                        self._fallbacks.record_miss(self.segment.name, name, "shape", by_name[name])
                    tied = listing(name for name, _ in group)
                    detail = f"{tied} differ in a dimension that the model names alike"
                    return self._allowed(causes.OUT_OF_RANGE, detail)
            self._fitted = shapes
        for name, slot, points in self._sizes:
            sizes = tuple(executor.to_host(values[slot]).ravel().tolist())
            if not within(sizes, points):
                return self._missed(name, "values", sizes, points)
        return None

    def _missed(self, name: str, kind: str, seen: tuple[int, ...], points: Points) -> str:
        self._fallbacks.record_miss(self.segment.name, name, kind, seen)
        low, _, high = map(list, points)
        detail = f"'{name}' has {kind} {list(seen)}, outside its range of {low} to {high}"
        return self._allowed(causes.OUT_OF_RANGE, detail)

    def _allowed(self, cause: str, detail: str) -> str:
        self._fallbacks.allow(self.segment.name, cause, detail)
        return cause
