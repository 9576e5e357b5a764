"""Decides where an engine must look, to learn that fp16 has overflowed.

An overflow gives an infinity, and most ops pass that on, as an infinity or as NaN. So it is enough
to watch the outputs, and what goes into the ops that would hide it. Each watched tensor costs a
kernel and some bytes, so the fewest and smallest are chosen.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from trtsub.analysis.bounds import Bounds
from trtsub.analysis.norms import norm_ending_in
from trtsub.ir.index import Graph, Node, walk
from trtsub.ir.op_facts import (
    COMPARISONS,
    COPY_FIRST_INPUT,
    ELEMENTWISE,
    READS_SHAPE_ONLY,
    REARRANGING,
    WHOLE_ATTENTION,
)
from trtsub.options.precision import FP16_MAX
from trtsub.passes.tuning.attention import attentions
from trtsub.precision.half.lists import MOVEMENT

# They make an infinity of either sign finite.
_SATURATING = "Atan", "Clip", "Erf", "HardSigmoid", "Sigmoid", "Softsign", "Tanh"
# They pass on an infinity of one sign, and a backend may lose a NaN in them.
_ONE_SIDED = frozenset(
    """Celu Elu Exp GlobalMaxPool Max MaxPool Min ReduceMax ReduceMin Relu Selu Softplus
    ThresholdedRelu""".split()  # noqa: SIM905
)
# Besides these, any op whose result is no real number hides an overflow.
_HIDING = "GRU", "Hardmax", "LSTM", "RNN", "Sign", "TopK"
# Each value that they read is in their result, so their inputs can be watched in its place.
_KEEPING_ALL = REARRANGING | {"Concat", "Expand", "Tile"}
# A model that masks its result with an infinity may do these to it afterwards.
_PASSING_A_MASK = MOVEMENT | {"Add", "Cast", "Div", "LogSoftmax", "Max", "Min", "Mul", "Neg", "Sub"}
_PASSING_A_MASK |= {"CastLike", "Log", "ReduceMax", "ReduceMin", "TopK"}
# A constant this large is a mask. Even where it is finite, a sum of many would not be.
_MASK = 6e4
_MOST_NODES_IN_A_GATE = 8


@dataclass(frozen=True)
class Watch:
    # The tensors that are finite only if nothing has overflowed.
    tensors: set[str] = field(default_factory=set)
    # The results of the saturating ops that must pass an overflow on. That costs no kernel.
    unsaturated: set[str] = field(default_factory=set)
    # The results of the Relus that must pass a NaN on. A GPU's maximum of NaN and 0 is 0.
    relus: set[str] = field(default_factory=set)
    # A NaN in these reaches a watched tensor, by a path with no op that may lose it.
    covered: set[str] = field(default_factory=set)


def overflow_watch(graph: Graph) -> Watch:
    """Empty if no node computes in fp16."""
    if not any(_writes_fp16(graph, node) for node in graph.nodes):
        return Watch()
    choice = _Choice(graph)
    choice.follow_back(graph)
    return choice.watch


class _Risks:
    """Goes forward from the inputs, and finds the tensors that may not be finite."""

    def __init__(self, graph: Graph) -> None:
        self.of_overflow = set[str]()
        # Those that may be infinite on purpose: by a constant, and by a mask in the request.
        self._masked = set[str]()
        self._given = {name for name in graph.inputs if graph.tensor(name).dtype == "float32"}
        self._follow(graph)

    def is_masked(self, name: str) -> bool:
        return name in self._masked or name in self._given

    def _follow(self, graph: Graph) -> None:
        bounds = Bounds(graph)
        for node in graph.nodes:
            has_fp16 = _writes_fp16(graph, node)
            is_at_risk = has_fp16 or not self.of_overflow.isdisjoint(node.reads)
            for body in node.bodies.values():
                self.of_overflow.update(body.inputs if is_at_risk else ())
                self._follow(graph.body(body))
                if not self._masked.isdisjoint(body.outputs):
                    self._masked.update(node.writes)
            reals = [name for name in node.writes if _is_real(graph, name)]
            self.of_overflow.update(reals if is_at_risk else ())
            if reals and self._makes_a_mask(node, graph, bounds, is_at_risk):
                self._masked.update(reals)
            # In fp16, a request's own infinity could not be told from an overflow.
            if node.op in _PASSING_A_MASK and not (has_fp16 or self._given.isdisjoint(node.reads)):
                self._given.update(reals)

    def _makes_a_mask(self, node: Node, graph: Graph, bounds: Bounds, is_at_risk: bool) -> bool:
        if node.op == "ConstantOfShape":
            return not np.abs(np.asarray(node.attrs.get("value", 0), float)).max() < _MASK
        if node.op == "Log":
            weights = graph.producer(node.inputs[0], "Softmax")
            return not is_at_risk or bool(weights and self.is_masked(weights.inputs[0]))
        if node.op in ("Conv", "Gemm") and not _writes_fp16(graph, node):
            return graph.is_constant(node.input(2)) and bounds.peak(node.inputs[2]) >= _MASK
        return node.op in _PASSING_A_MASK and any(
            bounds.peak(name) >= _MASK if graph.is_constant(name) else name in self._masked
            for name in node.reads
            if _is_real(graph, name)
        )


class _Choice:
    """Goes back from the outputs, and decides where an overflow has to be looked for."""

    def __init__(self, graph: Graph) -> None:
        self.watch, self._risks = Watch(), _Risks(graph)
        # Each of these has to be watched, or else the tensors that it is made of.
        self._wanted = set(graph.outputs)
        # An op hides an overflow in these, so they are wanted unless they are also seen.
        self._hidden = set[str]()
        # Some path leads from each of these to a watched tensor.
        self._seen = set[str]()
        self._keys_and_values = set[str]()

    def follow_back(self, graph: Graph) -> None:
        bounds, in_attention = Bounds(graph), set(_inside_attention(graph))
        self._keys_and_values.update(_keys_and_values(graph))
        # Quantized layers fuse only with a plain Relu, and their quantizers saturate in any case.
        is_quantized = any(node.op == "QuantizeLinear" for node in graph.nodes)
        for node in reversed(graph.nodes):
            if node not in in_attention and self._would_saturate(node, graph, bounds):
                self.watch.unsaturated.add(node.outputs[0])
            if not is_quantized and self._is_a_relu_on_the_way(node, bounds):
                self.watch.relus.add(node.outputs[0])
            for name in filter(self._risks.of_overflow.__contains__, node.writes):
                if name in self._wanted or (name in self._hidden and name not in self._seen):
                    self._look_for_an_overflow(name, node, graph, bounds)
                elif name in self._seen and name not in self.watch.covered:
                    # An input is the likeliest to overflow, and a Relu must not hide that.
                    self._watch_if_an_input(name, node, bounds)
            if node not in in_attention:
                self._pass_on(node, graph)
            for body in node.bodies.values():
                self.follow_back(graph.body(body))

    def _would_saturate(self, node: Node, graph: Graph, bounds: Bounds) -> bool:
        x = node.input(0)
        if node.qualified_op not in _SATURATING or x not in self._risks.of_overflow:
            return False
        if self._risks.is_masked(x):
            self._hidden.add(x)
            return False
        # A network of Relu6 layers has a bound for each, and would be slowed in all of them.
        limit = math.inf if node.op == "Clip" else FP16_MAX
        is_a_relu = node.op == "Clip" and not (node.input(2) or "max" in node.attrs)
        return not (is_a_relu or _is_a_gate(node, graph) or bounds.peak(x) < limit)

    def _is_a_relu_on_the_way(self, node: Node, bounds: Bounds) -> bool:
        """Whether an overflow has to get through this Relu to reach a watched tensor."""
        x = node.input(0)
        return (
            node.qualified_op == "Relu"
            and node.outputs[0] in self._seen
            and node.outputs[0] not in self._wanted
            and x in self._risks.of_overflow
            and not self._risks.is_masked(x)
            and bounds.peak(x) > FP16_MAX
        )

    def _look_for_an_overflow(self, name: str, node: Node, graph: Graph, bounds: Bounds) -> None:
        """Watches the tensor, or else wants those before it, if the node itself cannot overflow."""
        is_widening = node.op == "Cast" and graph.tensor(name).dtype != "float16"
        if node.op == "If":
            position = node.outputs.index(name)
            self._wanted.update(body.outputs[position] for body in node.bodies.values())
        elif node.bodies and self._risks.is_masked(name):
            self._wanted.update(*(body.outputs for body in node.bodies.values()))
        elif norm := norm_ending_in(graph, node):
            if norm.input not in self._seen or bounds.peak(name) > FP16_MAX:
                self._watch(name)
        elif name not in self.watch.unsaturated and (
            is_widening
            or node.op in (*_KEEPING_ALL, *_ONE_SIDED, *_SATURATING)
            or self._risks.is_masked(name)
            or bounds.peak(name) <= FP16_MAX
        ):
            self._wanted.update(set(node.reads) - self._past_that_fits(node, graph, bounds))
        else:
            self._watch(name)

    def _past_that_fits(self, node: Node, graph: Graph, bounds: Bounds) -> set[str]:
        """A decoder's past holds what its earlier steps made, so it fits fp16 if they all do."""
        is_cache = node.op == "Concat" and node.outputs[0] in self._keys_and_values
        cast = graph.producer(node.inputs[0], "Cast") if is_cache else None
        is_past = cast and cast.inputs[0] not in self._risks.of_overflow
        return {node.inputs[0]} if is_past and bounds.peak(node.inputs[-1]) <= FP16_MAX else set()

    def _watch_if_an_input(self, name: str, node: Node, bounds: Bounds) -> None:
        is_input = node.op == "Cast" and node.inputs[0] not in self._risks.of_overflow
        if is_input and not self._risks.is_masked(name) and bounds.peak(name) > FP16_MAX:
            self._watch(name)

    def _watch(self, name: str) -> None:
        for each in self.watch.tensors, self._seen, self.watch.covered:
            each.add(name)

    def _pass_on(self, node: Node, graph: Graph) -> None:
        """Notes what becomes of an overflow in the node's inputs."""
        # A Softmax gives 0 for -inf, as its masks intend. Watching scores would undo its fusion.
        if node.op in (*READS_SHAPE_ONLY, "Softmax"):
            return
        if node.op in COMPARISONS:
            # Where(IsNaN(x), 0, x) hides an overflow of x, although x has a path to the output.
            # So what a comparison reads is always watched.
            self._wanted.update(node.reads)
            return
        keeps_numbers = node.bodies or node.op == "QuantizeLinear"
        if node.op in _HIDING or not (
            keeps_numbers or any(_is_real(graph, n) for n in node.writes)
        ):
            self._hidden.update(node.reads)
            return
        sources = [*node.inputs, *(name for body in node.bodies.values() for name in body.outputs)]
        if (position := _divisor(node, graph)) is not None:
            # Dividing by an infinity gives 0.
            self._hidden.update(self._nearest_in_fp16(sources.pop(position), graph))
        if not self._seen.isdisjoint(node.writes):
            self._seen.update(sources)
        may_lose = node.op in (*_ONE_SIDED, *_SATURATING)
        is_sure = not may_lose or node.outputs[0] in self.watch.unsaturated
        if is_sure and not self.watch.covered.isdisjoint(node.writes):
            self.watch.covered.update(sources)

    def _nearest_in_fp16(self, name: str, graph: Graph) -> set[str]:
        """The tensor, or those in fp16 that it is computed from. Only they can have overflowed."""
        found, visited, pending = set[str](), set[str](), [name]
        while pending:
            if (name := pending.pop()) in visited or name not in self._risks.of_overflow:
                continue
            visited.add(name)
            if graph.tensor(name).dtype == "float16" or not (node := graph.producer(name)):
                found.add(name)
            elif node.op not in READS_SHAPE_ONLY:
                pending += node.reads
        return found


