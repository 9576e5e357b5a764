"""What a rewrite reads a graph through, and writes its changes to."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from onnx import helper

from trtsub.graph.index import Graph, Node, live_nodes
from trtsub.graph.normalize import ordered
from trtsub.graph.tensors import Array, Tensor
from trtsub.shapes.inference import Inference
from trtsub.shapes.operators import Operators
from trtsub.shapes.symbolic import Dims, Sizes

# An input of a new node: a tensor's name, or a constant. A list of ints is int64.
Operand = str | Array | np.generic | Sequence[int]


class RewriteError(Exception):
    """A fault of trtsub's own, which costs the engine that rewrite."""


@dataclass(frozen=True)
class Context:
    sizes: Sizes
    operators: Operators
    # Whether a node must stay in fp32, so that it cannot be merged with others.
    is_pinned: Callable[[Node], bool]


class Editor:
    """`graph` stays as it was while one rewrite runs. Its changes show in `result`."""

    def __init__(self, graph: Graph, context: Context, label: str) -> None:
        self.graph, self.is_pinned = graph, context.is_pinned
        self._context, self._label = context, label
        self._added: dict[Node, list[Node]] = defaultdict(list)
        self._rewritten: set[str] = set()
        self._is_followed = False

    def dims(self, name: str) -> Dims | None:
        """What holds for every request in the engine's range."""
        if not self._is_followed:
            self._context.sizes.follow(self.graph.nodes, self.graph)
            self._is_followed = True
        return self._context.sizes.dims(name, self.graph)

    def is_shaped_like(self, one: str, other: str) -> bool:
        return self.dims(one) is not None and self.dims(one) == self.dims(other)

    def only_reader(self, name: str, *ops: str) -> Node | None:
        """With `ops`, only if it is one of those."""
        readers = self.graph.readers(name)
        is_alone = len(readers) == 1 and name not in self.graph.outputs
        return readers[0] if is_alone and (not ops or readers[0].qualified_op in ops) else None

    def scalar(self, name: str) -> float | None:
        value = self.graph.tensor(name).value if self.graph.is_constant(name) else None
        return float(value.item()) if value is not None and value.size == 1 else None

    def instead_of(self, *nodes: Node, opset: int = 11) -> "Patch":
        """New nodes that do the work of these, at the place of the first.

        They take the graph's own opset if they can, since raising all its other nodes takes time.
        """
        origins = dict.fromkeys(name for node in nodes for name in node.origins)
        return Patch(self, nodes[0], tuple(origins), max(opset, self.graph.opsets[""]))

    def ask(self, node: Node, width: str) -> None:
        self._added[node].append(node.standing_for((), width))
        for name in node.writes:
            self._rewrite(name, self.graph.tensor(name))

    def _rewrite(self, name: str, new: Tensor) -> None:
        old = self.graph.tensor(name)
        if (
            name in self._rewritten
            or old.dtype != new.dtype
            or len({old.rank, new.rank} - {None}) > 1
        ):
            raise ValueError(f"it writes '{name}' twice, or with another type or rank")
        self._rewritten.add(name)

    def result(self) -> Graph:
        if not self._added:
            return self.graph
        nodes: list[Node] = []
        for node in self.graph.nodes:
            nodes += self._added.get(node, ())
            if self._rewritten.isdisjoint(node.writes):
                nodes.append(node)
        # A copy between two nodes would hide their pattern from the next rewrite.
        sources: dict[str, str] = {}
        direct = []
        for node in ordered(nodes):
            if not sources.keys().isdisjoint(node.inputs):
                node = node.rewired(sources.get(name, name) for name in node.inputs)
            if node.op == "Identity" and node.outputs[0] in self._rewritten:
                sources[node.outputs[0]] = node.inputs[0]
            direct.append(node)
        return replace(self.graph, nodes=live_nodes(direct, self.graph.outputs))


@dataclass(frozen=True)
class Patch:
    editor: Editor
    anchor: Node
    origins: tuple[str, ...]
    opset: int

    def op(
        self, op: str, *inputs: Operand, to: str | None = None, width: str = "", **attrs: Any
    ) -> str:
        """Adds a node. With `to`, it writes that tensor in place of the node that did."""
        return self.node(op, inputs, [to], width, **attrs)[0]

    def node(
        self,
        op: str,
        inputs: Iterable[Operand],
        outputs: Sequence[str | None],
        width: str = "",
        **attrs: Any,
    ) -> list[str]:
        editor, graph = self.editor, self.editor.graph
        added = editor._added[self.anchor]
        name = graph.names.derived(self.anchor.name, editor._label, f"{op}_{len(added)}")

        def named(role: str) -> str:
            return graph.names.derived(name, role)

        reads = [
            each if isinstance(each, str) else graph.add_constant(named(f"in{n}"), _array(each))
            for n, each in enumerate(inputs)
        ]
        writes = [each or named(f"out{n}") for n, each in enumerate(outputs)]
        proto = helper.make_node(op, reads, writes, name, **attrs)
        node = Node(proto, self.opset).standing_for(self.origins, width)
        found = Inference(editor._context.operators, graph.tensors).outputs_of(node)
        for given, write, tensor in zip(outputs, writes, found, strict=True):
            if given:
                editor._rewrite(given, tensor)
            else:
                graph.add_tensor(write, replace(tensor, value=None))
        added.append(node)
        return writes

    def split(self, x: str, sizes: Sequence[int], axis: int) -> list[str]:
        parts = [None] * len(sizes)
        if self.opset < 13:
            return self.node("Split", [x], parts, axis=axis, split=sizes)
        return self.node("Split", [x, sizes], parts, axis=axis)

    def reduce(self, op: str, x: str, axes: Sequence[int]) -> str:
        return self.op(op, x, axes=axes) if self.opset < 18 else self.op(op, x, axes)


Rewrite = Callable[[Editor], None]


def tuned(graph: Graph, rewrites: Collection[Rewrite], context: Context) -> Graph:
    def rewritten(part: Graph) -> Graph:
        if any(node.bodies for node in part.nodes):
            context.sizes.follow(part.nodes, part)
            nodes = (n.with_bodies(lambda b: rewritten(part.body(b)).nodes) for n in part.nodes)
            part = replace(part, nodes=tuple(nodes))
        for rewrite in rewrites:
            editor = Editor(part, context, rewrite.__name__)
            try:
                rewrite(editor)
                part = editor.result()
            except Exception as error:
                raise RewriteError(f"{type(error).__name__}: {error}") from error
        return part

    return rewritten(graph.overlay()) if rewrites else graph


def _array(value: Operand) -> Array:
    return np.asarray(value, None if isinstance(value, np.ndarray | np.generic) else np.int64)
