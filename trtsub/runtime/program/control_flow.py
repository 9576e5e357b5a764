"""Drives an If, Loop or Scan whose bodies hold engines."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from trtsub.bundle.manifest import SegmentEntry
from trtsub.errors import RequestError
from trtsub.runtime.executor import Executor
from trtsub.runtime.program.instructions import CpuInstruction, Slots
from trtsub.runtime.program.schedule import Schedule
from trtsub.values import Value

# Runs the named body on these inputs.
RunBody = Callable[[str, Sequence[Any]], list[Any]]


def state_on_device(segment: SegmentEntry) -> set[int]:
    """The positions of a Loop's carried values that engines write, and that only engines read."""
    if segment.control_flow is None or segment.control_flow.op != "Loop":
        return set()
    body = segment.bodies["body"]
    written = {name for each in body.segments if each.engine for name in each.outputs}
    on_host = {name for each in body.segments for name in read_on_host(each)}
    pairs = enumerate(zip(body.inputs[2:], body.outputs[1:], strict=False))
    return {
        n
        for n, (read, write) in pairs
        if write in written and read not in {*on_host, *body.outputs}
    }


def read_on_host(segment: SegmentEntry) -> list[str]:
    if segment.control_flow:
        skipped = state_on_device(segment)
        return [name for n, name in enumerate(segment.control_flow.inputs, -2) if n not in skipped]
    return list(segment.engine.values) if segment.engine else segment.inputs


class ControlFlowInstruction:
    def __init__(self, whole: CpuInstruction, bodies: Mapping[str, Schedule], slots: Slots) -> None:
        """`whole` runs the node on ONNX Runtime, which knows what zero iterations yield."""
        self.segment, self.cpu = whole.segment, whole
        assert self.segment.control_flow is not None
        self._node = self.segment.control_flow
        self._bodies, self.slots = bodies, slots
        self._on_device = state_on_device(self.segment)
        self._drive = {"If": self._if, "Loop": self._loop, "Scan": self._scan}[self._node.op]

    def run(self, values: list[Value], executor: Executor) -> None:
        slots, lane, stores = self.slots, executor.lane, executor.stores
        given = (values[slots[name]] if name else None for name in self._node.inputs)
        inputs = [v if n - 2 in self._on_device else lane.to_host(v) for n, v in enumerate(given)]

        def kept(position: int, value: Value) -> Any:
            if position not in self._on_device:
                return lane.to_host(value)
            if (key := (self.segment.name, position)) not in stores:
                stores[key] = lane.store(0)
            return lane.put("", value, stores[key])

        def finish(outputs: list[Value]) -> list[Any]:
            return [kept(position, value) for position, value in enumerate(outputs, -1)]

        def run_body(key: str, fed: Sequence[Any]) -> list[Any]:
            return self._bodies[key].run(fed, values, executor, finish)

        results = self._drive(inputs, run_body)
        if results is None:
            self.cpu.compute(values, executor)
        else:
            for name, result in zip(self._node.outputs, results, strict=True):
                if name in self.segment.outputs:
                    values[slots[name]] = result
        executor.trail.append((self.segment.name, "cpu", ""))

    def _if(self, inputs: list[Value], run_body: RunBody) -> list[Any] | None:
        return run_body("then_branch" if inputs[0].all() else "else_branch", ())

    def _loop(self, inputs: list[Value], run_body: RunBody) -> list[Any] | None:
        count, condition, *carried = inputs
        ranks = self._list("counter_ranks", [0, 0])
        going = np.full((1,) * ranks[1], True if condition is None else condition.all())
        scanned = []
        for number in itertools.count() if count is None else range(count.item()):
            if not going.all():
                break
            going, *results = run_body("body", [np.full((1,) * ranks[0], number), going, *carried])
            carried, scans = results[: len(carried)], results[len(carried) :]
            scanned.append(scans)
        if not scanned:
            return None
        return [*carried, *(self._stack(column, 0) for column in zip(*scanned, strict=True))]

    def _scan(self, inputs: list[Value], run_body: RunBody) -> list[Any] | None:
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
            results = run_body("body", [*carried, *(tape[number, ...].copy() for tape in tapes)])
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
                f"a scan output changes shape between iterations ({error})."
            ) from error
