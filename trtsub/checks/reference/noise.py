"""Rewrites a graph to give other right answers, as a backend that rounds otherwise would."""

import math
from collections.abc import Iterable
from dataclasses import replace
from itertools import takewhile

import ml_dtypes
import numpy as np

from trtsub.analysis.work import MATRIX_OPS
from trtsub.ir.index import Graph, Node, walk
from trtsub.ir.op_facts import READS_SHAPE_ONLY, rounds_activations
from trtsub.ir.patch import Patch
from trtsub.precision.half.lists import MOVEMENT

# How far a right kernel may be off, relatively, in each type.
JITTER = {"float32": 4e-6, "float16": 1e-3, "bfloat16": 8e-3}
# In a tensor that holds many of these, the jitter repeats. A prime fits no row or channel.
_PERIOD, _MANY = 4099, 8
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


def with_rounded_operands(graph: Graph, mantissa_bits: int) -> Graph:
    """Each product rounds its two operands to that many bits, and all else stays in float32.

    The graph has one more input, a factor from 1 to 2 that the operands are rounded under. Each
    factor gives errors of the same size, but other ones.
    """
    graph = graph.overlay()
    patch = Patch(graph, max(graph.opsets[""], 7), (graph.names.fresh("rounded"),))
    factor = patch.tensor("float32", ())
    # Veltkamp's splitting. Unlike a Cast, it keeps the range of float32.
    splitter = patch.constant(np.float32(2 ** (23 - mantissa_bits) + 1))

    def rounded(x: str) -> str:
        if graph.tensor(x).dtype != "float32":
            return x
        large = patch.op("Mul", x := patch.op("Mul", x, factor), splitter)
        return patch.op("Div", patch.op("Sub", large, patch.op("Sub", large, x)), factor)

    def rewrite(nodes: Iterable[Node]) -> list[Node]:
        out: list[Node] = []
        for node in nodes:
            node = node.with_bodies(lambda body: rewrite(body.nodes))
            patch.nodes = out
            if node.op in MATRIX_OPS:
                node = node.rewired([*map(rounded, node.inputs[:2]), *node.inputs[2:]])
            out.append(node)
        return out

    return replace(graph, nodes=tuple(rewrite(graph.nodes)), inputs=(*graph.inputs, factor))


def with_other_steps(graph: Graph) -> Graph:
    """Each activation that is quantized moves one step up or down, at random."""
    graph = graph.overlay()
    patch = Patch(graph, max(graph.opsets[""], 12), (graph.names.fresh("steps"),))
    half, yes = patch.constant(np.float32(0.5)), patch.constant(np.True_)

    def up_or_down(x: str, step: float) -> str:
        coins = patch.tensor("bool")
        patch.node("Dropout", [x, half, yes], [None, coins], seed=len(patch.nodes))
        return patch.op("Where", coins, np.float32(step), np.float32(-step), dtype="float32")

    def rewrite(nodes: Iterable[Node]) -> list[Node]:
        out: list[Node] = []
        for node in nodes:
            node = node.with_bodies(lambda body: rewrite(body.nodes))
            if not rounds_activations(node) or graph.is_constant(node.inputs[0]):
                out.append(node)
                continue
            patch.nodes, dtype = out, graph.tensor(result := node.outputs[0]).dtype
            out.append(node.rewired(outputs=[plain := patch.tensor(dtype), *node.outputs[1:]]))
            x = patch.cast(plain, "float32")
            if "int" in dtype:
                limits = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
                ends = np.float32(limits.min), np.float32(limits.max)
                x = patch.op("Clip", patch.op("Add", x, up_or_down(x, 1)), *ends)
            else:
                # The steps of fp8, or of the 8 bits inside an op that gives real numbers.
                step = 1 / 8 if dtype.startswith("float8") else 1 / 32
                x = patch.op("Add", x, patch.op("Mul", x, up_or_down(x, step)))
            patch.cast(x, dtype, into=result)
        return out

    return replace(graph, nodes=tuple(rewrite(graph.nodes)))


def downstream_of(graph: Graph, ops: Iterable[str]) -> set[str]:
    sources, found = set(ops), set[str]()
    for node in graph.nodes:
        if any(each.op in sources for each in walk([node])) or not found.isdisjoint(node.reads):
            found.update(node.writes)
    return found


