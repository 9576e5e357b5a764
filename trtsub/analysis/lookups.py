"""Finds the nodes that look values up by an index, and the inputs that those indices come from."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from trtsub.ir.index import IN_RANGE, Graph, Node
from trtsub.ir.op_facts import REARRANGING

# Each value of the first input is in the result, and no other.


@dataclass(frozen=True)
class Lookup:
    node: Node
    # The position of the indices among its inputs.
    position: int
    table: str
    # The table's axes that they count along. With several, the last axis of the indices picks one.
    axes: tuple[int, ...]

    @property
    def indices(self) -> str:
        return self.node.inputs[self.position]

    def length(self, graph: Graph) -> int | None:
        shape = graph.tensor(self.table).shape
        return shape[self.axes[0]] if shape and len(self.axes) == 1 else None


def lookups(graph: Graph) -> Iterator[Lookup]:
    for node in (each for each in graph.nodes if IN_RANGE not in each.annotations):
        op = node.qualified_op
        if op in ("Gather", "GatherElements", "Scatter", "ScatterElements"):
            yield Lookup(node, 1, node.inputs[0], (node.attrs.get("axis", 0),))
        elif op in ("GatherND", "ScatterND"):
            first = node.attrs.get("batch_dims", 0)
            if depth := (graph.tensor(node.inputs[1]).shape or (None,))[-1]:
                yield Lookup(node, 1, node.inputs[0], tuple(range(first, first + depth)))
        elif op == "RotaryEmbedding" and node.input(3):
            yield Lookup(node, 3, node.inputs[1], (0,))
        elif op == "com.microsoft::EmbedLayerNormalization":
            # The tokens, their segments and their positions, each with its table.
            for position, table in (0, 2), (1, 4), (8, 3):
                if node.input(position) and node.input(table):
                    yield Lookup(node, position, node.inputs[table], (0,))


def source_among(inputs: Collection[str], name: str, graph: Graph) -> str | None:
    """The candidate tensor that holds the same integers as this one, if there is one."""
    while name not in inputs:
        node = graph.producer(name, "Cast", *REARRANGING)
        if node is None or graph.tensor(name := node.inputs[0]).dtype not in ("int32", "int64"):
            return None
    return name


def table_lengths(graph: Graph) -> dict[str, int]:
    """For each input that is an index as it stands: the length of the shortest of its tables."""
    found: dict[str, int] = {}
    for each in lookups(graph):
        source, length = source_among(graph.inputs, each.indices, graph), each.length(graph)
        if length and source:
            found[source] = min(length, found.get(source, length))
    return found
