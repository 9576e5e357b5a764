"""Finds the counters of a Loop, and the limits that its condition holds them to."""

from dataclasses import dataclass

import numpy as np

from trtsub.ir.index import Graph, Node
from trtsub.ir.op_facts import RESHAPING


@dataclass(frozen=True)
class Counting:
    """What a Loop's body does with its counters."""

    loop: Node
    body: Graph

    @staticmethod
    def of(loop: Node, graph: Graph) -> "Counting":
        return Counting(loop, graph.body(loop.bodies["body"]))

    def start_of(self, name: str) -> str | None:
        """The tensor with the first value of an integer counter among the body's inputs.

        It is "" for the Loop's own count of iterations, which starts at 0, and None for no counter.
        """
        if name == self.body.inputs[0]:
            return ""
        carried = self._carried(name) if "int" in self.body.tensor(name).dtype else None
        return carried[0] if carried and self._one_more_than(carried[1]) == name else None

    def constant_through(self, name: str) -> str | None:
        """The outer tensor whose value this one has in every iteration, if there is one."""
        name = self._source(name)
        if carried := self._carried(name):
            return carried[0] if self._source(carried[1]) == name else None
        is_inner = self.body.producer(name) or name in self.loop.bodies["body"].inputs
        return None if is_inner else name

    def is_one_more(self, name: str, other: str) -> bool:
        """Whether it is the other plus 1, as the end of a Slice of one row is."""
        (one, more), (same, less) = self._with_offset(name), self._with_offset(other)
        return one == same and more == less + 1

    def is_never_negative(self, name: str) -> bool:
        """Whether it is a counter, with or without a constant added, that starts at 0 or more."""
        counter, offset = self._with_offset(name)
        if (start := self.start_of(counter)) is None:
            return False
        first = self.body.constant(start) if start else np.array(0)
        return first is not None and bool((first + offset >= 0).all())

    def limits(self) -> list[tuple[str, str]] | None:
        """Each start and limit in a condition of the form counter + 1 < limit, or an And of such.

        None for any other condition.
        """
        pending, found = [self.body.outputs[0]], []
        while pending:
            name = self._source(pending.pop())
            value, node = self.body.constant(name), self.body.producer(name, "And", "Less")
            if name in (self.body.inputs[1], self.loop.input(1)) or (
                value is not None and value.all()
            ):
                continue
            if node is None:
                return None
            if node.op == "And":
                pending += node.inputs
                continue
            counter, limit_name = map(self._before_float, node.inputs)
            start = self.start_of(self._one_more_than(counter))
            limit = self.constant_through(limit_name)
            if start is None or limit is None or "int" not in self.body.tensor(limit).dtype:
                return None
            found.append((start, limit))
        return found if found or self.loop.inputs[0] else None

    def _with_offset(self, name: str) -> tuple[str, int]:
        """Another tensor, and the constant that is added to it to give this one."""
        total = 0
        while node := self.body.producer(name := self._source(name), "Add"):
            steps = [self.body.constant(each) for each in node.inputs]
            if (step := steps[steps[0] is None]) is None or step.size != 1:
                break
            total, name = total + step.item(), node.inputs[steps[0] is not None]
        return name, total

    def _carried(self, name: str) -> tuple[str, str] | None:
        """For a value that is carried: what it starts as, and what an iteration makes of it."""
        inputs = self.loop.bodies["body"].inputs
        position = inputs.index(name) if name in inputs[2:] else 0
        return (self.loop.inputs[position], self.body.outputs[position - 1]) if position else None

    def _before_float(self, name: str) -> str:
        """tf2onnx compares its counters in float32, which is exact for 16 million iterations."""
        cast = self.body.producer(self._source(name), "Cast")
        is_wide = self.body.tensor(name).dtype in ("float32", "float64")
        return cast.inputs[0] if cast and is_wide else name

    def _one_more_than(self, name: str) -> str:
        node = self.body.producer(self._source(name), "Add")
        for one, other in (node.inputs, node.inputs[::-1]) if node else ():
            if (step := self.body.constant(one)) is not None and step.size == 1 and step == 1:
                return self._source(other)
        return ""

    def _source(self, name: str) -> str:
        while node := self.body.producer(name, "Cast", *RESHAPING):
            types = {self.body.tensor(each).dtype[:3] for each in (name, node.inputs[0])}
            if len(types) > 1:
                break
            name = node.inputs[0]
        return name
