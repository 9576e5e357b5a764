"""The partitioner's result."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from trtsub.converters.base import BaseConverter
from trtsub.ir.index import Graph, Node, free_tensors, live_nodes, without_repeats
from trtsub.partition.refusals import Split
from trtsub.partition.units import Unit


@dataclass(frozen=True, eq=False)
class Segment:
    # The graph or the body that it is a part of.
    graph: Graph
    units: tuple[Unit, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    # For a control-flow node that the runtime drives.
    bodies: Mapping[str, "Program"] = field(default_factory=dict)

    @staticmethod
    def of(graph: Graph, units: Sequence[Unit], is_wanted: Callable[[str], bool]) -> "Segment":
        written = dict.fromkeys(name for unit in units for name in unit.node.writes)
        inputs = dict.fromkeys(n for unit in units for n in unit.reads if n not in written)
        return Segment(graph, tuple(units), tuple(inputs), tuple(filter(is_wanted, written)))

    @property
    def is_engine(self) -> bool:
        return bool(self.units) and self.units[0].in_engine

    @cached_property
    def members(self) -> tuple[Unit, ...]:
        """Its units and all their followers, in order."""
        found = {unit.position: unit for unit in self.units}
        pending = list(self.units)
        while pending:
            for follower in pending.pop().followers:
                if follower.position not in found:
                    found[follower.position] = follower
                    pending.append(follower)
        return tuple(found[position] for position in sorted(found))

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        """The model's own nodes that compute it."""
        nodes = {node for unit in self.members for node in (*unit.mark.claimed, unit.node)}
        return tuple(sorted(nodes, key=self.graph.position))

    @property
    def converters(self) -> list[BaseConverter]:
        return [each for unit in self.members for each in unit.mark.converters]

    @cached_property
    def converted(self) -> Graph:
        """The nodes that its marks give, before any tuning or lower precision."""
        nodes = without_repeats(node for unit in self.members for node in unit.mark.nodes)
        live = live_nodes(nodes, self.outputs, set(self.inputs))
        used = {*free_tensors(live), *self.outputs}
        return self.graph.part(live, filter(used.__contains__, self.inputs), self.outputs)

    def part(self, units: Sequence[Unit]) -> "Segment":
        """Some of its units, with the outputs that the others or later segments read."""
        chosen = set(units)
        read = {name for unit in self.units if unit not in chosen for name in unit.reads}
        return Segment.of(self.graph, units, read.union(self.outputs).__contains__)


@dataclass(frozen=True)
class Program:
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    segments: tuple[Segment, ...]
    # Those that it was cut by, in its bodies too.
    splits: tuple[Split, ...] = ()

    def walk(self) -> Iterator[Segment]:
        """Each segment, followed by those in its bodies."""
        for segment in self.segments:
            yield segment
            for body in segment.bodies.values():
                yield from body.walk()

    @property
    def engines(self) -> list[Segment]:
        return [segment for segment in self.walk() if segment.is_engine]
