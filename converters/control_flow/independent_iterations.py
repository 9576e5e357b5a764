from collections.abc import Sequence
from functools import cache, partial

from trtsub.analysis.loop_counters import Counting
from trtsub.converters.base import BaseConverter, Fragment
from trtsub.converters.control_flow.all_iterations import AllIterations
from trtsub.converters.control_flow.run_reductions import MOST_ROWS
from trtsub.converters.surgery import Decline, Rewrite
from trtsub.ir.index import Graph, Node, walk
from trtsub.ir.opsets import in_opset
from trtsub.shapes.ranges.data_sizes import sized_by_data
from trtsub.shapes.ranges.derive import Ranges

_OPSET = 18


class IndependentIterations(BaseConverter):
    """A Loop whose iterations do not depend on each other, as one computation for them all.

    It may stack its results, or put them into a sequence that is then joined.
    """

    ops = "ConcatFromSequence", "Loop"

    def __init__(self, model: Graph, ranges: Ranges) -> None:
        self._ranges, self._sized_by_data = ranges, cache(partial(sized_by_data, model))

    def _most_rows(self, name: str) -> int:
        """Inside an engine, nothing holds a size that follows from values to its range."""
        shapes = None if name in self._sized_by_data() else self._ranges.shape(name)
        return shapes[2][0] if shapes else MOST_ROWS - 1

    def claim(self, node: Node, graph: Graph) -> Sequence[Node] | None:
        loop = node if node.op == "Loop" else graph.producer(node.inputs[0], "Loop")
        if loop is None or node.domain or Counting.of(loop, graph).limits() is None:
            return None
        if loop is node:
            # Only a loop that slices or crops is sure to gain. Others may be recurrent.
            is_map = any(each.op in ("Resize", "Slice") for each in walk([loop]))
            carried = loop.outputs[: len(loop.inputs) - 2]
            is_read = any(graph.readers(name) or name in graph.outputs for name in carried)
            return () if is_map and not is_read else None
        start = graph.producer(loop.input(2 + loop.outputs.index(node.inputs[0])), "SequenceEmpty")
        return [start, loop] if start else None

    def fragment(self, node: Node, claimed: Sequence[Node], graph: Graph) -> Fragment:
        loop = claimed[-1] if claimed else node
        counting = Counting.of(loop, graph)
        body = in_opset(counting.body, _OPSET)
        rewrite = Rewrite([*claimed, node], graph, body.opsets[""])
        iterations, carried = (
            AllIterations(counting, body, rewrite, self._most_rows),
            len(loop.inputs) - 2,
        )
        if loop is node:
            # Nothing reads what is carried, so its first value will do.
            starts = rewrite.nodes[0].inputs[2:]
            results = [*starts, *map(iterations.stacked, body.outputs[1 + carried :])]
            return Fragment(rewrite.export(results), rewrite.opset)
        position = loop.outputs.index(node.inputs[0])
        name = body.outputs[1 + position]
        while copy := body.producer(name, "Identity"):
            name = copy.inputs[0]
        insert = body.producer(name, "SequenceInsert")
        if insert is None or insert.inputs[0] != body.inputs[2 + position] or insert.input(2):
            raise Decline("the loop does not append one tensor in each iteration")
        if node.attrs["axis"] != 0:
            raise Decline("it covers joins along the first axis")
        items = iterations.stacked(insert.inputs[1])
        if not node.attrs.get("new_axis"):
            op = rewrite.op
            rows = op("Mul", op("Shape", items, end=1), op("Shape", items, start=1, end=2))
            items = op("Reshape", items, op("Concat", rows, op("Shape", items, start=2), axis=0))
        return Fragment(rewrite.export(items), rewrite.opset)
