"""`y[mask] = f(x[mask])`, with sizes that do not depend on data."""

from collections.abc import Callable, Sequence

from trtsub.converters.base import BaseConverter, Fragment
from trtsub.converters.masks.padded_rows import PaddedRows
from trtsub.converters.masks.regions import SELECTS, Regions
from trtsub.converters.surgery import Decline, Rewrite
from trtsub.ir.index import Graph, Node
from trtsub.shapes.ranges.derive import Ranges


class PaddedSelection(BaseConverter):
    """Gives a selection one row for each element of its mask: those selected, then repeats.

    The scatter that ends a region claims all of it, so the CPU keeps the model's own nodes.
    """

    ops = *SELECTS, "ScatterND"

    def __init__(self, ranges: Ranges, is_worth_it: Callable[[Sequence[Node]], bool]) -> None:
        self._ranges, self._is_worth_it = ranges, is_worth_it
        self._regions: dict[Node, Regions] = {}

    def claim(self, node: Node, graph: Graph) -> Sequence[Node] | None:
        regions = self._regions_of(graph)
        if node.op == "ScatterND":
            region = regions.before(node)
            return region if region and not self._obstacle(node, regions) else None
        exits = regions.exits_of(node)
        if why := next(filter(None, (self._obstacle(each, regions) for each in exits)), None):
            raise Decline(f"its rows cannot be padded to a fixed number, since {why}")
        return None

    def fragment(self, node: Node, claimed: Sequence[Node], graph: Graph) -> Fragment:
        rewrite = Rewrite([*claimed, node], graph, node.opset)
        padding = PaddedRows(rewrite, self._regions_of(graph))
        *region, scatter = zip([*claimed, node], list(rewrite.nodes), strict=True)
        for pair in region:
            padding.repeat(*pair)
        return Fragment(rewrite.export(padding.scatter(*scatter)), node.opset)

    def _obstacle(self, scatter: Node, regions: Regions) -> str | None:
        if self._is_worth_it(regions.before(scatter)):
            return regions.obstacle(scatter)
        return "the work on rows that are not selected would cost more than the cut"

    def _regions_of(self, graph: Graph) -> Regions:
        last = graph.nodes[-1]
        if last not in self._regions:
            self._regions[last] = Regions(graph, self._ranges)
        return self._regions[last]
