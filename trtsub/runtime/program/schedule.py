"""A list of steps, with every tensor's name resolved to a slot."""

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, Protocol, TypeVar

from trtsub.bundle.manifest import ProgramEntry, SegmentEntry
from trtsub.runtime.executor import Executor
from trtsub.runtime.program.instructions import Slots
from trtsub.values import Value

_T = TypeVar("_T")


class Step(Protocol):
    segment: SegmentEntry
    slots: Slots

    def run(self, values: list[Value], executor: Executor) -> None: ...


class Schedule:
    def __init__(self, entry: ProgramEntry, steps: Sequence[Step], slots: Slots) -> None:
        self._inputs = [slots[name] for name in entry.inputs]
        self._outputs = [slots[name] for name in entry.outputs]
        own = {name for step in steps for name in step.segment.outputs} - {*entry.outputs}
        last_reader = {name: step for step in steps for name in step.segment.inputs if name in own}
        # What is left to wait for at the end is its work.
        engines = [step.segment.name for step in steps if step.segment.engine]
        self._last_engine = engines[-1] if engines else ""
        self._steps = [
            (
                step,
                step.segment.name,
                [slots[n] for n in step.segment.inputs if last_reader.get(n) is step],
            )
            for step in steps
        ]

    def run(
        self,
        inputs: Sequence[Value],
        values: list[Value],
        executor: Executor,
        finish: Callable[[list[Any]], _T],
    ) -> _T:
        """`finish` takes the outputs out of the engines' buffers, which are idle afterwards."""
        for slot, value in zip(self._inputs, inputs, strict=True):
            values[slot] = value
        watcher, seconds, then = executor.watcher, executor.clock, perf_counter()
        for step, name, spent in self._steps:
            if watcher is None:
                step.run(values, executor)
            else:
                watcher.run(step, values, executor)
            for slot in spent:
                values[slot] = None
            now = perf_counter()
            seconds[name] += now - then
            then = now
        try:
            return finish([values[slot] for slot in self._outputs])
        finally:
            executor.wait()
            if self._last_engine:
                seconds[self._last_engine] += perf_counter() - then
