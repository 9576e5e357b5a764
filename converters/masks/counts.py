"""Follows the count of a selection through the lists of sizes that hold it."""

from collections.abc import Hashable, Sequence

from trtsub.converters.masks.roles import Facts, Mixes, Role, RowCount, Rows, Same
from trtsub.ir.index import Node
from trtsub.ir.op_facts import RESHAPING


def measured(node: Node, facts: Facts) -> Role:
    """The role of a Shape's output: which of its sizes count the rows of a selection."""
    rows = facts.rows(node.inputs[0])
    if rows is None:
        return Same()
    if rows.is_flattened:
        raise Mixes
    masks = [rows.mask if n == rows.axis else None for n in range(facts.rank(node.inputs[0]))]
    return _role(masks[node.attrs.get("start") : node.attrs.get("end")])


def from_counts(node: Node, facts: Facts) -> Role:
    """The role of the output of a node that reads counts of rows, but no rows themselves."""
    op, first = node.qualified_op, facts.counts(node.inputs[0])
    is_integer = facts.graph.tensor(node.writes[0]).dtype in ("int32", "int64")
    if op == "Concat" and facts.rank(node.writes[0]) == 1:
        return _role([each for name in node.inputs for each in _masks(name, facts)])
    if op == "Equal" and _is_never_true(node, facts):
        return Same()
    if op == "Where" and facts.is_plain(*node.inputs[:2]):
        # PyTorch's `expand` replaces each -1 of its sizes.
        test = facts.graph.producer(node.inputs[0], "Equal")
        if test and node.inputs[2] in test.inputs and _is_never_true(test, facts):
            return facts.roles[node.inputs[2]]
    if op == "Range" and _counts_from_zero(node, facts):
        return Rows(_masks(node.inputs[1], facts)[0], 0, is_numbered=True)
    if first is None or not facts.is_plain(*node.inputs[1:]):
        raise Mixes
    if op == "ConstantOfShape":
        return rows_of_shape(first, len(first.masks))
    if op in ("Cast", *RESHAPING) and is_integer and facts.rank(node.writes[0]) <= 1:
        return first
    if op == "Gather" and facts.rank(node.writes[0]) <= 1:
        return _role([first.masks[index] for index in facts.integers(node.inputs[1])])
    if op == "Slice" and node.input(2):
        start, end, step = (facts.integers(n)[0] if (n := node.input(i)) else 1 for i in (1, 2, 4))
        return _role(first.masks[start:end:step])
    raise Mixes


def rows_of_shape(shape: RowCount, rank: int) -> Rows:
    """A tensor of that rank, whose last dimensions are these."""
    positions = [n for n, mask in enumerate(shape.masks) if mask is not None]
    if len(positions) > 1:
        raise Mixes
    return Rows(shape.masks[positions[0]], positions[0] + rank - len(shape.masks))


def _counts_from_zero(numbers: Node, facts: Facts) -> bool:
    start, _, step = numbers.inputs
    return facts.is_plain(start, step) and facts.integers(start) + facts.integers(step) == [0, 1]


def _is_never_true(equal: Node, facts: Facts) -> bool:
    others = [name for name in equal.inputs if facts.is_plain(name)]
    return len(others) == 1 and max(facts.integers(others[0])) < 0


def _masks(name: str, facts: Facts) -> Sequence[Hashable | None]:
    counts = facts.counts(name)
    return counts.masks if counts else [None] * len(facts.settled(name))


def _role(masks: Sequence[Hashable | None]) -> Role:
    return RowCount(tuple(masks)) if any(each is not None for each in masks) else Same()
