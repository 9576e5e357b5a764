from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate

import onnx_graphsurgeon as gs

from trtsub.converters.base import Converter
from trtsub.converters.surgery import Decline, Results, Rewrite, optional
from trtsub.ir.index import Graph, Node

# For each op that makes a sequence, the position of the input that must be a constant.
_FIXED_BY = {"SequenceAt": 1, "SequenceErase": 1, "SequenceInsert": 2, "SplitToSequence": 1}
_EDITS = "SequenceErase", "SequenceInsert"
_SOURCES = "SequenceConstruct", "SequenceEmpty", "SplitToSequence"


class FixedSequence(Converter):
    """Reads from a sequence whose length and order are known, as plain tensors."""

    ops = "ConcatFromSequence", "SequenceAt", "SequenceLength"

    def claim(self, node: Node, graph: Graph) -> Sequence[Node] | None:
        chain = [node]
        while chain[-1].op not in _SOURCES:
            source = graph.producer(chain[-1].inputs[0], *_EDITS, *_SOURCES)
            if source is None:
                return None
            chain.append(source)
        deciding = (each.input(_FIXED_BY[each.op]) for each in chain if each.op in _FIXED_BY)
        return chain[1:] if all(map(graph.is_constant, filter(None, deciding))) else None

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        items: list[Callable[[], gs.Tensor]] = []
        for step in graph.nodes[:-1]:
            if step.op == "SplitToSequence":
                items = _pieces(graph, step)
            elif step.op == "SequenceConstruct":
                items = [partial(graph.op, "Identity", each) for each in step.inputs]
            elif step.op == "SequenceInsert":
                items.insert(
                    _index(step, 2, len(items)), partial(graph.op, "Identity", step.inputs[1])
                )
            elif step.op == "SequenceErase":
                del items[_index(step, 1, -1)]
        if node.op == "SequenceLength":
            return len(items)
        if node.op == "SequenceAt":
            return items[_index(node, 1, 0)]()
        tensors, axis = [item() for item in items], node.attrs["axis"]
        if node.attrs.get("new_axis"):
            tensors = [graph.op("Unsqueeze", each, [axis]) for each in tensors]
        return graph.op("Concat", *tensors, axis=axis)


def _index(node: gs.Node, position: int, default: int) -> int:
    given = optional(node.inputs, position)
    return default if given is None else int(given.values.item())


def _pieces(graph: Rewrite, node: gs.Node) -> list[Callable[[], gs.Tensor]]:
    """A function for each piece of the split, so that only the pieces which are read get nodes."""
    x, split, axis = node.inputs[0], optional(node.inputs, 1), node.attrs.get("axis", 0)
    if not node.attrs.get("keepdims", 1):
        if split is not None:
            raise Decline("ONNX and ONNX Runtime disagree on keepdims=0 with a split")
        return [partial(graph.op, "Gather", x, n, axis=axis) for n in range(graph.fixed(x, axis))]
    if split is not None and split.values.ndim:
        edges = list(accumulate(split.values.tolist(), initial=0))
    else:
        length = graph.fixed(x, axis)
        edges = [*range(0, length, _index(node, 1, 1)), length]
    return [
        partial(graph.op, "Slice", x, [edges[n]], [edges[n + 1]], [axis])
        for n in range(len(edges) - 1)
    ]
