"""From each NonZero or Compress to the scatters that put its rows back."""

from collections.abc import Hashable, Sequence

from trtsub.converters.masks.counts import from_counts, measured
from trtsub.converters.masks.roles import Facts, Mixes, Role, RowCount, Rows, Same
from trtsub.converters.masks.rows import rows_from
from trtsub.ir.index import Graph, Node
from trtsub.ir.op_facts import RESHAPING, is_random
from trtsub.shapes.ranges.derive import Ranges

SELECTS = "Compress", "NonZero"
_TAKE_SIZES = "Concat", "ConstantOfShape", "Expand", "Reshape", "Slice", "Unsqueeze"


class Regions:
    def __init__(self, graph: Graph, ranges: Ranges) -> None:
        self._graph = graph
        self._roles: dict[str, Role] = {}
        self.facts = Facts(graph, ranges, self._roles)
        # The nodes that select or count, with the tensor that is their mask.
        self.sources: dict[Node, str] = {}
        # For each mask whose count cannot be replaced by its size, why not.
        self._obstacles: dict[Hashable, str] = {}
        self._masks_behind: dict[str, frozenset[Hashable]] = {}
        self._exits: dict[Node, frozenset[Hashable]] = {}
        selects = any(node.qualified_op in SELECTS for node in graph.nodes)
        for node in graph.nodes if selects else ():
            self._follow(node)
        for name in graph.outputs:
            self._block(self._masks_behind.get(name, ()), f"'{name}' is an output")

    def identity(self, mask: str) -> Hashable:
        """Equal for masks that select the same elements in the same order."""
        while node := self._graph.producer(mask, "Cast", *RESHAPING):
            dtypes = (self._graph.tensor(name).dtype for name in (mask, node.inputs[0]))
            if node.op == "Cast" and "bool" not in dtypes:
                break
            mask = node.inputs[0]
        node = self._graph.producer(mask)
        is_repeatable = node is not None and len(node.writes) == 1 and not is_random(node)
        return (node.kind, node.reads, node.inputs) if node and is_repeatable else mask

    def obstacle(self, node: Node) -> str | None:
        """Why the selection that this node makes, or scatters, has to be made as it is."""
        masks = self._exits.get(node) or [self.identity(node.inputs[-1])]
        return next(filter(None, map(self._obstacles.get, masks)), None)

    def exits_of(self, source: Node) -> list[Node]:
        mask = self.identity(source.inputs[-1])
        return [node for node, masks in self._exits.items() if mask in masks]

    def before(self, scatter: Node) -> Sequence[Node]:
        """The nodes between a scatter and its selections. Empty if the scatter ends no region."""
        found: set[Node] = set()
        pending = list(scatter.reads) if scatter in self._exits else []
        while pending:
            name = pending.pop()
            node = self._graph.producer(name)
            if node and name in self._roles and node not in found:
                found.add(node)
                pending += node.reads
        return sorted(found, key=self._graph.position)

    def _follow(self, node: Node) -> None:
        behind = frozenset().union(*(self._masks_behind.get(name, ()) for name in node.reads))
        try:
            if behind and self._is_exit(node):
                self._exits[node] = behind
                return
            if role := self._as_source(node):
                behind |= {self.identity(self.sources[node])}
            if not behind:
                return
            role = self._role(node, role)
        except Mixes:
            self._block(behind, f"{node.op} '{node.name}' may mix them, or use their number")
            return
        self._roles.update(dict.fromkeys(node.writes, role))
        self._masks_behind.update(dict.fromkeys(node.writes, behind))

    def _role(self, node: Node, as_source: Role | None) -> Role:
        facts = self.facts
        if node.bodies or is_random(node):
            raise Mixes
        if facts.is_plain(*node.reads):
            return as_source or Same()
        if node.qualified_op == "Shape":
            return measured(node, facts)
        takes_counts = node.op in ("Expand", "Slice") and facts.is_plain(node.inputs[0])
        if takes_counts or any(map(facts.rows, node.reads)):
            return rows_from(node, facts)
        return from_counts(node, facts)

    def _as_source(self, node: Node) -> Role | None:
        if node.qualified_op in SELECTS:
            self.sources[node] = mask = node.inputs[-1]
            axis = node.attrs.get("axis", 0) % max(1, self.facts.rank(node.inputs[0]))
            return Rows(self.identity(mask), 1 if node.op == "NonZero" else axis)
        if node.qualified_op == "ReduceSum" and self._counts_for_a_size(node):
            self.sources[node] = node.inputs[0]
            return RowCount((self.identity(node.inputs[0]),))
        return None

    def _counts_for_a_size(self, total: Node) -> bool:
        """The dynamo exporter takes `mask.sum()` for the number of rows."""
        graph, result = self._graph, self._graph.tensor(total.writes[0])
        cast = graph.producer(total.inputs[0], "Cast")
        return (
            cast is not None
            and graph.tensor(cast.inputs[0]).dtype == "bool"
            and (result.dtype, result.dims) in (("int64", ()), ("int64", (1,)))
            and total.writes[0] not in graph.outputs
            and all(each.op in _TAKE_SIZES for each in graph.readers(total.writes[0]))
        )

    def _is_exit(self, node: Node) -> bool:
        facts = self.facts
        if node.qualified_op != "ScatterND" or not facts.is_plain(node.inputs[0]):
            return False
        indices, updates = map(facts.rows, node.inputs[1:])
        if indices is None or indices.is_flattened or facts.counts(node.inputs[2]):
            return False
        return (
            indices.axis < facts.rank(node.inputs[1]) - 1
            and bool(facts.fixed(node.inputs[1], -1))
            and node.attrs.get("reduction", "none") == "none"
            and (updates is None or updates.axis == indices.axis)
        )

    def _block(self, masks: Sequence[Hashable] | frozenset[Hashable], why: str) -> None:
        for mask in masks:
            self._obstacles.setdefault(mask, why)
