"""Hands a few nodes to graphsurgeon, and reads back what a converter added.

Its own import and export cannot read external data, and corrupt some types.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial, reduce
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper
from onnx_graphsurgeon.ir.tensor import LazyValues

from trtsub.ir.index import IN_RANGE, ORIGIN, WIDTH, Graph, Node, Width, subgraphs
from trtsub.ir.tensors import onnx_dtype
from trtsub.values import Array

# An input of a new node. Python ints become int64, and None omits the input.
Operand = gs.Tensor | Array | np.generic | int | Sequence[int] | None
# What replaces the outputs of a node. None is for an output that the node omits.
Results = Operand | Sequence[Operand]


class Decline(Exception):
    """Raise it, with the reason, for a variant of the op that the converter does not cover."""


class _Stored(LazyValues):
    def __init__(self, source: Graph, name: str) -> None:
        self._source, self._name = source, name
        self.shape, self.dtype = source.tensor(name).shape, np.dtype(source.tensor(name).dtype)

    @cached_property
    def array(self) -> Array:
        array = np.asarray(self._source.constant(self._name))
        array.flags.writeable = False
        return array

    def load(self) -> Array:
        return self.array


class Rewrite(gs.Graph):
    """A graphsurgeon Graph, with a short way to add a node."""

    def __init__(self, nodes: Sequence[Node], source: Graph, opset: int) -> None:
        super().__init__(opset=opset)
        self._source = source
        self._given: dict[str, gs.Tensor] = {}
        self._stored: dict[str, _Stored] = {}
        self._count = len(nodes)
        self._wide: set[int] = set()
        self._in_range: set[int] = set()
        self._copies: set[int] = set()
        self._converted, self._outputs = nodes[-1], nodes[-1].outputs
        # The opset that the node being converted is written in.
        self.source_opset = nodes[-1].opset
        for node in nodes:
            inputs, outputs = (list(map(self._tensor, n)) for n in (node.inputs, node.outputs))
            self.nodes.append(
                gs.Node(node.op, node.name, dict(node.attrs), inputs, outputs, node.domain or None)
            )

    def op(self, op: str, *inputs: Operand, outputs: int = 1, **attrs: Any) -> gs.Tensor:
        """Adds a node, and returns its output. With several `outputs`, it is the same as `node`.

        An input is a tensor, a NumPy value, a Python int or list of ints (as int64), or None
        to omit it. An attribute that is None is left out.
        """
        results = self.node(op, *inputs, outputs=outputs, **attrs)
        return results[0] if outputs == 1 else results  # type: ignore[return-value]

    def node(self, op: str, *inputs: Operand, outputs: int, **attrs: Any) -> list[gs.Tensor]:
        """Adds a node, and returns the list of its outputs."""
        domain, _, op = op.rpartition("::")
        results: list[gs.Tensor] = [
            gs.Variable(f"{op}_{len(self.nodes)}_{n}") for n in range(outputs)
        ]
        given = {key: value for key, value in attrs.items() if value is not None}
        tensors = list(map(_as_tensor, inputs))
        self.nodes.append(gs.Node(op, None, given, tensors, results, domain or None))
        return results

    def copy_of_node(
        self, inputs: Mapping[int, Operand] | None = None, outputs: int | None = None, **attrs: Any
    ) -> list[gs.Tensor]:
        """Adds the node that is being converted again, and returns the copy's outputs.

        `inputs` replaces those at some positions, `outputs` keeps only that many, and `attrs` are
        set. The copy keeps its bodies and its opset, which the other new nodes then have too.
        """
        node, changed, self.opset = self._converted, inputs or {}, self.source_opset
        count = max(len(node.inputs), max(changed, default=-1) + 1)
        operands = (changed.get(n, self._tensor(node.input(n))) for n in range(count))
        names = node.outputs[:outputs]
        results = self.node(node.qualified_op, *operands, outputs=len(names), **attrs)
        for name, result in zip(names, results, strict=True):
            result.name = name and result.name
        self._copies.add(id(self.nodes[-1]))
        return results

    def cast(self, tensor: gs.Tensor, dtype: DTypeLike) -> gs.Tensor:
        if isinstance(tensor, gs.Constant):
            return tensor if tensor.dtype == dtype else _as_tensor(tensor.values.astype(dtype))
        if tensor.dtype is not None and tensor.dtype == dtype:
            return tensor
        result = self.op("Cast", tensor, to=onnx_dtype(np.dtype(dtype).name))
        result.dtype = np.dtype(dtype)
        return result

    def size(self, tensor: gs.Tensor, axis: int) -> gs.Tensor:
        """One dimension of a tensor, as an int64 scalar that is computed at run time."""
        return self.op("Gather", self.op("Shape", tensor), axis)

    def reshape(self, tensor: gs.Tensor, *sizes: Operand | tuple[Operand, ...]) -> gs.Tensor:
        """A size is a number, a scalar tensor, or a tuple of those to multiply. It may be 0."""
        factors = (each if isinstance(each, tuple) else (each,) for each in sizes)
        products = (reduce(partial(self.op, "Mul"), each) for each in factors)
        shape = self.op("Concat", *(self.op("Unsqueeze", each, [0]) for each in products), axis=0)
        return self.op("Reshape", tensor, shape, allowzero=1)

    @contextmanager
    def in_fp32(self) -> Iterator[None]:
        """The nodes that are added within stay out of 16 bits, as coordinates must."""
        first = len(self.nodes)
        yield
        self._wide.update(map(id, self.nodes[first:]))

    def rows_in_range(self, table: gs.Tensor, indices: gs.Tensor) -> gs.Tensor:
        """A Gather whose indices are right for any request, so the engine need not check them."""
        rows = self.op("Gather", table, indices)
        self._in_range.add(id(self.nodes[-1]))
        return rows

    def shape(self, tensor: gs.Tensor) -> Sequence[int | None]:
        """None stands for a size that varies. Declines the node if even the rank is unknown."""
        if tensor.shape is None:
            raise Decline(f"the rank of '{tensor.name}' is unknown")
        return tensor.shape

    def rank(self, tensor: gs.Tensor) -> int:
        return len(self.shape(tensor))

    def fixed(self, tensor: gs.Tensor, axis: int) -> int:
        """One dimension of a tensor. Declines the node if it varies."""
        if not self.rank(tensor) or (size := self.shape(tensor)[axis]) is None:
            raise Decline(f"dimension {axis} of '{tensor.name}' is not fixed; give it one size")
        return int(size)

    def export(self, results: Results) -> onnx.GraphProto:
        given = results if isinstance(results, list | tuple) else [results]
        padded: list[Any] = [*given, *[None] * len(self._outputs)][: len(self._outputs)]
        names = {id(tensor): name for name, tensor in self._given.items() if self._is_intact(name)}
        for name, result in zip(self._outputs, padded, strict=True):
            if result is None and self._source.is_read(name):
                raise ValueError(f"it returned nothing for the output '{name}'")
            if name and result is not None:
                result = _as_tensor(result)
                if id(result) in names or not result.inputs or self._is_view(result):
                    result = self.op("Identity", result)
                names[id(result)] = name
        fragment = onnx.GraphProto()
        written: set[str] = set()

        def name_of(tensor: gs.Tensor) -> str:
            if id(tensor) not in names and not tensor.is_empty():
                is_new_view = self._is_view(tensor) and tensor.name not in self._given
                local = self._source.names.derived(f"trtsub_{len(names)}")
                name = names[id(tensor)] = tensor.name if is_new_view else local
                if isinstance(tensor, gs.Constant):
                    fragment.initializer.append(numpy_helper.from_array(tensor.values, name))
            return names.get(id(tensor), "")

        for node in self.nodes[self._count :]:
            inputs, outputs = list(map(name_of, node.inputs)), list(map(name_of, node.outputs))
            if written.issuperset(outputs):
                continue  # A view that was asked for twice.
            written.update(outputs)
            attrs = {key: _attribute(value) for key, value in node.attrs.items()}
            while inputs and not inputs[-1] and id(node) not in self._copies:
                inputs.pop()
            fragment.node.append(
                helper.make_node(node.op, inputs, outputs, domain=node.domain, **attrs)
            )
            if id(node) in self._copies:
                _copy_the_rest(self._converted.proto, fragment.node[-1])
            if id(node) in self._wide:
                fragment.node[-1].metadata_props.add(key=WIDTH, value=Width.WIDE)
            if id(node) in self._in_range:
                fragment.node[-1].metadata_props.add(key=IN_RANGE, value="yes")
        return fragment

    def given(self, name: str) -> gs.Tensor:
        """A constant, or another tensor that the node's bodies read from outside."""
        return self._tensor(name)

    def view(self, of: gs.Tensor, dtype: str, tensor: gs.Tensor) -> gs.Tensor:
        """Names `tensor` as the form of `of` in that type, which other conversions share."""
        tensor.name, tensor.dtype = self._source.names.view(of.name, dtype), np.dtype(dtype)
        return tensor

    def _is_view(self, tensor: gs.Tensor) -> bool:
        return self._source.names.viewed(tensor.name) is not None

    def _is_intact(self, name: str) -> bool:
        return name not in self._stored or self._given[name].values is self._stored[name].array

    def _tensor(self, name: str) -> gs.Tensor:
        if not name:
            return gs.Variable.empty()
        if name not in self._given:
            tensor = self._source.tensor(name)
            if self._source.is_constant(name):
                self._stored[name] = _Stored(self._source, name)
                self._given[name] = gs.Constant(name, self._stored[name])
            else:
                dtype = None if tensor.container or not tensor.dtype else np.dtype(tensor.dtype)
                self._given[name] = gs.Variable(name, dtype, tensor.shape)
        return self._given[name]


