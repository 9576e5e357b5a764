"""Drives an If, Loop or Scan whose bodies hold engines."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from trtsub.errors import RequestError
from trtsub.runtime.executor import Executor
from trtsub.runtime.schedule import Schedule
from trtsub.runtime.steps import CpuStep, Slots

# Runs the named body on these inputs.
Turn = Callable[[str, Sequence[Any]], list[Any]]


class ControlFlowStep:
    def __init__(self, whole: CpuStep, bodies: Mapping[str, Schedule], slots: Slots) -> None:
        """`whole` runs the node on ONNX Runtime, which knows what a loop of no turns yields."""
        self.segment, self.cpu = whole.segment, whole
        assert self.segment.control_flow is not None
        self._node = self.segment.control_flow
        self._bodies, self.slots = bodies, slots
        self._drive = {"If": self._if, "Loop": self._loop, "Scan": self._scan}[self._node.op]

    def run(self, values: list[Any], executor: Executor) -> None:
        slots = self.slots
        inputs = [executor.to_host(values[slots[n]]) if n else None for n in self._node.inputs]
        results = self._drive(inputs, lambda key, fed: self._bodies[key].run(fed, values, executor))
        if results is None:
            self.cpu.compute(values, executor)
        else:
            for name, result in zip(self._node.outputs, results, strict=True):
                if name in self.segment.outputs:
                    values[slots[name]] = result
        executor.trail.append((self.segment.name, "cpu"))

    def _if(self, inputs: list[Any], turn: Turn) -> list[Any] | None:
        return turn("then_branch" if inputs[0].all() else "else_branch", ())

    def _loop(self, inputs: list[Any], turn: Turn) -> list[Any] | None:
        count, condition, *carried = inputs
        ranks = self._list("counter_ranks", [0, 0])
        going = np.full((1,) * ranks[1], True if condition is None else condition.all())
        scanned = []
        for number in itertools.count() if count is None else range(count.item()):
            if not going.all():
                break
            going, *results = turn("body", [np.full((1,) * ranks[0], number), going, *carried])
            carried, scans = results[: len(carried)], results[len(carried) :]
            scanned.append(scans)
        if not scanned:
            return None
        return [*carried, *(self._stack(column, 0) for column in zip(*scanned, strict=True))]

    def _scan(self, inputs: list[Any], turn: Turn) -> list[Any] | None:
        count = self._list("num_scan_inputs", [])[0]
        carried = inputs[:-count]
        tapes = [
            np.moveaxis(tensor, axis, 0)[:: -1 if backwards else 1]
            for tensor, axis, backwards in zip(
                inputs[-count:],
                self._list("scan_input_axes", [0] * count),
                self._list("scan_input_directions", [0] * count),
                strict=True,
            )
        ]
        if len({len(tape) for tape in tapes}) > 1 or not len(tapes[0]):
            return None
        scanned = []
        for number in range(len(tapes[0])):
            results = turn("body", [*carried, *(tape[number, ...].copy() for tape in tapes)])
            carried, scans = results[: len(carried)], results[len(carried) :]
            scanned.append(scans)
        zeros = [0] * len(scanned[0])
        layout = self._list("scan_output_axes", zeros), self._list("scan_output_directions", zeros)
        return carried + [
            self._stack(column[:: -1 if backwards else 1], axis)
            for column, axis, backwards in zip(zip(*scanned, strict=True), *layout, strict=True)
        ]

    def _list(self, attribute: str, default: list[int]) -> list[int]:
        value = self._node.attributes.get(attribute, default)
        return [value] if isinstance(value, int) else value

    def _stack(self, column: Sequence[Any], axis: int) -> Any:
        try:
            return np.stack(column, axis)
        except ValueError as error:
            raise RequestError(
                f"The model fails on this request, in {self.segment.name}: "
                f"a scan output changes shape between turns ({error})."
            ) from error
