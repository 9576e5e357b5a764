"""Writes the nodes that count a request's unsafe values, among an engine's own."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import reduce

import numpy as np

from trtsub.analysis.lookups import Lookup
from trtsub.ir.index import Node
from trtsub.passes.runtime_guards.tally import Tally
from trtsub.passes.runtime_guards.watchlist import Mask
from trtsub.values import NonFinite

_ZERO, _INFINITY = np.array(0), np.float32(np.inf)


class UnsafeCounter(Tally):
    def checking_indices(self, lookup: Lookup) -> Node:
        """Counts the lookup's bad indices. Returns its node, which is safe to run on them."""
        node, indices = lookup.node, self.patch.cast(lookup.indices, "int64")
        self._count(is_bad := self._out_of_range(indices, [lookup]))
        if node.op == "Gather":
            return node
        # The other ops would read or write memory that is not theirs.
        inputs = list(node.inputs)
        safe = self.patch.op("Where", is_bad, _ZERO, indices, dtype="int64")
        is_narrow = self._graph.tensor(lookup.indices).dtype == "int32"
        inputs[lookup.position] = self.patch.cast(safe, "int32") if is_narrow else safe
        return node.rewired(inputs)

    def check_indices(self, lookups: Iterable[Lookup]) -> None:
        """Counts their bad indices. The layers of a model share theirs, which are counted once."""
        alike = defaultdict(list)
        for each in lookups:
            alike[each.indices, each.may_be_negative, each.ignored].append(each)
        for (indices, *_), group in alike.items():
            self._count(self._out_of_range(self.patch.cast(indices, "int64"), group))

    def _out_of_range(self, indices: str, alike: Sequence[Lookup]) -> str:
        op, first = self.patch.op, alike[0]
        limits = [self._limit(each) for each in alike if each.table]
        if not limits:
            return op("Less", indices, _ZERO, dtype="bool")
        limit = reduce(self._smaller, limits)
        least = op("Sub", _ZERO, limit) if first.may_be_negative else _ZERO
        below, within = (op("Less", indices, each, dtype="bool") for each in (least, limit))
        is_bad = op("Or", below, op("Not", within))
        if first.ignored is None:
            return is_bad
        is_ignored = op("Equal", indices, np.array(first.ignored), dtype="bool")
        return op("And", is_bad, op("Not", is_ignored))

    def _limit(self, lookup: Lookup) -> str:
        """The least index that is too large."""
        if (fixed := lookup.limit(self._graph)) is not None:
            return self.patch.constant(np.array(fixed))
        op, span = self.patch.op, lookup.span
        axes = np.array(lookup.axes if lookup.node.op.endswith("ND") else lookup.axes[0])

        def size(name: str) -> str:
            return op("Gather", op("Shape", name, dtype="int64"), axes)

        if span == 1:
            return size(lookup.table)
        last = op(
            "Sub", size(lookup.table), size(span) if isinstance(span, str) else np.array(span)
        )
        return op("Add", last, np.array(1))

    def _smaller(self, a: str, b: str) -> str:
        # Min takes no integers before opset 12.
        is_less = self.patch.op("Less", a, b, dtype="bool")
        return self.patch.op("Where", is_less, a, b, dtype="int64")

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

    def check_real(self, name: str, kinds: NonFinite, huge: float) -> None:
        """Counts those kinds of value in the tensor. A number is huge from the size `huge` on."""
        op, shape = self.patch.op, self._graph.tensor(name).shape
        if NonFinite.PLUS_INFINITY in kinds and not kinds & (NonFinite.INFINITY | NonFinite.HUGE):
            self._count(op("Not", op("Less", self._in_float32(name), _INFINITY, dtype="bool")))
            return
        size = op("Abs", self._in_float32(name))
        limit = np.float32(huge) if NonFinite.HUGE in kinds else _INFINITY
        if NonFinite.NAN not in kinds:
            is_huge = op("Or", *(op(e, limit, size, dtype="bool") for e in ("Equal", "Less")))
            self.add(self.sum_of(self.patch.cast(is_huge, "float32"), shape))
            return
        # No comparison holds for a NaN. A backend may fold the plainer test, x == x, to true.
        if NonFinite.HUGE in kinds and name in self._graph.inputs:
            # An input's limit may be below the sum of its values, so the bad ones are counted.
            # TensorRT-RTX 1.7 fails to build some engines in which that count is the term itself.
            is_bad = op("Not", op("Less", size, limit, dtype="bool"))
            size, limit = self.patch.cast(is_bad, "float32"), np.float32(0.5)
        is_good = op("Less", total := self.sum_of(size, shape), limit, dtype="bool")
        if kinds is NonFinite.NAN:
            is_good = op("Or", is_good, op("Equal", total, _INFINITY, dtype="bool"))
        self.add(self.patch.cast(op("Not", is_good), "float32"))

    def check_mask(self, mask: Mask) -> None:
        """Counts the rows that a Softmax would give NaN for: those with only -inf, or with +inf."""
        op = self.patch.op
        if mask.keeps_on is None:
            values = self._in_float32(mask.tensor)
            is_kept = op("Less", -_INFINITY, values, dtype="bool")
            self._count(op("Equal", values, _INFINITY, dtype="bool"))
        else:
            is_kept = mask.tensor if mask.keeps_on else op("Not", mask.tensor)
        kept = self.patch.reduce("ReduceSum", self.patch.cast(is_kept, "float32"), [-1])
        self._count(op("Less", kept, np.float32(0.5), dtype="bool"))

    def _in_float32(self, name: str) -> str:
        is_wide = self._graph.tensor(name).dtype == "float32"
        return name if is_wide else self.patch.cast(name, "float32")

    def check_first_iteration(self, loop: Node) -> None:
        """Counts a request as unsafe if the Loop's body would never run."""
        for name in filter(None, loop.inputs[:2]):
            value = self._graph.constant(name)
            if value is None or not (value > 0).all():
                number, half = self.patch.cast(name, "float32"), np.array(0.5, np.float32)
                self._count(self.patch.op("Less", number, self.patch.constant(half), dtype="bool"))

    def _count(self, is_bad: str) -> None:
        self.add(self.sum_of(self.patch.cast(is_bad, "float32")))
