from collections.abc import Sequence

import onnx_graphsurgeon as gs

from trtsub.converters.base import Converter
from trtsub.converters.surgery import Decline, Results, Rewrite, optional
from trtsub.ir.index import Graph, Node

# The inputs that have a row for each direction.
_BY_DIRECTION = 1, 2, 3, 5, 6, 7
_WITH_BETA = {"Affine", "HardSigmoid", "ScaledTanh"}
# For a parameter: the activations that take it.
_TAKERS = {
    "activation_alpha": _WITH_BETA | {"Elu", "LeakyRelu", "ThresholdedRelu"},
    "activation_beta": _WITH_BETA,
}


class TwoDirections(Converter):
    """A layer for each direction, where their activations differ. Backends take one set."""

    ops = "GRU", "LSTM", "RNN"

    def claim(self, node: Node, graph: Graph) -> Sequence[Node] | None:
        names = node.attrs.get("activations", [])
        differ = names[: len(names) // 2] != names[len(names) // 2 :] or node.attrs.keys() & _TAKERS
        return () if differ and node.attrs.get("direction") == "bidirectional" else None

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        if node.attrs.get("layout"):
            raise Decline("it does not cover the layout 1")
        halves = []
        for side, direction in enumerate(("forward", "reverse")):
            inputs = [optional(node.inputs, n) for n in range(len(node.inputs))]
            for n in (n for n in _BY_DIRECTION if n < len(inputs) and inputs[n] is not None):
                values = getattr(inputs[n], "values", None)
                inputs[n] = (
                    graph.op("Slice", inputs[n], [side], [side + 1], [0])
                    if values is None
                    else values[side : side + 1]
                )
            attrs = node.attrs | {"direction": direction} | _activations(node, side)
            halves.append(graph.node(node.op, *inputs, outputs=2 + (node.op == "LSTM"), **attrs))
        pairs = enumerate(zip(*halves, strict=True))
        return [graph.op("Concat", *pair, axis=int(n == 0)) for n, pair in pairs]


def _activations(node: gs.Node, side: int) -> dict[str, gs.Tensor]:
    """The attributes that give one direction's activations, and their parameters."""
    if not (names := node.attrs.get("activations")):
        raise Decline("it has parameters and no activations")
    sides = names[: len(names) // 2], names[len(names) // 2 :]
    attrs = {"activations": sides[side]}
    for key in sorted(node.attrs.keys() & _TAKERS):
        first, second = (sum(name in _TAKERS[key] for name in each) for each in sides)
        if len(values := node.attrs[key]) != first + second:
            raise Decline(f"its {key} does not have one value for each activation that takes one")
        attrs[key] = (values[first:] if side else values[:first]) or None
    return attrs
