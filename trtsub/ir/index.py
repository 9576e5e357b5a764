"""A read-only index of a model's protos. Tellers, converters and the partitioner work on it."""

from collections import ChainMap, defaultdict
from collections.abc import (
    Callable,
    Collection,
    Iterable,
    Iterator,
    Mapping,
    MutableMapping,
    Sequence,
)
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property
from typing import Any

import onnx
from onnx import helper, numpy_helper

from trtsub.ir.names import Names
from trtsub.ir.tensors import SMALL, Tensor, dtype_name
from trtsub.ir.weights import Weights
from trtsub.values import Array

_UNKNOWN = Tensor()
# Keys of a node's metadata_props, which follow it into the engine's file.
ORIGIN, WIDTH = "trtsub.origin", "trtsub.width"
# A converter has seen to it that this lookup's indices are neither negative nor too large.
IN_RANGE = "trtsub.in_range"
# The accuracy guard wants all of fp32's bits in this product.
_NO_TF32 = "trtsub.no_tf32"


class Width(StrEnum):
    """What a rewrite asks for a node, whatever the mixed-precision lists say of its op."""

    # 16 bits, if an input has them.
    NARROW = "narrow"
    # fp32.
    WIDE = "wide"


class Node:
    """One ONNX node. An omitted optional input or output is ""."""

    def __init__(
        self, proto: onnx.NodeProto, opset: int, bodies: "Mapping[str, Body] | None" = None
    ) -> None:
        self.proto = proto
        self.opset = opset
        self.name: str = proto.name
        self.op: str = proto.op_type
        self.domain: str = proto.domain
        self.inputs: tuple[str, ...] = tuple(proto.input)
        self.outputs: tuple[str, ...] = tuple(proto.output)
        self.bodies: Mapping[str, Body] = bodies or {}
        captured = (name for body in self.bodies.values() for name in body.captures)
        self.reads = tuple(dict.fromkeys(filter(None, (*self.inputs, *captured))))
        self.writes = tuple(filter(None, self.outputs))
        # "Conv", or "com.microsoft::Gelu" outside the default domain.
        self.qualified_op = f"{self.domain}::{self.op}" if self.domain else self.op
        # For an op that ONNX Runtime lacks: a converter's nodes, which run in its place.
        self.substitute: tuple[Node, ...] = ()

    @staticmethod
    def of_proto(proto: onnx.NodeProto, opsets: Mapping[str, int]) -> "Node":
        bodies = {
            name: Body(
                tuple(Node.of_proto(node, opsets) for node in graph.node),
                tuple(graph.input),
                tuple(graph.output),
            )
            for name, graph in subgraphs(proto)
        }
        return Node(proto, opsets.get(proto.domain, 1), bodies)

    def __repr__(self) -> str:
        return f"<{self.qualified_op} '{self.name}'>"

    def input(self, position: int) -> str:
        return self.inputs[position] if position < len(self.inputs) else ""

    @cached_property
    def attrs(self) -> dict[str, Any]:
        """The attributes, other than bodies, as numbers, strings, arrays and lists of those."""
        return {
            attr.name: _plain(helper.get_attribute_value(attr))
            for attr in self.proto.attribute
            if not attr.HasField("g")
        }

    @cached_property
    def annotations(self) -> dict[str, str]:
        """Its metadata_props."""
        return {entry.key: entry.value for entry in self.proto.metadata_props}

    @cached_property
    def origins(self) -> tuple[str, ...]:
        """Its name, and those of the nodes that converters and rewrites made it of."""
        return self.name, *(each.value for each in self.proto.metadata_props if each.key == ORIGIN)

    def renamed(self, name: str) -> "Node":
        node = self.rewired()
        node.name = node.proto.name = name
        return node

    @property
    def width(self) -> Width | None:
        return Width(self.annotations[WIDTH]) if WIDTH in self.annotations else None

    @property
    def allows_tf32(self) -> bool:
        return _NO_TF32 not in self.annotations

    def standing_for(self, origins: Iterable[str]) -> "Node":
        node = self.rewired()
        for name in (each for each in origins if each not in ("", self.name)):
            node.proto.metadata_props.add(key=ORIGIN, value=name)
        return node

    def with_width(self, width: Width) -> "Node":
        return self._annotated(WIDTH, width)

    def without_tf32(self) -> "Node":
        return self._annotated(_NO_TF32, "yes")

    def _annotated(self, key: str, value: str) -> "Node":
        node = self.rewired()
        node.proto.metadata_props.add(key=key, value=value)
        return node

    @cached_property
    def kind(self) -> tuple[Any, ...]:
        """Equal for nodes that compute the same function of their inputs."""
        attrs = b"".join(attr.SerializeToString() for attr in self.proto.attribute)
        present = tuple(map(bool, self.inputs)), tuple(map(bool, self.outputs))
        return self.qualified_op, self.opset, attrs, present

    def with_bodies(self, change: Callable[["Body"], Iterable["Node"]]) -> "Node":
        """This node, with each body's nodes replaced by what `change` makes of that body."""
        if not self.bodies:
            return self
        nodes = {key: tuple(change(body)) for key, body in self.bodies.items()}
        bodies = {key: replace(body, nodes=nodes[key]) for key, body in self.bodies.items()}
        return self.with_other_bodies(bodies)

    def with_other_bodies(self, bodies: "Mapping[str, Body]") -> "Node":
        proto = onnx.NodeProto()
        proto.CopyFrom(self.proto)
        for key, graph in subgraphs(proto):
            del graph.node[:], graph.value_info[:], graph.input[:], graph.output[:]
            graph.node.extend(node.proto for node in bodies[key].nodes)
            graph.input.extend(bodies[key].input_infos)
            graph.output.extend(bodies[key].output_infos)
        return Node(proto, self.opset, bodies)

    def rewired(
        self, inputs: Iterable[str] | None = None, outputs: Iterable[str] | None = None
    ) -> "Node":
        proto = onnx.NodeProto()
        proto.CopyFrom(self.proto)
        proto.input[:] = self.inputs if inputs is None else inputs
        proto.output[:] = self.outputs if outputs is None else outputs
        return Node(proto, self.opset, self.bodies)