class _Perturbing:
    def __init__(self, graph: Graph, with_jitter: bool) -> None:
        self._graph, self._with_jitter = graph, with_jitter
        self._from_data, self._rounded = set(graph.inputs), set[str]()
        self._patch = patch = Patch(graph, max(graph.opsets[""], 12), (graph.names.fresh("noise"),))
        self._share, self._seed = patch.tensor("float32", ()), patch.tensor("float32", ())
        self._zero, self._half, self._one = (patch.constant(np.float32(n)) for n in (0, 0.5, 1))
        self._yes = patch.constant(np.True_)
        self._period = patch.op("Expand", self._one, [_PERIOD])
        # These have the spread of an error that is anywhere up to that size.
        self._ends = {
            size: [patch.constant(np.float32(1 + sign * size / 3**0.5)) for sign in (1, -1)]
            for size in JITTER.values()
        }

    def graph(self) -> Graph:
        inputs = *self._graph.inputs, self._share, self._seed
        nodes = (*self._patch.nodes, *self._rewrite(self._graph.nodes))
        return replace(self._graph, nodes=nodes, inputs=inputs)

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
            node = node.with_bodies(lambda body: self._rewrite(body.nodes))
            self._patch.nodes = out
            self._perturb(node)
        return out

    def _perturb(self, node: Node) -> None:
        """Writes the node, with nudges or jitter before it, or jitter after it."""
        patch, inputs, outputs = self._patch, list(node.inputs), list(node.outputs)
        for position in (deciding := self._deciding(node)):
            inputs[position] = self._nudged(inputs[position], node.op in _ORDERING)
        if node.op == "TopK" and deciding:
            # Only its choice is to change, and not the values that it returns.
            values, indices = outputs
            patch.nodes.append(node.rewired(inputs, [patch.tensor("float32"), indices]))
            axis = node.attrs.get("axis", -1)
            patch.op("GatherElements", node.inputs[0], indices, into=values, axis=axis)
            return
        if self._with_jitter and (narrow := self._narrow_type(node)):
            inputs[0] = self._jittered(inputs[0], node.inputs[0], JITTER[narrow])
        elif self._with_jitter and not node.bodies and node.op not in _EXACT:
            is_real = [self._graph.tensor(name).dtype == "float32" for name in outputs]
            outputs = [patch.tensor("float32") if is_real[n] else e for n, e in enumerate(outputs)]
        patch.nodes.append(node.rewired(inputs, outputs))
        for exact, name in zip(outputs, node.outputs, strict=True):
            if exact != name:
                self._jittered(exact, name, JITTER["float32"], into=name)

    def _deciding(self, node: Node) -> list[int]:
        """The positions of the inputs to nudge."""
        tensor = self._graph.tensor
        rounded = [
            position
            for position, name in enumerate(node.inputs)
            if (name in self._rounded or self._divides_inexactly(node))
            and tensor(name).dtype == "float32"
        ]
        if node.op in _ORDERING:
            return [position for position in rounded if position < _ORDERING[node.op]]
        is_truncating = node.op == "Cast" and "float" not in tensor(node.outputs[0]).dtype
        is_step = self._with_jitter and (node.op in _STEPS or is_truncating)
        return rounded[:1] if is_step or node.op in _COMPARING else []

    def _divides_inexactly(self, node: Node) -> bool:
        """A quantizer may multiply by 1 / scale, which is exact only for a power of 2."""
        scale = self._graph.constant(node.inputs[1]) if node.op == "QuantizeLinear" else None
        return scale is not None and bool((np.frexp(scale.astype(float))[0] != 0.5).any())

    def _narrow_type(self, node: Node) -> str:
        """For a Cast from float32 to 16 bits. Explicit rounding leaves only Casts with those."""
        if node.op != "Cast" or self._graph.tensor(node.inputs[0]).dtype != "float32":
            return ""
        dtype = self._graph.tensor(node.outputs[0]).dtype
        return dtype if dtype in ("float16", "bfloat16") else ""

    def _nudged(self, x: str, each_its_own_way: bool) -> str:
        op = self._patch.op
        size = op("Abs", x)
        typical = op("ReduceMean", op("Min", size, self._one), keepdims=0)
        step = op("Mul", op("Add", size, typical), self._share)
        if each_its_own_way:
            # The direction follows from the value, so equal values stay equal.
            step = op("Mul", step, op("Sin", op("Mul", x, self._seed)))
        moved = op("Add", x, step)
        is_nan, is_zero = op("IsNaN", moved, dtype="bool"), op("Equal", x, self._zero, dtype="bool")
        return op("Where", op("Or", is_nan, is_zero), x, moved, dtype="float32")

    def _jittered(self, x: str, like: str, size: float, into: str | None = None) -> str:
        """`like` is the model's tensor that has the shape of x."""
        op, shape = self._patch.op, self._graph.tensor(like).shape or ()
        fixed = [each for each in takewhile(bool, shape[::-1]) if each][::-1]
        if (count := math.prod(fixed)) < _MANY * _PERIOD:
            return op("Mul", x, self._factors(x, size), into=into)
        # To toss a coin for each value takes five times as long as the model itself.
        factors = op("Tile", self._factors(self._period, size), [count // _PERIOD + 1])
        return op("Mul", x, op("Reshape", op("Slice", factors, [0], [count]), fixed), into=into)

    def _factors(self, like: str, size: float) -> str:
        """Dropout's mask tosses the coins: ONNX Runtime has no RandomUniformLike in opset 22."""
        coins = self._patch.tensor("bool")
        seed = len(self._from_data)
        self._patch.node("Dropout", [like, self._half, self._yes], [None, coins], seed=seed)
        return self._patch.op("Where", coins, *self._ends[size], dtype="float32")
