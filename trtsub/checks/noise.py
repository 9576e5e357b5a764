"""Rewrites a graph to give other right answers, as a backend that rounds otherwise would."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from trtsub.graph.index import Graph, Node, walk
from trtsub.graph.op_facts import READS_SHAPE_ONLY
from trtsub.graph.tensors import Tensor
from trtsub.precision.lists import MOVEMENT

# How far a right kernel may be off, relatively, in each type.
JITTER = {"float32": 4e-6, "float16": 1e-3, "bfloat16": 8e-3}
# For each op that orders values: the inputs that decide the order.
_ORDERING = {"ArgMax": 1, "ArgMin": 1, "Hardmax": 1, "NonMaxSuppression": 2, "TopK": 1}
_COMPARING = frozenset({"Greater", "GreaterOrEqual", "Less", "LessOrEqual"})
CHOOSING = frozenset({*_ORDERING, *_COMPARING})
# Their results jump at some values of their input.
_STEPS = frozenset(
    {"Ceil", "DynamicQuantizeLinear", "Equal", "Floor", "Mod", "QuantizeLinear", "Round", "Sign"}
)
_EXACT = (MOVEMENT - {"Resize", "Upsample"}) | CHOOSING | (_STEPS - {"Mod"})
_EXACT |= {"Abs", "Cast", "Clip", "Max", "MaxPool", "Min", "Neg", "ReduceMax", "ReduceMin", "Relu"}


def perturbed(graph: Graph, with_jitter: bool) -> Graph:
    """It has two more inputs: by what share the inputs of choices are nudged, and a seed.

    `with_jitter`, each rounded number gets noise, and the inputs of steps are nudged too. What no
    rounding has touched stays exact, so that a tie is still a tie.
    """
    return _Perturbing(graph.overlay(), with_jitter).graph()


def downstream_of(graph: Graph, ops: Iterable[str]) -> set[str]:
    sources, found = set(ops), set[str]()
    for node in graph.nodes:
        if any(each.op in sources for each in walk([node])) or not found.isdisjoint(node.reads):
            found.update(node.writes)
    return found


class _Perturbing:
    def __init__(self, graph: Graph, with_jitter: bool) -> None:
        self._graph, self._with_jitter = graph, with_jitter
        self._opset = max(graph.opsets[""], 12)
        self._from_data, self._rounded = set(graph.inputs), set[str]()
        self._share, self._seed = (
            graph.add_tensor(graph.names.fresh(name), Tensor("float32", ()))
            for name in ("nudge", "seed")
        )

        def constant(value: float, dtype: str = "float32") -> str:
            return graph.add_constant(graph.names.fresh("number"), np.array(value, dtype))

        self._zero, self._half, self._one = map(constant, (0, 0.5, 1))
        self._yes = constant(True, "bool")
        # These have the spread of an error that is anywhere up to that size.
        self._ends = {
            size: [constant(1 + sign * size / 3**0.5) for sign in (1, -1)]
            for size in JITTER.values()
        }

    def graph(self) -> Graph:
        inputs = *self._graph.inputs, self._share, self._seed
        return replace(self._graph, nodes=tuple(self._rewrite(self._graph.nodes)), inputs=inputs)

    def _rewrite(self, nodes: Iterable[Node]) -> list[Node]:
        out: list[Node] = []
        for node in nodes:
            if node.op in READS_SHAPE_ONLY or self._from_data.isdisjoint(node.reads):
                out.append(node)
                continue
            in_bodies = [name for body in node.bodies.values() for name in body.inputs]
            self._from_data.update(node.writes, in_bodies)
            is_rounding = node.op not in _EXACT or self._narrow_type(node)
            if is_rounding or not self._rounded.isdisjoint(node.reads):
                self._rounded.update(node.writes, in_bodies)
            out += self._perturb(node.with_bodies(lambda body: self._rewrite(body.nodes)))
        return out

    def _perturb(self, node: Node) -> list[Node]:
        before, after, inputs = list[Node](), list[Node](), list(node.inputs)
        for position in self._deciding(node):
            inputs[position] = self._nudged(before, inputs[position], node.op in _ORDERING)
        outputs = list(node.outputs)
        if node.op == "TopK" and before:
            # Only its choice is to change, and not the values that it returns.
            outputs[0], axis = self._twin(outputs[0]), node.attrs.get("axis", -1)
            sources = node.inputs[0], outputs[1]
            self._add(after, "GatherElements", *sources, to=node.outputs[0], axis=axis)
        elif self._with_jitter and (narrow := self._narrow_type(node)):
            self._jitter(before, inputs[0], noisy := self._twin(inputs[0]), JITTER[narrow])
            inputs[0] = noisy
        elif self._with_jitter and not node.bodies and node.op not in _EXACT:
            for position, name in enumerate(node.outputs):
                if self._graph.tensor(name).dtype == "float32":
                    outputs[position] = self._twin(name)
                    self._jitter(after, outputs[position], name, JITTER["float32"])
        return [*before, node.rewired(inputs, outputs), *after]

    def _deciding(self, node: Node) -> list[int]:
        """The positions of the inputs to nudge."""
        tensor = self._graph.tensor
        rounded = [
            position
            for position, name in enumerate(node.inputs)
            if name in self._rounded and tensor(name).dtype == "float32"
        ]
        if node.op in _ORDERING:
            return [position for position in rounded if position < _ORDERING[node.op]]
        is_truncating = node.op == "Cast" and "float" not in tensor(node.outputs[0]).dtype
        is_step = self._with_jitter and (node.op in _STEPS or is_truncating)
        return rounded[:1] if is_step or node.op in _COMPARING else []

    def _narrow_type(self, node: Node) -> str:
        """For a Cast from float32 to 16 bits. Explicit rounding leaves only Casts with those."""
        if node.op != "Cast" or self._graph.tensor(node.inputs[0]).dtype != "float32":
            return ""
        dtype = self._graph.tensor(node.outputs[0]).dtype
        return dtype if dtype in ("float16", "bfloat16") else ""

    def _nudged(self, nodes: list[Node], x: str, each_its_own_way: bool) -> str:
        def op(name: str, *inputs: str, **attrs: Any) -> str:
            return self._add(nodes, name, *inputs, **attrs)

        size = op("Abs", x)
        typical = op("ReduceMean", op("Min", size, self._one), keepdims=0)
        step = op("Mul", op("Add", size, typical), self._share)
        if each_its_own_way:
            # The direction follows from the value, so equal values stay equal.
            step = op("Mul", step, op("Sin", op("Mul", x, self._seed)))
        moved = op("Add", x, step)
        stays = op("Or", op("IsNaN", moved), op("Equal", x, self._zero))
        return op("Where", stays, x, moved)

    def _jitter(self, nodes: list[Node], source: str, result: str, size: float) -> None:
        """Dropout's mask tosses the coins: ONNX Runtime has no RandomUniformLike in opset 22."""
        graph = self._graph
        mask = graph.add_tensor(graph.names.fresh("coins"), Tensor("bool"))
        given, seed = (source, self._half, self._yes), len(self._from_data)
        toss = graph.new_node(
            "Dropout", given, unused := self._twin(source), self._opset, seed=seed
        )
        nodes.append(toss.rewired(outputs=(unused, mask)))
        self._add(
            nodes, "Mul", source, self._add(nodes, "Where", mask, *self._ends[size]), to=result
        )

    def _twin(self, name: str) -> str:
        return self._graph.add_like(self._graph.names.fresh(name), name, "float32")

    def _add(self, nodes: list[Node], op: str, *inputs: str, to: str = "", **attrs: Any) -> str:
        graph = self._graph
        dtype = "bool" if op in ("Equal", "IsNaN", "Or") else "float32"
        output = to or graph.add_tensor(graph.names.fresh("noise"), Tensor(dtype))
        nodes.append(graph.new_node(op, inputs, output, self._opset, **attrs))
        return output
