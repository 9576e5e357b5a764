"""Gives an engine one more output: a sum of numbers from all over its graph and its bodies."""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce

import numpy as np
from onnx import TensorProto, ValueInfoProto, helper

from trtsub.ir.index import Body, Graph, Node
from trtsub.ir.patch import Patch
from trtsub.ir.tensors import Shape, Tensor

# The shape of each term. For a scalar output, TensorRT-RTX 1.7 would launch one more kernel.
_ONE = (1,)


class Tally:
    """The caller appends the engine's own nodes to `patch.nodes`, and its terms among them."""

    def __init__(self, graph: Graph, label: str) -> None:
        self.patch = Patch(graph, max(graph.opsets[""], 11), ("trtsub", label))
        self._graph, self._terms = graph, list[str]()

    def add(self, term: str) -> None:
        self._graph.tensors[term] = Tensor("float32", _ONE)
        self._terms.append(term)

    def sum_of(self, name: str, shape: Shape | None = None, is_alone: bool = False) -> str:
        """A term, from a tensor in float32. With its `shape`, the rows are summed first.

        One sum over all axes of a large tensor keeps TensorRT-RTX 1.7 from fusing the model.
        """
        patch, shape = self.patch, shape or ()
        rows = patch.reduce("ReduceSum", name, [-1], keepdims=0) if shape[1:] else name
        if shape[2:] and shape[0] is None and not is_alone:
            # It fails to build flat sums whose lengths are different multiples of one batch.
            # This form may cost a kernel.
            return patch.op("Reshape", patch.op("ReduceSum", rows), [1], shape=_ONE)
        return patch.op("ReduceSum", patch.op("Reshape", rows, [-1]), shape=_ONE)

    def through_bodies(self, node: Node, check: Callable[[Body], None]) -> Node:
        """The node with one more output, first, for its bodies' sum. A loop carries that."""
        outer = self.patch.nodes, self._terms
        checked: dict[Body, tuple[list[Node], list[str]]] = {}
        for body in node.bodies.values():
            self.patch.nodes, self._terms = checked[body] = [], []
            check(body)
        if not any(terms for _, terms in checked.values()):
            self.patch.nodes, self._terms = outer
            return node
        zero, bodies = self.patch.constant(np.zeros(_ONE, np.float32)), {}
        is_carried, position = node.op != "If", 2 if node.op == "Loop" else 0
        for key, body in node.bodies.items():
            self.patch.nodes, terms = checked[body]
            start = self.patch.tensor("float32", _ONE) if is_carried else zero
            total = self._sum([start, *(terms or [zero])])
            inputs, outputs = list(body.input_infos), list(body.output_infos)
            inputs[position:position] = [_declared(start)] * is_carried
            # A Loop's body gives its condition first.
            outputs.insert(position // 2, _declared(total))
            bodies[key] = Body(tuple(self.patch.nodes), tuple(inputs), tuple(outputs))
        self.patch.nodes, self._terms = outer
        self._terms.append(self.patch.tensor("float32", _ONE))
        operands = [*node.inputs[:position], *[zero] * is_carried, *node.inputs[position:]]
        return node.rewired(operands, [self._terms[-1], *node.outputs]).with_other_bodies(bodies)

    def finished(self) -> tuple[Graph, str | None]:
        """The graph, and its new last output. With no terms, the graph is unchanged."""
        graph = self._graph
        if not self._terms:
            return graph, None
        total = self._sum(self._terms)
        return replace(graph, nodes=tuple(self.patch.nodes), outputs=(*graph.outputs, total)), total

    def _sum(self, terms: list[str]) -> str:
        return reduce(lambda a, b: self.patch.op("Add", a, b, shape=_ONE), terms)


def _declared(name: str) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, _ONE)
