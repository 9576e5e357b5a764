"""The one way in which trtsub's own passes write new nodes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from onnx import helper

from trtsub.ir.index import Graph, Node, Width
from trtsub.ir.tensors import Shape, Tensor, onnx_dtype
from trtsub.values import Array

# An input of a new node: a tensor's name, or a constant. A list of ints is int64.
Operand = str | Array | np.generic | Sequence[int]


@dataclass
class Patch:
    """Collects new nodes in `nodes`, and adds their tensors and constants to `graph`'s tables.

    The same calls give the same names each time, so that an engine is found in the build cache.
    """

    graph: Graph
    opset: int
    # The new names start with these parts.
    prefix: tuple[str, ...]
    nodes: list[Node] = field(default_factory=list)
    # The names of the nodes whose work the new ones do.
    origins: tuple[str, ...] = ()
    # Gives the types and shapes of a node's outputs. Without it, the caller states them.
    infer: Callable[[Node], Sequence[Tensor]] | None = None
    _count: int = field(default=0, init=False)

    def op(
        self,
        op: str,
        *inputs: Operand,
        into: str | None = None,
        dtype: str = "",
        shape: Shape | None = None,
        width: Width | None = None,
        annotations: Mapping[str, str] | None = None,
        **attrs: Any,
    ) -> str:
        """Adds a node, and returns its output: a new tensor, or the one that `into` names.

        `dtype` is the first input's unless it is given.
        """
        return self.node(op, inputs, [into], dtype, shape, width, annotations, **attrs)[0]

    def node(
        self,
        op: str,
        inputs: Iterable[Operand],
        outputs: Sequence[str | None],
        dtype: str = "",
        shape: Shape | None = None,
        width: Width | None = None,
        annotations: Mapping[str, str] | None = None,
        **attrs: Any,
    ) -> list[str]:
        """As `op`, for several outputs. Each None is a new tensor."""
        graph, name = self.graph, self._name(op)
        reads = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        writes = [each or graph.names.derived(name, f"out{n}") for n, each in enumerate(outputs)]
        proto = helper.make_node(op, reads, writes, name, **attrs)
        helper.set_metadata_props(proto, dict(annotations or {}))
        node = Node(proto, self.opset)
        node = node.standing_for(self.origins) if self.origins else node
        node = node.with_width(width) if width else node
        stated = [Tensor(dtype or graph.tensor(reads[0]).dtype, shape)] * len(writes)
        for given, write, tensor in zip(
            outputs, writes, self.infer(node) if self.infer else stated, strict=True
        ):
            if not (given and given in graph.tensors):
                graph.add_tensor(write, replace(tensor, value=None))
        self.nodes.append(node)
        return writes

    def constant(self, value: Array | np.generic | Sequence[int]) -> str:
        dtype = None if isinstance(value, np.ndarray | np.generic) else np.int64
        return self.graph.add_constant(self._name("constant"), np.asarray(value, dtype))

    def tensor(self, dtype: str, shape: Shape | None = None) -> str:
        """A new tensor, for a node that the caller makes in another way."""
        return self.graph.add_tensor(self._name("tensor"), Tensor(dtype, shape))

    def cast(self, x: str, dtype: str, into: str | None = None) -> str:
        return self.op("Cast", x, into=into, dtype=dtype, to=onnx_dtype(dtype))

    def split(self, x: str, sizes: Sequence[int], axis: int) -> list[str]:
        parts = [None] * len(sizes)
        if self.opset < 13:
            return self.node("Split", [x], parts, axis=axis, split=sizes)
        return self.node("Split", [x, sizes], parts, axis=axis)

    def reduce(self, op: str, x: str, axes: Sequence[int], **attrs: Any) -> str:
        takes_an_input = self.opset >= (13 if op == "ReduceSum" else 18)
        return (
            self.op(op, x, axes, **attrs) if takes_an_input else self.op(op, x, axes=axes, **attrs)
        )

    def _name(self, kind: str) -> str:
        self._count += 1
        return self.graph.names.derived(*self.prefix, f"{kind}_{self._count}")
