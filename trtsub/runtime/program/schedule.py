"""A list of instructions, with every tensor's name resolved to a slot."""

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, Protocol, TypeVar

from trtsub.bundle.manifest import ProgramEntry, SegmentEntry
from trtsub.runtime.executor import Executor
from trtsub.runtime.program.instructions import Slots
from trtsub.values import Value

_T = TypeVar("_T")


class Instruction(Protocol):
    segment: SegmentEntry
    slots: Slots

    def run(self, values: list[Value], executor: Executor) -> None: ...


class Schedule:
    def __init__(
        self, entry: ProgramEntry, instructions: Sequence[Instruction], slots: Slots
    ) -> None:
        self._inputs = [slots[name] for name in entry.inputs]
        self._outputs = [slots[name] for name in entry.outputs]
        own = {name for instruction in instructions for name in instruction.segment.outputs} - {
            *entry.outputs
        }
        last_reader = {
            name: instruction
            for instruction in instructions
            for name in instruction.segment.inputs
            if name in own
        }
        # What is left to wait for at the end is its work.
        engines = [
            instruction.segment.name for instruction in instructions if instruction.segment.engine
        ]
        self._last_engine = engines[-1] if engines else ""
        self._instructions = [
            (
                instruction,
                instruction.segment.name,
                [slots[n] for n in instruction.segment.inputs if last_reader.get(n) is instruction],
            )
            for instruction in instructions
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
        for instruction, name, spent in self._instructions:
            if watcher is None:
                instruction.run(values, executor)
            else:
                watcher.run(instruction, values, executor)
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
