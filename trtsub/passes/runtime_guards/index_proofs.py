"""Finds the lookups whose indices are in range for every request, and so need no check."""

from collections.abc import Iterable, Iterator
from typing import cast

from trtsub.analysis.lookups import Lookup
from trtsub.ir.index import Graph, Node, live_nodes, walk
from trtsub.shapes.symbolic.arithmetic import NotKnown, is_at_most
from trtsub.shapes.symbolic.expressions import Size, is_whole
from trtsub.shapes.symbolic.shapes import SymbolicShapes
from trtsub.shapes.symbolic.value_bounds import Entry, ValueBounds


def unproven(lookups: Iterable[Lookup], graph: Graph, sizes: SymbolicShapes) -> list[Lookup]:
    """Those of the graph's lookups that may be out of range. `sizes` knows its inputs."""
    values = ValueBounds(graph, sizes)
    # Most are constants into a shape. They are settled first, since following sizes takes time.
    left = [each for each in lookups if not _is_settled(each, graph)]
    names = {each.node.name for each in left}
    holders = (top for top in graph.nodes if any(each.name in names for each in walk([top])))
    wanted = (name for top in holders for name in top.writes)
    sizes.follow(_bodies_first(live_nodes(graph.nodes, wanted)), graph)
    return [each for each in left if not _is_in_range(each, values, sizes.slack)]


def _is_settled(lookup: Lookup, graph: Graph) -> bool:
    indices, limit = graph.constant(lookup.indices), lookup.limit(graph)
    if indices is None or limit is None:
        return False
    return bool(((indices >= -limit * lookup.may_be_negative) & (indices < limit)).all())


def _bodies_first(nodes: Iterable[Node]) -> Iterator[Node]:
    for node in nodes:
        for body in node.bodies.values():
            yield from _bodies_first(body.nodes)
        yield node


def _is_in_range(lookup: Lookup, values: ValueBounds, slack: Size) -> bool:
    try:
        for position, axis in enumerate(lookup.axes or [0]):
            ends = values.of(lookup.indices, Entry(-1, position) if lookup.axes[1:] else None)
            if not all(map(is_whole, ends)):
                return False
            low, high = cast("tuple[Size, Size]", ends)
            if not lookup.table:
                return is_at_most(0, low, slack)
            length, span = values.dims(lookup.table)[axis], lookup.span
            last = length - (values.dims(span)[axis] if isinstance(span, str) else span)
            first = length * -lookup.may_be_negative
            is_above_the_first = is_at_most(0, low, slack) or is_at_most(first, low, slack)
            if not (is_above_the_first and is_at_most(high, last, slack)):
                return False
    except (NotKnown, IndexError):
        return False
    return True
