"""Estimates what it costs to raise a layer to a wider format, so that the guard raises cheap ones.

A layer takes as long as its arithmetic or its bytes do, whichever is slower. The figures are round
ones for a mid-range GPU with tensor cores. Only their ratios matter: they are no measured time.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from trtsub.analysis.work import MATRIX_OPS, Typical, flops
from trtsub.ir.index import Graph, Node, walk
from trtsub.ir.op_facts import READS_SHAPE_ONLY
from trtsub.partition.segments import Segment
from trtsub.passes.tuning.attention import attentions

# By the bits of a number. Only fp32 does without tensor cores.
_FLOPS = {32: 20e12, 16: 80e12, 8: 160e12, 4: 80e12}
_BYTES_PER_SECOND = 500e9
_LAUNCH_SECONDS = 3e-6
# For each of an attention's two products: itself, and the casts, copies and Softmax around it.
_LAUNCHES_UNFUSED = 3
# Each product of an attention that is not fused passes over the scores once, and so does Softmax.
_PASSES_OVER_THE_SCORES = 2


@dataclass(frozen=True)
class Cost:
    seconds: float = 0
    bytes: float = 0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.seconds + other.seconds, self.bytes + other.bytes)


class RaiseCosts:
    """At the opt shapes. Layers go by the names that they have after conversion."""

    def __init__(self, engines: Iterable[Segment], typical: Typical) -> None:
        self._typical = typical
        self._layers: dict[str, tuple[Node, Graph]] = {}
        # For each product of an attention: both of them, since raising either undoes the fusion.
        self.attentions: dict[str, tuple[str, ...]] = {}
        for segment in engines:
            own = {node.name: node for node in walk(segment.nodes) if not node.bodies}
            for node in walk(segment.converted.nodes):
                # Only the model's own nodes have known sizes.
                origin = next((own[name] for name in node.origins if name in own), node)
                self._layers[node.name] = origin, segment.graph
            for each in attentions(segment.converted):
                names = tuple(product.name for product in each.products)
                self.attentions |= dict.fromkeys(names, names)

    def of_all_layers(self, bits: int) -> Cost:
        layers = {node: n for n, (node, _) in self._layers.items() if node.op in MATRIX_OPS}
        return sum((self._of(name, bits) for name in layers.values()), Cost())

    def of_raising(self, names: Collection[str], narrow: int, wide: int) -> Cost:
        """What those layers take with `wide` bits for a number, beyond what they take now."""
        total = self._of_followers(names) if wide == 32 else Cost()
        for name in names:
            before, after = self._of(name, narrow), self._of(name, wide)
            # A wider layer needs casts, which cost a launch where they do not fuse.
            launches = _LAUNCHES_UNFUSED if name in self.attentions else 1
            seconds = max(0, after.seconds - before.seconds) + launches * _LAUNCH_SECONDS
            total += Cost(seconds, after.bytes - before.bytes)
        return total

    def _of_followers(self, names: Iterable[str]) -> Cost:
        """The nodes up to the next layer are raised too, which may be a whole residual stream.

        Most of them run inside one kernel. A tensor that several nodes read is stored, though.
        """
        pending = [self._layers[name] for name in names if name in self._layers]
        reached, stored = set[Node](), 0
        while pending:
            node, graph = pending.pop()
            for name in node.writes:
                readers = [e for e in graph.readers(name) if e.op not in READS_SHAPE_ONLY]
                is_stored = node in reached and len(readers) > 1
                stored += is_stored * self._typical(name).size * (1 + len(readers))
                for each in readers:
                    if each.op not in MATRIX_OPS and each not in reached:
                        reached.add(each)
                        pending.append((each, graph))
        return Cost(2 * stored / _BYTES_PER_SECOND, 2 * stored)

    def _of(self, name: str, bits: int) -> Cost:
        if name not in self._layers:
            return Cost()
        node, graph = self._layers[name]
        sizes = {each: self._typical(each).size for each in (*node.reads, *node.writes)}
        # A lookup reads only a little of its table.
        weights = sum(sizes[each] for each in node.reads if graph.is_constant(each))
        weights *= node.op in MATRIX_OPS
        activations = sum(size for each, size in sizes.items() if not graph.is_constant(each))
        if pair := self.attentions.get(name):
            scores = sizes[node.writes[0] if name == pair[0] else node.reads[0]]
            # Fused, the scores never leave the kernel.
            activations += scores * (_PASSES_OVER_THE_SCORES * (bits == 32) - 1)
        moved = (weights * bits + activations * max(bits, 16)) / 8
        seconds = max(flops(node, self._typical) / _FLOPS[bits], moved / _BYTES_PER_SECOND)
        return Cost(seconds + _LAUNCH_SECONDS, moved)
