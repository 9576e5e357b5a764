"""Groups nodes into the units that are placed whole."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from trtsub.converters.base import BaseConverter
from trtsub.ir.index import Graph, Node, free_tensors
from trtsub.ir.op_facts import QUANTIZERS, is_random
from trtsub.partition.refusals import Refusal


@dataclass(frozen=True)
class Mark:
    """Why a node stays on the CPU, or the nodes that compute it in an engine."""

    refusal: Refusal | None = None
    nodes: tuple[Node, ...] = ()
    # The earlier nodes that these stand for as well.
    claimed: tuple[Node, ...] = ()
    converters: tuple[BaseConverter, ...] = ()


@dataclass(frozen=True, eq=False)
class Unit:
    """A node, with the nodes that are repeated beside it so that no cut falls between them."""

    node: Node
    position: int
    mark: Mark
    # The tensors that it needs from other units, or from the feed.
    reads: tuple[str, ...]
    followers: tuple["Unit", ...] = field(repr=False)

    @property
    def in_engine(self) -> bool:
        return self.mark.refusal is None


def form_units(
    graph: Graph,
    marks: Mapping[str, Mark],
    stands_alone: Callable[[Node], bool],
) -> list[Unit]:
    """The units that the outputs need, in the graph's order.

    A follower goes wherever its readers go: a Q/DQ node, a node that only reworks constants,
    and one whose result has a type that cannot cross a cut.
    """
    units = []
    # For each tensor that a follower writes, its unit in an engine and on the CPU.
    beside: dict[bool, dict[str, Unit]] = {True: {}, False: {}}
    constant = set(graph.initializers)
    refused_quantizers: dict[str, Refusal] = {}

    def unit(position: int, node: Node, mark: Mark) -> Unit:
        near = {} if stands_alone(node) else beside[mark.refusal is None]
        direct = free_tensors([*mark.claimed, node]) if mark.claimed else node.reads
        reads = (
            read
            for name in direct
            if not graph.is_constant(name)
            for read in (near[name].reads if name in near else (name,))
        )
        followers = tuple(near[name] for name in direct if name in near)
        return Unit(node, position, mark, tuple(dict.fromkeys(reads)), followers)

    for position, node in enumerate(graph.nodes):
        mark = _with_its_quantizers(node, marks[node.name], graph, refused_quantizers)
        units.append(own := unit(position, node, mark))
        is_fixed = constant.issuperset(node.reads)
        follows = (
            node.op in QUANTIZERS or is_fixed or any(graph.tensor(n).exotic for n in node.writes)
        )
        if not follows or node.bodies or is_random(node):
            continue
        if is_fixed:
            constant.update(node.writes)
        on_cpu = own
        if own.in_engine:
            beside[True].update(dict.fromkeys(node.writes, own))
            on_cpu = unit(
                position, node, Mark(Refusal("neighbour", "it feeds a node that is on the CPU"))
            )
        elif node.op in QUANTIZERS and mark.refusal:
            refused_quantizers[node.outputs[0]] = mark.refusal
        beside[False].update(dict.fromkeys(node.writes, on_cpu))

    needed, live = set(graph.outputs), []
    for each in reversed(units):
        if not needed.isdisjoint(each.node.writes):
            live.append(each)
            needed.update(each.reads)
    return live[::-1]


def _with_its_quantizers(
    node: Node, mark: Mark, graph: Graph, refused: Mapping[str, Refusal]
) -> Mark:
    """A Q/DQ group is never cut, so a quantizer that stays on the CPU takes the group with it."""
    if mark.refusal is None and refused:
        for name in refused.keys() & free_tensors([*mark.claimed, node]):
            if node.op == "DequantizeLinear":
                return Mark(refused[name])
            if graph.producer(name, "DequantizeLinear"):
                return Mark(
                    refused[name].of("its Q/DQ group stays whole, and a quantizer is refused")
                )
    return mark