@dataclass(frozen=True, eq=False)
class Body:
    """A branch of an If, or the body of a Loop or Scan."""

    nodes: tuple[Node, ...]
    input_infos: tuple[onnx.ValueInfoProto, ...]
    output_infos: tuple[onnx.ValueInfoProto, ...]

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        return tuple(info.name for info in self.input_infos)

    @cached_property
    def outputs(self) -> tuple[str, ...]:
        return tuple(info.name for info in self.output_infos)

    @cached_property
    def captures(self) -> tuple[str, ...]:
        return tuple(name for name in free_tensors(self.nodes) if name not in self.inputs)


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in a valid order, and what is known of their tensors.

    Every name is unique across the model, bodies included, and every constant is in
    `initializers`. So the graphs of a model and of its parts share their tables. A pass that adds
    tensors takes an `overlay`, and gets their names from `names`.
    """

    nodes: tuple[Node, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    opsets: Mapping[str, int]
    initializers: MutableMapping[str, onnx.TensorProto]
    # The initializers that a request may override.
    defaults: frozenset[str]
    tensors: MutableMapping[str, Tensor]
    weights: Weights
    names: Names

    def tensor(self, name: str) -> Tensor:
        return self.tensors.get(name, _UNKNOWN)

    def is_constant(self, name: str) -> bool:
        return name in self.initializers

    def constant(self, name: str) -> Array | None:
        proto = self.initializers.get(name)
        return None if proto is None else self.weights.array(proto)

    def producer(self, name: str, *ops: str) -> Node | None:
        """The node that writes a tensor. With `ops`, only if it is one of those."""
        node = self._producers.get(name)
        return node if node is not None and (not ops or node.qualified_op in ops) else None

    def readers(self, name: str) -> Sequence[Node]:
        return self._readers.get(name, ())

    def is_read(self, name: str) -> bool:
        """Whether a node or the graph's caller reads the tensor."""
        return name in self.outputs or name in self._readers

    def part(self, nodes: Iterable[Node], inputs: Iterable[str], outputs: Iterable[str]) -> "Graph":
        return replace(self, nodes=tuple(nodes), inputs=tuple(inputs), outputs=tuple(outputs))

    def body(self, body: Body) -> "Graph":
        captured = (name for name in body.captures if not self.is_constant(name))
        return self.part(body.nodes, (*body.inputs, *captured), body.outputs)

    def overlay(self) -> "Graph":
        """This graph, with tables that take additions without changing its own."""
        return replace(self, initializers=_over(self.initializers), tensors=_over(self.tensors))

    def add_tensor(self, name: str, tensor: Tensor) -> str:
        if name in self.tensors:
            raise ValueError(f"the name '{name}' is taken")
        self.tensors[name] = tensor
        return name

    def add_like(self, name: str, other: str, dtype: str) -> str:
        """A tensor with the shape of `other`."""
        return self.add_tensor(name, Tensor(dtype, self.tensor(other).shape))

    def add_constant(self, name: str, array: Array) -> str:
        self.add_tensor(name, Tensor.of_array(array))
        self.initializers[name] = self.weights.draft(name, array)
        return name

    def scalar(self, name: str) -> float | None:
        """The value of a constant that has just one."""
        value = self.tensor(name).value if self.is_constant(name) else None
        return float(value.item()) if value is not None and value.size == 1 else None

    def position(self, node: Node) -> int:
        return self._positions[node]

    @cached_property
    def _positions(self) -> dict[Node, int]:
        return {node: position for position, node in enumerate(self.nodes)}

    @cached_property
    def _producers(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.writes}

    @cached_property
    def _readers(self) -> dict[str, list[Node]]:
        readers = defaultdict(list)
        for node in self.nodes:
            for name in node.reads:
                readers[name].append(node)
        return readers


