"""Loops whose condition only counts, as tf2onnx and PyTorch write them."""

from collections.abc import Sequence

import numpy as np
import onnx_graphsurgeon as gs
from onnx import helper

from trtsub.analysis.loop_counters import Counting
from trtsub.converters.base import BaseConverter, Fragment
from trtsub.converters.surgery import Rewrite
from trtsub.ir.index import Graph, Node, subgraphs


def count_of_iterations(counting: Counting, graph: Rewrite) -> gs.Tensor:
    """How often the body runs, as an int64 scalar."""
    loop, op = counting.loop, graph.op

    def scalar(name: str) -> gs.Tensor:
        return op("Reshape", graph.cast(graph.given(name), np.int64), [])

    most = [scalar(loop.inputs[0])] if loop.inputs[0] else []
    for start, limit in counting.limits() or ():
        # The condition is first tested after an iteration.
        most.append(op("Max", op("Sub", scalar(limit), scalar(start) if start else 0), 1))
    count = op("Max", op("Min", *most), 0)
    if not loop.input(1):
        return count
    # Among sizes, TensorRT-RTX 1.7 gives the Cast of a comparison the type of what was compared.
    return op("Where", op("Reshape", graph.given(loop.inputs[1]), []), count, 0)


class CountedLoop(BaseConverter):
    """A Loop whose condition only counts its iterations, with their number as its count instead."""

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
        count = count_of_iterations(Counting.of(node, graph), rewrite)
        fragment = rewrite.export(rewrite.copy_of_node({0: count, 1: np.array(True)}))
        loop = next(each for each in fragment.node if each.op_type == "Loop")
        ((_, body),) = subgraphs(loop)
        body.output[0].name = going = graph.names.derived(node.name, "going")
        body.node.append(helper.make_node("Identity", [body.input[1].name], [going]))
        return Fragment(fragment, node.opset)
