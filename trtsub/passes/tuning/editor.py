"""What a rewrite reads a graph through, and writes its changes to."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from trtsub.ir.index import Graph, Node, Width, live_nodes
from trtsub.ir.ordering import ordered
from trtsub.ir.patch import Patch
from trtsub.ir.tensors import Tensor
from trtsub.shapes.inference.graphs import Inference
from trtsub.shapes.inference.operators import Operators
from trtsub.shapes.symbolic.expressions import Size
from trtsub.shapes.symbolic.shapes import SymbolicShape, SymbolicShapes


class TuningError(Exception):
    """A rewrite cannot be done, or has a fault. The engine does without that rewrite."""


@dataclass(frozen=True)
class TuningContext:
    sizes: SymbolicShapes
    operators: Operators
    # Whether a node must stay in fp32, so that it cannot be merged with others.
    is_pinned: Callable[[Node], bool]
    # If the engine is to keep a decoder's caches in place: each extended cache, with its input.
    caches: Mapping[str, str] = field(default_factory=dict)
    # The largest magnitude of each tensor, in the samples or in made-up requests.
    magnitudes: Mapping[str, float] = field(default_factory=dict)


class Editor:
    """`graph` stays as it was while one rewrite runs. Its changes show in `result`."""

    def __init__(self, graph: Graph, context: TuningContext, label: str) -> None:
        self.graph, self.is_pinned, self.caches = graph, context.is_pinned, context.caches
        self.magnitudes, self._context, self._label = context.magnitudes, context, label
        self._added: dict[Node, list[Node]] = defaultdict(list)
        self._patches: Counter[Node] = Counter()
        self._rewritten: set[str] = set()
        self._is_followed = False

    def dims(self, name: str) -> SymbolicShape | None:
        """The tensor's sizes, as expressions that hold for every request in the engine's range."""
        if not self._is_followed:
            self._context.sizes.follow(self.graph.nodes, self.graph)
            self._is_followed = True
        return self._context.sizes.dims(name, self.graph)

    def values(self, name: str) -> list[Size] | None:
        """Those of a small tensor of sizes, as expressions of the same kind."""
        self.dims(name)
        return self._context.sizes.sizes_in(name, self.graph)

    def is_shaped_like(self, one: str, other: str) -> bool:
        return self.dims(one) is not None and self.dims(one) == self.dims(other)

    def only_reader(self, name: str, *ops: str) -> Node | None:
        """The node that reads the tensor, if there is only one, and it is one of any `ops`."""
        readers = self.graph.readers(name)
        is_alone = len(readers) == 1 and name not in self.graph.outputs
        return readers[0] if is_alone and (not ops or readers[0].qualified_op in ops) else None

    def instead_of(self, *nodes: Node, opset: int = 11) -> Patch:
        """New nodes that do the work of these, at the place of the first.

        They take the graph's own opset if they can, since raising all its other nodes takes time.
        """
        origins = dict.fromkeys(name for node in nodes for name in node.origins)
        anchor, opset = nodes[0], max(opset, self.graph.opsets[""])
        self._patches[anchor] += 1
        prefix = anchor.name, f"{self._label}_{self._patches[anchor]}"
        return Patch(self.graph, opset, prefix, self._added[anchor], tuple(origins), self._infer)

    def ask(self, node: Node, width: Width) -> None:
        self.replace(node, node.with_width(width))

    def replace(self, node: Node, new: Node) -> None:
        """`new` writes the same tensors, in the same types."""
        self._added[node].append(new)
        for name in node.writes:
            self._rewrite(name, self.graph.tensor(name))

    def _infer(self, node: Node) -> Sequence[Tensor]:
        """Also notes the tensors that the new node writes in place of an old one."""
        found = Inference(self._context.operators, self.graph.tensors).outputs_of(node)
        for name, tensor in zip(node.writes, found, strict=True):
            if name in self.graph.tensors:
                self._rewrite(name, tensor)
        return found

    def _rewrite(self, name: str, new: Tensor) -> None:
        old = self.graph.tensor(name)
        if name in self._rewritten:
            raise ValueError(f"it writes '{name}' twice")
        if old.dtype != new.dtype or len({old.rank, new.rank} - {None}) > 1:
            raise ValueError(
                f"it makes '{name}' {new.dtype or 'an invalid result'} of rank {new.rank}, "
                f"where it was {old.dtype} of rank {old.rank}"
            )
        self._rewritten.add(name)

    def result(self) -> Graph:
        if not any(self._added.values()):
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


# A rewrite that gives an engine fewer kernels, and the same results.
Tuning = Callable[[Editor], None]


def tuned(graph: Graph, rewrites: Collection[Tuning], context: TuningContext) -> Graph:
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
            except TuningError:
                raise
            except Exception as error:
                raise TuningError(f"{type(error).__name__}: {error}") from error
        return part

    return rewritten(graph.overlay()) if rewrites else graph
