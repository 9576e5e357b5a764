"""Recognizes the normalizations that ignore their input's scale, as one op or spelled out."""

from dataclasses import dataclass

from trtsub.ir.index import Graph, Node

NORM_OPS = "LayerNormalization", "RMSNormalization"


@dataclass(frozen=True)
class Norm:
    """It divides each row by its root mean square, perhaps after taking the mean off."""

    input: str
    # The last one writes the result. If that is the only one, it applies a gain and a shift too.
    nodes: tuple[Node, ...]
    # The ReduceMean of the squares, or the op that is all of the norm.
    mean: Node
    # The Add of an epsilon, where that is spelled out.
    epsilon_add: Node | None = None

    @property
    def output(self) -> str:
        return self.nodes[-1].outputs[0]


def norm_ending_in(graph: Graph, last: Node) -> Norm | None:
    if last.qualified_op in NORM_OPS:
        return Norm(last.inputs[0], (last,), last) if len(last.writes) == 1 else None
    if last.qualified_op == "Div":
        return _Spelling(graph, last).norm(last.inputs[0], last.inputs[1], is_inverse=False)
    orders = (last.inputs, last.inputs[::-1]) if last.qualified_op == "Mul" else ()
    found = (_Spelling(graph, last).norm(x, factor, is_inverse=True) for x, factor in orders)
    return next(filter(None, found), None)


class _Spelling:
    """Follows a norm back from its last node, and collects the nodes that it passes."""

    def __init__(self, graph: Graph, last: Node) -> None:
        self._graph, self._nodes = graph, {last}

    def norm(self, x: str, factor: str, is_inverse: bool) -> Norm | None:
        radicand = self._under_the_root(factor, is_inverse)
        epsilon_add = self._take(radicand, "Add")
        if epsilon_add:
            terms = [name for name in epsilon_add.inputs if self._graph.scalar(name) is None]
            radicand = terms[0] if len(terms) == 1 else ""
        mean = self._take(radicand, "ReduceMean")
        square = mean and self._take(mean.inputs[0], "Mul", "Pow")
        if not (mean and square and mean.attrs.get("keepdims", 1)):
            return None
        is_square = self._graph.scalar(square.inputs[1]) == 2 if square.op == "Pow" else None
        if not (is_square or (square.op == "Mul" and len(square.reads) == 1)):
            return None
        source = self._before_centring(x)
        if self._before_casts(square.inputs[0]) != self._before_casts(x):
            return None
        return Norm(source, tuple(sorted(self._nodes, key=self._graph.position)), mean, epsilon_add)

    def _under_the_root(self, factor: str, is_inverse: bool) -> str:
        """The tensor that `factor` is the root of, or one over the root of. Otherwise ""."""
        if cast := self._take(factor, "Cast"):
            factor = cast.inputs[0]
        if is_inverse:
            inverse = self._take(factor, "Div", "Pow", "Reciprocal")
            if inverse and inverse.op == "Pow":
                return inverse.inputs[0] if self._graph.scalar(inverse.inputs[1]) == -0.5 else ""
            if not inverse or (inverse.op == "Div" and self._graph.scalar(inverse.inputs[0]) != 1):
                return ""
            factor = inverse.inputs[-1]
        root = self._take(factor, "Sqrt")
        return root.inputs[0] if root else ""

    def _before_centring(self, name: str) -> str:
        name = self._before_casts(name)
        centred = self._graph.producer(name, "Sub")
        mean = centred and self._graph.producer(centred.inputs[1], "ReduceMean")
        if not (centred and mean) or mean.inputs[0] != centred.inputs[0]:
            return name
        self._nodes |= {centred, mean}
        return self._before_casts(centred.inputs[0])

    def _take(self, name: str, *ops: str) -> Node | None:
        if node := self._graph.producer(name, *ops):
            self._nodes.add(node)
        return node

    def _before_casts(self, name: str) -> str:
        """Only a Cast to fp32 belongs to the norm, since any other may overflow."""
        while self._graph.tensor(name).dtype == "float32":
            cast = self._graph.producer(name, "Cast")
            if not cast or "float" not in self._graph.tensor(cast.inputs[0]).dtype:
                break
            self._nodes.add(cast)
            name = cast.inputs[0]
        return name