def _divisor(node: Node, graph: Graph) -> int | None:
    """Its position among the node's inputs."""
    if node.op == "Reciprocal" or (node.op == "Pow" and (graph.scalar(node.inputs[1]) or 0) < 0):
        return 0
    return 1 if node.op == "Div" else None


def _is_a_gate(node: Node, graph: Graph) -> bool:
    """Whether its result is multiplied by what it was computed from, as in SiLU and GELU."""

    def sources(name: str, budget: int = _MOST_NODES_IN_A_GATE) -> set[str]:
        made = graph.producer(name, *ELEMENTWISE) if budget else None
        earlier = (sources(e, budget - 1) for e in made.reads) if made and made is not node else ()
        return set() if graph.is_constant(name) else {name}.union(*earlier)

    name = node.outputs[0]
    for _ in range(_MOST_NODES_IN_A_GATE):
        if len(readers := graph.readers(name)) != 1 or readers[0].op not in ELEMENTWISE:
            break
        others = (each for each in readers[0].reads if each != name and readers[0].op == "Mul")
        if any(sources(each) & sources(node.inputs[0]) for each in others):
            return True
        name = readers[0].outputs[0]
    return False


def _inside_attention(graph: Graph) -> Iterator[Node]:
    """The nodes on the scores, and the tests for the NaN that a row of masked scores gives."""
    for each in attentions(graph):
        yield from (node for node, _ in each.steps)
        results = [each.softmax.outputs[0], each.products[1].outputs[0]]
        for name in results:
            results += (node.outputs[0] for node in graph.readers(name) if node.op == "Cast")
            yield from (node for node in graph.readers(name) if node.op in ("Equal", "IsNaN"))


def _keys_and_values(graph: Graph) -> Iterator[str]:
    """The tensors that attention reads as those, before they are moved or scaled."""
    names = [product.inputs[1] for each in attentions(graph) for product in each.products]
    names += (n for node in graph.nodes if node.op in WHOLE_ATTENTION for n in node.inputs[1:3])
    for name in names:
        while node := graph.producer(name, *COPY_FIRST_INPUT, "Cast", "Mul"):
            name = node.inputs[0]
        yield name


def _writes_fp16(graph: Graph, node: Node) -> bool:
    return any(graph.tensor(name).dtype == "float16" for e in walk([node]) for name in e.writes)


def _is_real(graph: Graph, name: str) -> bool:
    return graph.tensor(name).dtype in ("bfloat16", "float16", "float32")
