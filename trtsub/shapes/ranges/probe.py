"""Follows a model's shapes and small values at its min, its opt and its max inputs."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from trtsub.analysis.loop_counters import Counting
from trtsub.ir.index import Body, Graph, Node, describe_initializer
from trtsub.ir.op_facts import DATA_SIZED, size_inputs
from trtsub.ir.tensors import Tensor
from trtsub.shapes.inference.graphs import Inference
from trtsub.shapes.inference.operators import OperatorError, Operators
from trtsub.shapes.ranges.data_sizes import DataSizes, bound_of_op, size_sources
from trtsub.shapes.ranges.input_ranges import Range

MIN, OPT, MAX = range(3)


def follow_points(
    graph: Graph, inputs: Mapping[str, Range], sizes: DataSizes, operators: Operators
) -> Iterator["Probe"]:
    sources = size_sources(graph)
    sizes.observe_values(list(dict.fromkeys(root for roots in sources.values() for root in roots)))
    for point in MIN, OPT, MAX:
        probe = Probe(graph, operators, sizes, sources, point)
        probe.follow(inputs)
        yield probe


class Probe(Inference):
    """Inference for one request. Where data decides a size, it takes that point of its range."""

    def __init__(
        self,
        graph: Graph,
        operators: Operators,
        sizes: DataSizes,
        sources: Mapping[str, tuple[str, ...]],
        point: int,
    ) -> None:
        super().__init__(operators, dict(graph.tensors))
        self.causes: dict[str, str] = {}
        # The tensors whose sizes or values are taken from a range, and not computed.
        self.guessed: set[str] = set()
        self._graph, self._sizes, self._sources, self._point = graph, sizes, sources, point

    def follow(self, inputs: Mapping[str, Range]) -> None:
        for name in self._graph.defaults:
            self.tensors[name] = describe_initializer(self._graph.initializers[name])
        for name in self._graph.inputs:
            tensor = self.tensors[name]
            if name in inputs:
                tensor = replace(tensor, shape=inputs[name].points[self._point])
            self.tensors[name] = self._with_given_value(name, tensor)
        self.run(self._graph.nodes)

    def outputs_of(self, node: Node) -> Sequence[Tensor]:
        static = [self._graph.tensor(name) for name in node.writes]
        if not node.bodies and all(t.sized and not t.small for t in static):
            return static
        outputs = super().outputs_of(node)
        if not all(tensor.sized for tensor in outputs):
            outputs = self._by_trial(node) or outputs
        return [
            self._with_given_value(name, self._bounded(node, name, known, tensor))
            for name, known, tensor in zip(node.writes, static, outputs, strict=True)
        ]

    def either(self, one: Tensor, other: Tensor) -> Tensor:
        if one.dims is None or other.dims is None or one.rank != other.rank:
            return super().either(one, other)
        pick = min if self._point == MIN else max
        return Tensor(one.dtype, tuple(map(pick, one.dims, other.dims)))

    def _with_values(self, node: Node, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """What a selection keeps of this request's sizes does not bound what it keeps of others."""
        if node.op in DATA_SIZED and not self._graph.tensor(node.writes[0]).sized:
            # Old exporters write a Range as the NonZero of ones, which keeps everything.
            source = self._graph.producer(node.inputs[0], "Cast") or node
            if not self._graph.producer(source.inputs[0], "ConstantOfShape"):
                return outputs
        return super()._with_values(node, outputs)

    def _body(self, body: Body, inputs: Sequence[Tensor]) -> list[Tensor]:
        ranged = []
        for name, tensor in zip(body.inputs, inputs, strict=True):
            if given := self._sizes.shapes.get(name):
                tensor = Tensor(tensor.dtype, given.points[self._point])
            elif not tensor.sized:
                self.causes[name] = (
                    f"'{name}' changes shape from iteration to iteration; give its shapes"
                )
            ranged.append(tensor)
        return super()._body(body, ranged)

    def _iterations(self, loop: Node) -> int | None:
        """A condition that only counts ends the loop at a turn that this request tells."""
        limits = Counting.of(loop, self._graph).limits()
        count, starts = loop.input(0), loop.input(1)
        names = filter(None, (count, starts, *(name for pair in limits or () for name in pair)))
        given = {name: self.tensors[name].value for name in names}
        values = {name: int(each.item()) for name, each in given.items() if each is not None}
        if not limits or len(values) < len(given):
            return super()._iterations(loop)
        most = [max(values[limit] - values.get(start, 0), 1) for start, limit in limits]
        return max(0, min(*most, values.get(count, most[0]))) * values.get(starts, 1)

    def _by_trial(self, node: Node) -> Sequence[Tensor] | None:
        """Runs an op that ONNX has no shape rule for, unless data decides its size."""
        if (
            not (node.bodies or node.op in DATA_SIZED)
            and all(self.tensors[name].sized for name in node.reads)
            and all(self.tensors[name].value is not None for name in size_inputs(node))
        ):
            with contextlib.suppress(OperatorError):
                results = self.operators.run(node, self.tensors)
                # ONNX Runtime accepts some nodes that the schema does not, and has the last word.
                self.failures.pop(node.name, None)
                return [
                    replace(self._graph.tensor(name), items=result.items)
                    if result.shape is None
                    else result
                    for name, result in zip(node.writes, results, strict=True)
                ]
        return None

    def _bounded(self, node: Node, name: str, static: Tensor, tensor: Tensor) -> Tensor:
        if tensor.sized or static.sized:
            return tensor if tensor.sized else static
        inherited = next((self.causes[read] for read in node.reads if read in self.causes), None)
        given = self._sizes.shapes.get(name)
        bound = None if given or inherited else bound_of_op(node, name, self.tensors)
        if bound and (shape := _filled(node, tensor, self.tensors, bound[self._point != MIN])):
            self.guessed.add(name)
            return Tensor(tensor.dtype, shape)
        if not (given or inherited or tensor.container or node.name in self.failures):
            given = self._sizes.observed_shape(name, tensor)
        if given:
            self.guessed.add(name)
            points = given.points[self._point]
            known = tensor.shape if tensor.rank == len(points) else None
            pairs = zip(known or points, points, strict=True)
            return Tensor(static.dtype, tuple(b if a is None else a for a, b in pairs))
        self.causes[name] = inherited or self._cause(node, name)
        return tensor if tensor.dtype else static

    def _cause(self, node: Node, name: str) -> str:
        if node.name in self.failures:
            return f"node '{node.name}' is invalid within the range: {self.failures[node.name]}"
        for deciding in size_inputs(node):
            if self.tensors[deciding].value is None and deciding in self._sources:
                root = self._sources[deciding][0]
                remedy = self._remedy(root, "shape_values")
                return f"a size depends on the values of '{root}'; {remedy}"
        return f"the shape of '{name}' depends on the data; {self._remedy(name, 'shapes')}"

    def _remedy(self, name: str, option: str) -> str:
        """Samples show nothing inside a body. If there are some, they have not helped."""
        is_outermost = name in self._graph.inputs or self._graph.producer(name)
        may_help = bool(is_outermost and not self._sizes.samples)
        return f"give {'samples, or ' * may_help}{option} for that tensor"

    def _with_given_value(self, name: str, tensor: Tensor) -> Tensor:
        given = self._sizes.values.get(name)
        if given is None or tensor.dims is None or tensor.size != len(given.points[OPT]):
            return tensor
        self.guessed.add(name)
        value = np.array(given.points[self._point], tensor.dtype).reshape(tensor.dims)
        return replace(tensor, value=value)


def _filled(
    node: Node, tensor: Tensor, tensors: Mapping[str, Tensor], size: int
) -> tuple[int, ...] | None:
    """The op's output shape, with `size` for the dimension that data decides."""
    data = list(tensors.get(node.inputs[0], Tensor()).dims or ())
    axis: Any = node.attrs.get("axis", -1 if node.op == "TopK" else None)
    if node.op == "TopK" or (axis is not None and node.op == "Compress"):
        data[axis] = size
        return tuple(data)
    shape = (None,) if node.op == "Compress" else tensor.shape
    if shape is None or shape.count(None) != 1:
        return None
    return tuple(size if dim is None else dim for dim in shape)
