"""Loops whose condition only counts, as tf2onnx and PyTorch write them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs
from onnx import helper

from trtsub.converters.base import BaseConverter, Fragment
from trtsub.converters.respelling import note_origins_in_bodies
from trtsub.converters.surgery import Rewrite
from trtsub.graph.index import Graph, Node
from trtsub.graph.loading import subgraphs

_COPIES = "Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze"


@dataclass(frozen=True)
class Counting:
    """What a Loop's body does with its counters."""

    loop: Node
    body: Graph

    @staticmethod
    def of(loop: Node, graph: Graph) -> "Counting":
        return Counting(loop, graph.body(loop.bodies["body"]))

    def start_of(self, name: str) -> str | None:
        """For a counter among the body's inputs: its first value, or "" for 0. Otherwise None."""
        if name == self.body.inputs[0]:
            return ""
        carried = self._carried(name)
        return carried[0] if carried and self._one_more_than(carried[1]) == name else None

    def constant_through(self, name: str) -> str | None:
        """The outer tensor whose value this one has in every turn, if there is one."""
        name = self._source(name)
        if carried := self._carried(name):
            return carried[0] if self._source(carried[1]) == name else None
        is_inner = self.body.producer(name) or name in self.loop.bodies["body"].inputs
        return None if is_inner else name

    def is_one_more(self, name: str, other: str) -> bool:
        """Whether it is the other plus 1, as the end of a Slice of one row is."""

        def offset(each: str) -> tuple[str, int]:
            total = 0
            while node := self.body.producer(each := self._source(each), "Add"):
                steps = [self.body.constant(name) for name in node.inputs]
                if (step := steps[steps[0] is None]) is None or step.size != 1:
                    break
                total, each = total + step.item(), node.inputs[steps[0] is not None]
            return each, total

        (one, more), (same, less) = offset(name), offset(other)
        return one == same and more == less + 1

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
            start = self.start_of(self._one_more_than(node.inputs[0]))
            limit = self.constant_through(node.inputs[1])
            if start is None or limit is None or "int" not in self.body.tensor(limit).dtype:
                return None
            found.append((start, limit))
        return found if found or self.loop.inputs[0] else None

    def turns(self, graph: Rewrite) -> gs.Tensor:
        """How often the body runs, as an int64 scalar."""

        def scalar(name: str) -> gs.Tensor:
            return graph.op("Reshape", graph.cast(graph.given(name), np.int64), [])

        most = [scalar(self.loop.inputs[0])] if self.loop.inputs[0] else []
        for start, limit in self.limits() or ():
            # The condition is first tested after a turn.
            most.append(
                graph.op("Max", graph.op("Sub", scalar(limit), scalar(start) if start else 0), 1)
            )
        count = graph.op("Max", graph.op("Min", *most), 0)
        return graph.op("Mul", count, scalar(self.loop.inputs[1])) if self.loop.input(1) else count

    def _carried(self, name: str) -> tuple[str, str] | None:
        """For a value that is carried: what it starts as, and what a turn makes of it."""
        inputs = self.loop.bodies["body"].inputs
        position = inputs.index(name) if name in inputs[2:] else 0
        return (self.loop.inputs[position], self.body.outputs[position - 1]) if position else None

    def _one_more_than(self, name: str) -> str:
        node = self.body.producer(self._source(name), "Add")
        for one, other in (node.inputs, node.inputs[::-1]) if node else ():
            if (step := self.body.constant(one)) is not None and step.size == 1 and step == 1:
                return self._source(other)
        return ""

    def _source(self, name: str) -> str:
        while node := self.body.producer(name, *_COPIES):
            types = {self.body.tensor(each).dtype[:3] for each in (name, node.inputs[0])}
            if len(types) > 1:
                break
            name = node.inputs[0]
        return name


class CountedLoop(BaseConverter):
    """A Loop whose condition only counts its turns, with their number in the condition's place."""

    ops = ("Loop",)

    def claim(self, node: Node, graph: Graph) -> Sequence[Node] | None:
        counting, first = Counting.of(node, graph), graph.constant(node.input(1))
        is_plain = counting.body.producer(counting.body.outputs[0], "Identity") and (
            not node.input(1) or (first is not None and first.all())
        )
        limits = None if node.domain or node.opset < 13 else counting.limits()
        has_sequence = any(graph.tensor(name).container for name in node.inputs)
        return None if limits is None or has_sequence or (is_plain and not limits) else ()

    def fragment(self, node: Node, claimed: Sequence[Node], graph: Graph) -> Fragment:
        rewrite = Rewrite([node], graph, node.opset)
        count = Counting.of(node, graph).turns(rewrite)
        carried = rewrite.nodes[0].inputs[2:]
        results = rewrite.node("Loop", count, np.array(True), *carried, outputs=len(node.outputs))
        fragment = rewrite.export(results)
        loop = next(each for each in fragment.node if each.op_type == "Loop")
        loop.attribute.extend(node.proto.attribute)
        note_origins_in_bodies(loop)
        ((_, body),) = subgraphs(loop)
        body.output[0].name = going = graph.names.derived(node.name, "going")
        body.node.append(helper.make_node("Identity", [body.input[1].name], [going]))
        return Fragment(fragment, node.opset)
