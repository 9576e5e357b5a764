"""Keeps NaN and infinity through the ops that a backend loses them in."""

from collections.abc import Collection, Sequence
from functools import lru_cache, partial, reduce

import numpy as np
import onnx_graphsurgeon as gs

from trtsub.analysis.non_finite import is_constant_nan
from trtsub.converters.base import Converter
from trtsub.converters.surgery import Results, Rewrite, optional
from trtsub.ir.index import Graph, Node, walk
from trtsub.ir.op_facts import READS_SHAPE_ONLY


class KeptNan(Converter):
    """It costs a little time, so it applies only where the model tests for NaN or makes it."""

    def __init__(self, ops: Collection[str]) -> None:
        self.ops = ops
        self._where_nan_counts = lru_cache(maxsize=8)(_where_nan_counts)

    def claim(self, node: Node, graph: Graph) -> Sequence[Node] | None:
        is_real = not node.domain and graph.tensor(node.inputs[0]).dtype in ("float16", "float32")
        return () if is_real and node.outputs[0] in self._where_nan_counts(graph) else None

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        graph.opset = max(graph.source_opset, 11)
        if node.op == "Softmax":
            return self._softmax(node, graph)
        operands = node.inputs if node.op in ("Max", "Min") else node.inputs[:1]
        is_number = reduce(partial(graph.op, "And"), (graph.op("Equal", e, e) for e in operands))
        plain = graph.op(node.op, *node.inputs, **node.attrs)
        return graph.op("Where", is_number, plain, node.inputs[0].dtype.type(np.nan))

    def _softmax(self, node: gs.Node, graph: Rewrite) -> gs.Tensor:
        """One NaN, or one positive infinity, makes its whole row NaN."""
        x, is_old = node.inputs[0], graph.opset < 13
        axis = node.attrs.get("axis", 1 if is_old else -1) % graph.rank(x)
        axes = list(range(axis, graph.rank(x) if is_old else axis + 1))
        is_bad = graph.op("Not", graph.op("Less", x, x.dtype.type(np.inf)))
        # The sum of a row's zeros is NaN if one of them is.
        zeros = graph.op("Where", is_bad, x.dtype.type(np.nan), x.dtype.type(0))
        spoiler = graph.op(
            "ReduceSum", zeros, None if is_old else axes, axes=axes if is_old else None
        )
        return graph.op("Add", graph.op("Softmax", x, **node.attrs), spoiler)


def _where_nan_counts(graph: Graph) -> set[str]:
    """The tensors that a test for NaN or infinity depends on, and those after a constant NaN."""
    nodes, tested, made = list(walk(graph.nodes)), set[str](), set[str]()
    for node in reversed(nodes):
        is_test = node.op in ("IsInf", "IsNaN") or (node.op == "Equal" and len(node.reads) == 1)
        if is_test and not _finds_masked_rows(node, graph):
            tested.update(node.reads)
        elif node.op not in READS_SHAPE_ONLY and not tested.isdisjoint(node.writes):
            tested.update(node.reads, *(body.outputs for body in node.bodies.values()))
    for node in nodes:
        has_nan = any(is_constant_nan(name, graph) for name in node.inputs)
        if has_nan or (node.op not in READS_SHAPE_ONLY and not made.isdisjoint(node.reads)):
            made.update(node.writes)
    return tested | made


def _finds_masked_rows(test: Node, graph: Graph) -> bool:
    """PyTorch's attention gives zeros for a row that is all mask, where its Softmax gives NaN."""
    weights, readers = test.inputs[0], graph.readers(test.outputs[0])
    replaces = [each.op == "Where" and each.inputs[2] == weights for each in readers]
    return bool(graph.producer(weights, "Softmax") and replaces and all(replaces))


class InfiniteExtremes(Converter):
    """OpenVINO starts from the most extreme finite number, so a row of -inf has that as its max."""

    ops = "ReduceMax", "ReduceMin"
    opset = 18

    def claim(self, node: Node, graph: Graph) -> Sequence[Node] | None:
        is_real = graph.tensor(node.inputs[0]).dtype in ("float16", "float32")
        return () if is_real and not node.domain else None

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        x, attrs = node.inputs[0], dict(node.attrs)
        axes = attrs.pop("axes", None) or optional(node.inputs, 1)
        infinity = x.dtype.type(-np.inf if node.op == "ReduceMax" else np.inf)
        others = graph.cast(graph.op("Not", graph.op("Equal", x, infinity)), np.float32)
        has_other = graph.op("Greater", graph.op("ReduceMax", others, axes, **attrs), np.float32(0))
        return graph.op("Where", has_other, graph.op(node.op, x, axes, **attrs), infinity)
