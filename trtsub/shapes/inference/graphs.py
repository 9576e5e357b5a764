"""Carries types, shapes and small values through a graph."""

import contextlib
from collections.abc import Iterable, MutableMapping, Sequence
from dataclasses import replace

import numpy as np

from trtsub.ir.index import Body, Node
from trtsub.ir.op_facts import CONTROL_FLOW, DATA_SIZED, READS_SHAPE_ONLY, is_random
from trtsub.ir.tensors import Tensor
from trtsub.shapes.inference.operators import OperatorError, Operators


class Inference:
    """Records in `tensors` what holds for every request."""

    def __init__(self, operators: Operators, tensors: MutableMapping[str, Tensor]) -> None:
        self.operators = operators
        self.tensors = tensors
        # Why a node's outputs are unknown, by node name.
        self.failures: dict[str, str] = {}

    def run(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            self.tensors.update(zip(node.writes, self.outputs_of(node), strict=True))

    def outputs_of(self, node: Node) -> Sequence[Tensor]:
        if node.substitute:
            self.run(node.substitute)
            return [self.tensors[name] for name in node.writes]
        if node.qualified_op in CONTROL_FLOW:
            try:
                outputs = {"If": self._if, "Loop": self._loop, "Scan": self._scan}[node.op](node)
                return [t for name, t in zip(node.outputs, outputs, strict=True) if name]
            except (KeyError, ValueError, IndexError):
                self.failures[node.name] = "its inputs and outputs do not match its body"
                return [Tensor()] * len(node.writes)
        try:
            outputs = self.operators.infer(node, self.tensors)
        except OperatorError as error:
            self.failures[node.name] = str(error)
            return self._types_only(node)
        return self._with_values(node, outputs)

    def either(self, one: Tensor, other: Tensor) -> Tensor:
        """What is known of a tensor that may be either of the two, such as an If's output."""
        if one.shape is None or other.shape is None or one.rank != other.rank:
            known = one if one.dtype else other
            return Tensor(known.dtype, container=known.container)
        pairs = zip(one.shape, other.shape, strict=True)
        return Tensor(one.dtype, tuple(a if a == b else None for a, b in pairs))

    def _types_only(self, node: Node) -> Sequence[Tensor]:
        bare = {name: replace(self.tensors[name], shape=None, value=None) for name in node.reads}
        try:
            return self.operators.infer(node, bare)
        except OperatorError:
            return [Tensor()] * len(node.writes)

    def _with_values(self, node: Node, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        inputs = [self.tensors[name] for name in node.reads]
        if node.qualified_op in READS_SHAPE_ONLY:
            return [_measure(node, inputs[0]) or outputs[0]]
        if node.qualified_op == "CastLike" and inputs[0].dtype == outputs[0].dtype:
            # PyTorch's exporter puts one on each constant in a function.
            return inputs[:1] if inputs[0].value is not None else outputs
        computable = (
            all(tensor.value is not None for tensor in inputs)
            and (all(tensor.small for tensor in outputs) or node.op in DATA_SIZED)
            and not (node.bodies or is_random(node))
        )
        if computable:
            # ONNX Runtime has no kernel for some types. The value then stays unknown.
            with contextlib.suppress(OperatorError):
                results = self.operators.run(node, self.tensors)
                if [t.dtype for t in results] == [t.dtype for t in outputs]:
                    return results
        return outputs

    def _body(self, body: Body, inputs: Sequence[Tensor]) -> list[Tensor]:
        self.tensors.update(zip(body.inputs, inputs, strict=True))
        self.run(body.nodes)
        return [self.tensors[name] for name in body.outputs]

    def _if(self, node: Node) -> Sequence[Tensor]:
        then = self._body(node.bodies["then_branch"], ())
        otherwise = self._body(node.bodies["else_branch"], ())
        condition = self.tensors[node.inputs[0]].value
        if condition is not None:
            return then if condition.all() else otherwise
        return [self.either(*pair) for pair in zip(then, otherwise, strict=True)]

    def _iterate(
        self, body: Body, before: list[Tensor], carried: list[Tensor], after: list[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Widens the carried tensors until they hold for every iteration."""
        start = 1 if before else 0  # A Loop's body first returns its condition.
        carried = [replace(tensor, value=None, items=None) for tensor in carried]
        while True:
            results = self._body(body, [*before, *carried, *after])
            turned = results[start : start + len(carried)]
            wider = [Inference.either(self, *pair) for pair in zip(carried, turned, strict=True)]
            if [t.shape for t in wider] == [t.shape for t in carried]:
                kept = [_any_shape(a, b) for a, b in zip(wider, turned, strict=True)]
                return kept, results[start + len(carried) :]
            carried = wider

    def _loop(self, node: Node) -> Sequence[Tensor]:
        body = node.bodies["body"]
        iteration = Tensor("int64", Tensor.of_type(body.input_infos[0].type).shape or ())
        going = Tensor("bool", Tensor.of_type(body.input_infos[1].type).shape or ())
        initial = [_any_shape(self.tensors[name]) for name in node.inputs[2:]]
        carried, scanned = self._iterate(body, [iteration, going], initial, [])
        return [*carried, *(_stacked(tensor, 0, self._iterations(node)) for tensor in scanned)]

    def _iterations(self, loop: Node) -> int | None:
        count = self.tensors[loop.inputs[0]].value if loop.inputs[0] else None
        return max(0, int(count.item())) if count is not None and self._runs_out(loop) else None

    def _runs_out(self, loop: Node) -> bool:
        """Whether only the trip count ends the loop."""
        body = loop.bodies["body"]
        passed_on = any(
            node.op == "Identity"
            and (node.inputs, node.outputs) == (body.inputs[1:2], body.outputs[:1])
            for node in body.nodes
        )
        conditions = [loop.input(1), "" if passed_on else body.outputs[0]]
        values = [self.tensors[name].value for name in conditions if name]
        return all(value is not None and value.all() for value in values)

    def _scan(self, node: Node) -> Sequence[Tensor]:
        if node.opset < 9:
            return self._types_only(node)
        count = node.attrs["num_scan_inputs"]
        inputs = [self.tensors[name] for name in node.inputs]
        iterations, slices = None, []
        for tensor, axis in zip(
            inputs[-count:], node.attrs.get("scan_input_axes", [0] * count), strict=True
        ):
            shape = None if tensor.shape is None else list(tensor.shape)
            iterations = shape.pop(axis) if shape else iterations
            slices.append(Tensor(tensor.dtype, None if shape is None else tuple(shape)))
        carried, scanned = self._iterate(node.bodies["body"], [], inputs[:-count], slices)
        axes = node.attrs.get("scan_output_axes", [0] * len(scanned))
        return [*carried, *(_stacked(t, a, iterations) for t, a in zip(scanned, axes, strict=True))]


def _measure(node: Node, tensor: Tensor) -> Tensor | None:
    if tensor.shape is None:
        return None
    dims = tensor.shape[node.attrs.get("start") : node.attrs.get("end")]
    if None in dims:
        return None
    return Tensor.of_array(np.array(dims if node.op == "Shape" else tensor.size, np.int64))


def _any_shape(tensor: Tensor, turned: Tensor | None = None) -> Tensor:
    """A carried sequence may gain items of any shape, and an iteration may unwrap an optional."""
    if tensor.container is None:
        return tensor
    container = type(tensor.container)()
    container.CopyFrom((turned and turned.container) or tensor.container)
    if container.HasField("sequence_type"):
        container.sequence_type.elem_type.tensor_type.ClearField("shape")
    return Tensor.of_type(container)


def _stacked(tensor: Tensor, axis: int, count: int | None) -> Tensor:
    if tensor.shape is None:
        return Tensor(tensor.dtype)
    axis %= len(tensor.shape) + 1
    return Tensor(tensor.dtype, (*tensor.shape[:axis], count, *tensor.shape[axis:]))
