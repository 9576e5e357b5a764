"""Estimates whether an engine saves more time than its launch and its transfers cost."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from trtsub.analysis.work import MATRIX_OPS, flops, times_the_work
from trtsub.backends.protocol import Costs
from trtsub.ir.index import Node
from trtsub.ir.op_facts import DATA_SIZED
from trtsub.partition.refusals import Refusal
from trtsub.partition.segments import Program, Segment
from trtsub.partition.units import Unit
from trtsub.shapes.ranges.derive import Ranges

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

    def worth_padding(self, region: Sequence[Node]) -> bool:
        """Whether an engine works on every row sooner than the host selects some, and back."""
        typical = self.ranges.typical
        work = sum(flops(node, typical) for node in region if node.op in MATRIX_OPS)
        selected = (name for node in region if node.op in DATA_SIZED for name in node.reads)
        cuts = 2 * self.costs.launch_seconds + 2 * self._transfer_seconds(selected)
        return work / (_CPU_FLOPS * self.costs.speedup) < cuts + _WORTH_A_SEGMENT

    def multiplied_work(self, node: Node) -> Refusal | None:
        """Why a cut is better than this node's form in an engine, if it is so in every profile."""
        reasons = []
        for name, profile in self.ranges.profiles.items():
            at = Estimator(Ranges({name: profile}), self.costs)
            if (times := times_the_work(node, at.ranges.typical)) == 1:
                return None
            ours = times * flops(node, at.ranges.typical) / (_CPU_FLOPS * self.costs.peak_speedup)
            crossing = at._transfer_seconds((*node.inputs[:2], *node.writes))
            cut = at._cpu_seconds([node]) + crossing + self.costs.launch_seconds + _WORTH_A_SEGMENT
            if ours <= cut:
                return None
            reasons.append(
                f"an engine would do {times:.3g} times its work, in an estimated "
                f"{ours * 1e3:.3g} ms, and the CPU takes {cut * 1e3:.3g} ms with its cut"
            )
        return Refusal("cost", reasons[0], "offload=all keeps it")

    def is_slight(self, nodes: Collection[Node]) -> bool:
        """Whether the CPU does them in less than another engine would cost."""
        has_a_layer = any(node.op in MATRIX_OPS or node.bodies for node in nodes)
        return not has_a_layer and self._cpu_seconds(nodes) < _WORTH_A_SEGMENT

    def losses(self, program: Program) -> dict[Segment, Refusal]:
        """The engines that pay in no profile, each with the reason."""
        profiles = self.ranges.profiles.items()
        first, *others = (
            Estimator(Ranges({name: each}), self.costs)._losses(program) for name, each in profiles
        )
        return {each: why for each, why in first.items() if all(each in lost for lost in others)}

    def _losses(self, program: Program) -> dict[Segment, Refusal]:
        found = {}
        for engine, crossing, spared in transfers(program):
            cost = self.costs.launch_seconds + self._transfer_seconds(crossing)
            saving = self._cpu_seconds(engine.nodes) * (1 - 1 / self.costs.speedup)
            saving += self._transfer_seconds(spared)
            if saving <= cost:
                found[engine] = Refusal(
                    "cost",
                    f"its engine would save an estimated {saving * 1e6:.0f} us, and cost "
                    f"{cost * 1e6:.0f} us in launch and transfers",
                    "offload=all keeps it",
                )
        return found

    def sizes_for_the_cpu(self, program: Program, sizing: Collection[str]) -> list[Unit]:
        """Engine units that only do arithmetic on sizes, for readers that are all on the CPU.

        The results of the nodes in `sizing` go to the host whoever reads them.
        """
        found = []
        read_by_engines: set[str] = set()
        read_by_cpu: set[str] = set()
        for segment in reversed(list(program.walk())):
            for unit in reversed(segment.units):
                writes = unit.node.writes
                is_for_cpu = read_by_engines.isdisjoint(writes) and read_by_cpu.intersection(writes)
                moves = (
                    unit.in_engine
                    and (is_for_cpu or unit.node.name in sizing)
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

    def _transfer_seconds(self, names: Iterable[str]) -> float:
        size = sum(self.ranges.typical(name).nbytes for name in set(names))
        return size / self.costs.transfer_bytes_per_second

    def _cpu_seconds(self, nodes: Iterable[Node]) -> float:
        seconds = 0.0
        for node in nodes:
            work = flops(node, self.ranges.typical)
            written = sum(self.ranges.typical(name).nbytes for name in node.writes) if work else 0
            # A product with few rows, as in a decoder's step, takes as long as reading its weights.
            weights = self.ranges.typical(node.input(1)).nbytes * (node.op in MATRIX_OPS)
            computing = max(work / _CPU_FLOPS, weights / _CPU_BYTES_PER_SECOND)
            seconds += _CPU_NODE_SECONDS + computing + 2 * written / _CPU_BYTES_PER_SECOND
        return seconds


def transfers(program: Program) -> Iterator[tuple[Segment, list[str], list[str]]]:
    """Each engine, with the tensors that cross to or from the host with it, and without it."""
    engines = [each for each in program.segments if each.is_engine]
    on_device = {name for each in engines for name in each.outputs}
    read_on_device = {name for each in engines for name in each.inputs}
    on_host = {*program.outputs}
    on_host.update(name for each in program.segments if not each.is_engine for name in each.inputs)
    for segment in program.segments:
        if segment.is_engine:
            crossing = [name for name in segment.inputs if name not in on_device]
            crossing += on_host.intersection(segment.outputs)
            spared = [name for name in segment.inputs if name in on_device and name not in on_host]
            yield segment, crossing, [*spared, *read_on_device.intersection(segment.outputs)]
        for body in segment.bodies.values():
            yield from transfers(body)
