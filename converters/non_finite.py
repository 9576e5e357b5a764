"""Keeps NaN and infinity through the ops that a backend loses them in."""

from collections.abc import Collection, Sequence
from functools import lru_cache, partial, reduce
from typing import Any

import numpy as np

from trtsub.converters.base import Converter
from trtsub.converters.surgery import Rewrite, optional
from trtsub.graph.index import Graph, Node, walk
from trtsub.graph.op_facts import READS_SHAPE_ONLY


class KeptNan(Converter):
    """It costs a little time, so it applies only where the model tests for NaN or makes it."""

    def __init__(self, ops: Collection[str]) -> None:
        self.ops = ops
        self._where_nan_counts = lru_cache(maxsize=8)(_where_nan_counts)

    def claim(self, node: Node, graph: Graph) -> Sequence[Node] | None:
        is_real = not node.domain and graph.tensor(node.inputs[0]).dtype in ("float16", "float32")
        return () if is_real and node.outputs[0] in self._where_nan_counts(graph) else None

    def convert(self, node: Any, graph: Rewrite) -> Any:
        graph.opset = max(graph.source_opset, 9)
        operands = node.inputs if node.op in ("Max", "Min") else node.inputs[:1]
        has_nan = reduce(partial(graph.op, "Or"), (graph.op("IsNaN", each) for each in operands))
        plain = graph.op(node.op, *node.inputs, **node.attrs)
        return graph.op("Where", has_nan, node.inputs[0].dtype.type(np.nan), plain)


def _where_nan_counts(graph: Graph) -> set[str]:
    """The tensors that a test for NaN or infinity depends on, and those after a constant NaN."""
    nodes, tested, made = list(walk(graph.nodes)), set[str](), set[str]()
    for node in reversed(nodes):
        is_test = node.op in ("IsInf", "IsNaN") or (node.op == "Equal" and len(node.reads) == 1)
        # After a Softmax, PyTorch tests only for the rows that are all mask.
        if is_test and not graph.producer(node.inputs[0], "Softmax"):
            tested.update(node.reads)
        elif node.op not in READS_SHAPE_ONLY and not tested.isdisjoint(node.writes):
            tested.update(node.reads, *(body.outputs for body in node.bodies.values()))
    for node in nodes:
        values = (graph.tensor(name).value for name in node.inputs)
        has_nan = any(e is not None and e.dtype.kind == "f" and np.isnan(e).any() for e in values)
        if has_nan or (node.op not in READS_SHAPE_ONLY and not made.isdisjoint(node.reads)):
            made.update(node.writes)
    return tested | made


class InfiniteExtremes(Converter):
    """OpenVINO starts from the most extreme finite number, so a row of -inf has that as its max."""

    ops = "ReduceMax", "ReduceMin"
    opset = 18

    def claim(self, node: Node, graph: Graph) -> Sequence[Node] | None:
        is_real = graph.tensor(node.inputs[0]).dtype in ("float16", "float32")
        return () if is_real and not node.domain else None

    def convert(self, node: Any, graph: Rewrite) -> Any:
        x, attrs = node.inputs[0], dict(node.attrs)
        axes = attrs.pop("axes", None) or optional(node.inputs, 1)
        infinity = x.dtype.type(-np.inf if node.op == "ReduceMax" else np.inf)
        others = graph.cast(graph.op("Not", graph.op("Equal", x, infinity)), np.float32)
        has_other = graph.op("Greater", graph.op("ReduceMax", others, axes, **attrs), np.float32(0))
        return graph.op("Where", has_other, graph.op(node.op, x, axes, **attrs), infinity)