def optional(tensors: Sequence[gs.Tensor], position: int) -> gs.Tensor | None:
    """A node's input or output, or None if it is omitted."""
    return tensors[position] if position < len(tensors) and tensors[position].name else None


def _copy_the_rest(original: onnx.NodeProto, copy: onnx.NodeProto) -> None:
    changed = {each.name for each in copy.attribute}
    copy.name = original.name
    copy.attribute.extend(each for each in original.attribute if each.name not in changed)
    copy.metadata_props.extend(original.metadata_props)
    _note_origins_in_bodies(copy)


def _note_origins_in_bodies(node: onnx.NodeProto) -> None:
    """The nodes of a body get new names, and later passes must still know which they were."""
    for _, body in subgraphs(node):
        for each in body.node:
            each.metadata_props.add(key=ORIGIN, value=each.name)
            _note_origins_in_bodies(each)


def _as_tensor(value: Operand) -> gs.Tensor:
    if value is None:
        return gs.Variable.empty()
    if isinstance(value, gs.Tensor):
        return value
    if not isinstance(value, np.ndarray | np.generic):
        if np.size(value) and np.asarray(value).dtype.kind != "i":
            raise TypeError(f"{value!r} has no dtype; write np.array({value!r}, tensor.dtype)")
        value = np.array(value, np.int64)
    return gs.Constant("constant", np.asarray(value))


def _attribute(value: Any) -> Any:
    if isinstance(value, gs.Constant):
        value = value.values
    return numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