def describe_initializer(proto: onnx.TensorProto) -> Tensor:
    tensor = Tensor(dtype_name(proto.data_type), tuple(proto.dims), is_weight=True)
    return replace(tensor, value=numpy_helper.to_array(proto)) if tensor.size <= SMALL else tensor


def subgraphs(node: onnx.NodeProto) -> Iterator[tuple[str, onnx.GraphProto]]:
    return ((attr.name, attr.g) for attr in node.attribute if attr.HasField("g"))


def walk(nodes: Iterable[Node]) -> Iterator[Node]:
    """Each node, followed by those in its bodies."""
    for node in nodes:
        yield node
        for body in node.bodies.values():
            yield from walk(body.nodes)


def free_tensors(nodes: Sequence[Node]) -> tuple[str, ...]:
    """What the nodes read and do not write."""
    written = {name for node in nodes for name in node.writes}
    return tuple(dict.fromkeys(n for node in nodes for n in node.reads if n not in written))


def live_nodes(
    nodes: Sequence[Node], outputs: Iterable[str], given: Collection[str] = ()
) -> tuple[Node, ...]:
    """The nodes that it takes to compute `outputs`, when the tensors in `given` are at hand."""
    needed = set(outputs).difference(given)
    live = []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.writes):
            live.append(node)
            needed.update(name for name in node.reads if name not in given)
    return tuple(reversed(live))


def without_repeats(nodes: Iterable[Node], written: frozenset[str] = frozenset()) -> list[Node]:
    """The nodes, leaving out each one whose outputs an earlier node has written already."""
    kept, seen = [], set(written)
    for node in nodes:
        if not seen.issuperset(node.writes):
            kept.append(node.with_bodies(lambda b: without_repeats(b.nodes, frozenset(seen))))
            seen.update(node.writes)
    return kept


def _over(table: MutableMapping[str, Any]) -> ChainMap[str, Any]:
    return table.new_child() if isinstance(table, ChainMap) else ChainMap({}, table)


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return [_plain(item) for item in value] if isinstance(value, list) else value
