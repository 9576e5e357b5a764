"""Finds the nodes that take an index or a length, and the inputs that those come from."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from trtsub.ir.index import IN_RANGE, Graph, Node
from trtsub.ir.op_facts import REARRANGING


@dataclass(frozen=True)
class Lookup:
    """Integers that count along an axis of a table. ONNX Runtime raises if one is out of range."""

    node: Node
    # The position of the indices among its inputs.
    position: int
    # It is "" if only the least index is known.
    table: str
    # The table's axes that they count along. With several, the last axis of the indices picks one.
    axes: tuple[int, ...]
    # Whether -1 means the last entry.
    may_be_negative: bool = False
    # How many entries must exist from the index on: 0 for a length. The name of a tensor stands for
    # its size along the same axis.
    span: int | str = 1
    # The index that means no entry.
    ignored: int | None = None

    @property
    def indices(self) -> str:
        return self.node.inputs[self.position]

    def limit(self, graph: Graph) -> int | None:
        """The least index that is too large, if that is the same for every request."""
        length = self._size(self.table, graph)
        span = self._size(self.span, graph) if isinstance(self.span, str) else self.span
        return None if length is None or span is None else length - span + 1

    def _size(self, name: str, graph: Graph) -> int | None:
        shape = graph.tensor(name).shape
        return shape[self.axes[0]] if shape and len(self.axes) == 1 else None


def lookups(graph: Graph) -> Iterator[Lookup]:
    """The indices at which nodes read or write a table."""
    for node in (each for each in graph.nodes if IN_RANGE not in each.annotations):
        yield from (each for each in _lookups(node, graph) if node.input(each.position))


def _lookups(node: Node, graph: Graph) -> Iterator[Lookup]:
    op, attrs, first = node.qualified_op, node.attrs, node.input(0)
    if op in ("Gather", "GatherElements", "Scatter", "ScatterElements"):
        yield Lookup(node, 1, first, (attrs.get("axis", 0),), may_be_negative=True)
    elif op in ("GatherND", "ScatterND"):
        start = attrs.get("batch_dims", 0)
        if depth := (graph.tensor(node.inputs[1]).shape or (None,))[-1]:
            yield Lookup(node, 1, first, tuple(range(start, start + depth)), may_be_negative=True)
    elif op in ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"):
        yield Lookup(node, 1, first, (1,), may_be_negative=True, ignored=attrs.get("ignore_index"))
    elif op == "MaxUnpool":
        # Its indices count over all of its result. OpenVINO raises for one that is too large.
        yield Lookup(node, 1, "", ())
    elif op == "RoiAlign":
        yield Lookup(node, 2, first, (0,))
    elif op == "TensorScatter":
        table = "" if attrs.get("mode") == "circular" else first
        yield Lookup(node, 2, table, (attrs.get("axis", -2),), span=node.inputs[1])
    elif op == "RotaryEmbedding":
        yield Lookup(node, 3, node.inputs[1], (0,))
    elif op == "com.microsoft::GroupQueryAttention" and attrs.get("do_rotary"):
        yield Lookup(node, 9, node.input(7), (0,))
    elif op == "com.microsoft::EmbedLayerNormalization":
        # The tokens, their segments and their positions, each with its table.
        tables = (0, node.input(2)), (1, node.input(4)), (8, node.input(3))
        yield from (Lookup(node, position, table, (0,)) for position, table in tables if table)


def row_lengths(graph: Graph) -> Iterator[Lookup]:
    """The inputs that tell nodes how long each row of a padded batch is."""
    for node in graph.nodes:
        if (found := _row_lengths(node, graph)) and node.input(found.position):
            yield found


def _row_lengths(node: Node, graph: Graph) -> Lookup | None:
    op, attrs, first = node.qualified_op, node.attrs, node.input(0)
    if op in ("GRU", "LSTM", "RNN", "com.microsoft::DynamicQuantizeLSTM"):
        return Lookup(node, 4, first, (attrs.get("layout", 0),), span=0)
    if op == "ReverseSequence":
        return Lookup(node, 1, first, (attrs.get("time_axis", 0),), span=0)
    if op == "Attention":
        return Lookup(node, 6, node.inputs[1], (-2,), span=0)
    if op == "com.microsoft::GroupQueryAttention":
        # It takes the index of each row's last key, among the keys that it gives back.
        return Lookup(node, 5, (*node.outputs, "")[1], (2,))
    if op == "com.microsoft::Attention" and graph.tensor(node.input(3)).rank == 1:
        # It takes lengths that are too large. Those that an embedding has counted are not negative.
        is_counted = graph.producer(node.inputs[3], "com.microsoft::EmbedLayerNormalization")
        return None if is_counted else Lookup(node, 3, "", ())
    return None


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
        source, length = source_among(graph.inputs, each.indices, graph), each.limit(graph)
        if length and source:
            found[source] = min(length, found.get(source, length))
    return found
