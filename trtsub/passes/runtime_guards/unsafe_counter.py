"""Writes the nodes that count a request's unsafe values, among an engine's own."""

import numpy as np

from trtsub.analysis.lookups import Lookup
from trtsub.ir.index import Node
from trtsub.passes.runtime_guards.tally import Tally
from trtsub.values import NonFinite


class UnsafeCounter(Tally):
    def checking_indices(self, lookup: Lookup, may_be_negative: bool) -> Node:
        """Counts the lookup's bad indices. None may be negative if a converter has wrapped them."""
        node, op = lookup.node, self.patch.op
        indices = self.patch.cast(lookup.indices, "int64")
        axes = np.array(lookup.axes if node.op.endswith("ND") else lookup.axes[0])
        lengths = op("Gather", op("Shape", lookup.table, dtype="int64"), axes)
        zero = self.patch.constant(np.array(0))
        least = op("Sub", zero, lengths) if may_be_negative else zero
        below, within = (op("Less", indices, each, dtype="bool") for each in (least, lengths))
        is_bad = op("Or", below, op("Not", within))
        self._count(is_bad)
        if node.op == "Gather":
            return node
        # The other ops would read or write memory that is not theirs.
        inputs = list(node.inputs)
        inputs[lookup.position] = op("Where", is_bad, zero, indices, dtype="int64")
        return node.rewired(inputs)

    def check_magnitude(self, node: Node, bound: int) -> None:
        """The node is repeated in float32, which is near enough to tell a magnitude."""
        op, tensor = self.patch.op, self._graph.tensor
        limit = self.patch.constant(np.array(bound, np.float32))
        if node.op == "Cast":
            if "float" in tensor(node.inputs[0]).dtype:
                size = op("Abs", self.patch.cast(node.inputs[0], "float32"))
                # An infinity has no integer on any backend, and models mask what comes of it.
                infinity = self.patch.constant(np.array(np.inf, np.float32))
                tests = (
                    op("Less", *pair, dtype="bool") for pair in ((limit, size), (size, infinity))
                )
                self._count(op("And", *tests))
            return
        count = 1 if node.op.startswith(("CumSum", "Reduce")) else len(node.inputs)
        operands = checked = [self.patch.cast(name, "float32") for name in node.inputs[:count]]
        if node.op not in ("Add", "CumSum", "Mul", "Sub"):
            # A partial sum may be larger than the whole.
            operands = [op("Abs", name) for name in operands]
        result = self.patch.tensor("float32")
        twin = node.rewired([*operands, *node.inputs[count:]], [result])
        self.patch.nodes.append(twin.renamed(self._graph.names.derived(result, node.op)))
        for name in (result, *checked):
            self._count(op("Less", limit, op("Abs", name), dtype="bool"))

    def check_real(self, name: str, kinds: NonFinite) -> None:
        op, tensor, infinity = self.patch.op, self._graph.tensor(name), np.float32(np.inf)
        size = op("Abs", name if tensor.dtype == "float32" else self.patch.cast(name, "float32"))
        if kinds is NonFinite.INFINITY:
            is_infinite = op("Equal", size, infinity, dtype="bool")
            self.add(self.sum_of(self.patch.cast(is_infinite, "float32"), tensor.shape))
            return
        # No comparison holds for a NaN. A backend may fold the plainer test, x == x, to true.
        is_good = op("Less", total := self.sum_of(size, tensor.shape), infinity, dtype="bool")
        if kinds is NonFinite.NAN:
            is_good = op("Or", is_good, op("Equal", total, infinity, dtype="bool"))
        self.add(self.patch.cast(op("Not", is_good), "float32"))

    def check_first_iteration(self, loop: Node) -> None:
        """Counts a request as unsafe if the Loop's body would never run."""
        for name in filter(None, loop.inputs[:2]):
            value = self._graph.constant(name)
            if value is None or not (value > 0).all():
                number, half = self.patch.cast(name, "float32"), np.array(0.5, np.float32)
                self._count(self.patch.op("Less", number, self.patch.constant(half), dtype="bool"))

    def _count(self, is_bad: str) -> None:
        self.add(self.sum_of(self.patch.cast(is_bad, "float32")))
