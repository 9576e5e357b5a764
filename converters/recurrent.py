from collections.abc import Sequence
from typing import Any

from trtsub.converters.base import Converter
from trtsub.converters.surgery import Decline, Rewrite, optional
from trtsub.graph.index import Graph, Node

# The inputs that have a row for each direction.
_BY_DIRECTION = 1, 2, 3, 5, 6, 7


class TwoDirections(Converter):
    """A layer for each direction, where their activations differ. Backends take one set."""

    ops = "GRU", "LSTM", "RNN"

    def claim(self, node: Node, graph: Graph) -> Sequence[Node] | None:
        names = node.attrs.get("activations", [])
        differ = names[: len(names) // 2] != names[len(names) // 2 :]
        return () if differ and node.attrs.get("direction") == "bidirectional" else None

    def convert(self, node: Any, graph: Rewrite) -> Any:
        if node.attrs.keys() & {"activation_alpha", "activation_beta"} or node.attrs.get("layout"):
            raise Decline("it does not cover activations with parameters, or the layout 1")
        names, halves = node.attrs["activations"], []
        for side, direction in enumerate(("forward", "reverse")):
            inputs = [optional(node.inputs, n) for n in range(len(node.inputs))]
            for n in (n for n in _BY_DIRECTION if n < len(inputs) and inputs[n] is not None):
                values = getattr(inputs[n], "values", None)
                inputs[n] = (
                    graph.op("Slice", inputs[n], [side], [side + 1], [0])
                    if values is None
                    else values[side : side + 1]
                )
            own = names[side * len(names) // 2 :][: len(names) // 2]
            attrs = node.attrs | {"direction": direction, "activations": own}
            halves.append(graph.op(node.op, *inputs, outputs=2 + (node.op == "LSTM"), **attrs))
        pairs = enumerate(zip(*halves, strict=True))
        return [graph.op("Concat", *pair, axis=int(n == 0)) for n, pair in pairs]
