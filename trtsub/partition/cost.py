"""Estimates whether an engine saves more time than its launch and its transfers cost."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from trtsub.backends.protocol import Costs
from trtsub.graph.index import Node
from trtsub.graph.work import flops
from trtsub.partition.refusals import Refusal
from trtsub.partition.segments import Program, Segment
from trtsub.partition.units import Unit
from trtsub.shapes.ranges import Ranges

# A few cores of a server, under ONNX Runtime.
_CPU_FLOPS = 100e9
_CPU_BYTES_PER_SECOND = 20e9
_CPU_NODE_SECONDS = 1e-6
# What one more CPU segment costs, ten times over.
_WORTH_A_SEGMENT = 200e-6
_LONGEST_SHAPE = 8


@dataclass(frozen=True)
class Estimator:
    ranges: Ranges
    costs: Costs

    def worth_overlapping(self, units: Sequence[Unit]) -> bool:
        nodes = (unit.node for unit in units)
        return self.costs.asynchronous and self._cpu_seconds(nodes) > _WORTH_A_SEGMENT

    def losses(self, program: Program) -> dict[Segment, Refusal]:
        """The engines that do not pay, each with the reason."""
        found = {}
        for engine, crossing in transfers(program):
            size = sum(self.ranges.typical(name).nbytes for name in crossing)
            cost = self.costs.launch_seconds + size / self.costs.transfer_bytes_per_second
            saving = self._cpu_seconds(engine.nodes) * (1 - 1 / self.costs.speedup)
            if saving <= cost:
                found[engine] = Refusal(
                    "cost",
                    f"its engine would save an estimated {saving * 1e6:.0f} us, and cost "
                    f"{cost * 1e6:.0f} us in launch and transfers",
                    "offload=all keeps it",
                )
        return found

    def sizes_for_the_cpu(self, program: Program) -> list[Unit]:
        """Engine units that only do arithmetic on sizes, for readers that are all on the CPU."""
        found = []
        read_by_engines: set[str] = set()
        read_by_cpu: set[str] = set()
        for segment in reversed(list(program.walk())):
            for unit in reversed(segment.units):
                moves = (
                    unit.in_engine
                    and read_by_engines.isdisjoint(unit.node.writes)
                    and not read_by_cpu.isdisjoint(unit.node.writes)
                    and all(map(self._is_size, (*unit.reads, *unit.node.writes)))
                )
                found += [unit] if moves else []
                (read_by_engines if unit.in_engine and not moves else read_by_cpu).update(
                    unit.reads
                )
        return found

    def _is_size(self, name: str) -> bool:
        tensor = self.ranges.typical(name)
        return tensor.value is not None and tensor.size <= _LONGEST_SHAPE

    def _cpu_seconds(self, nodes: Iterable[Node]) -> float:
        seconds = 0.0
        for node in nodes:
            work = flops(node, self.ranges.typical)
            written = sum(self.ranges.typical(name).nbytes for name in node.writes) if work else 0
            seconds += _CPU_NODE_SECONDS + work / _CPU_FLOPS + 2 * written / _CPU_BYTES_PER_SECOND
        return seconds


def transfers(program: Program) -> Iterator[tuple[Segment, list[str]]]:
    """Each engine, with the tensors that it takes from the host or hands to it."""
    on_device = {name for each in program.segments if each.is_engine for name in each.outputs}
    on_host = {*program.outputs}
    on_host.update(name for each in program.segments if not each.is_engine for name in each.inputs)
    for segment in program.segments:
        if segment.is_engine:
            uploads = [name for name in segment.inputs if name not in on_device]
            yield segment, uploads + [name for name in segment.outputs if name in on_host]
        for body in segment.bodies.values():
            yield from transfers(body)
