"""Follows the axis of a selection through the ops that treat its rows apart."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace

from trtsub.converters.masks.counts import rows_of_shape
from trtsub.converters.masks.roles import Facts, Mixes, Rows
from trtsub.ir.index import Node
from trtsub.ir.op_facts import ELEMENTWISE

_Rule = Callable[[Node, Facts], Rows]
_BATCHED = (
    "AveragePool BatchNormalization Conv ConvTranspose DepthToSpace GlobalAveragePool "
    "GlobalMaxPool GroupNormalization InstanceNormalization MaxPool SpaceToDepth"
)
_ALONG_AN_AXIS = "ArgMax ArgMin Hardmax LogSoftmax LpNormalization Softmax Split TopK"


def rows_from(node: Node, facts: Facts) -> Rows:
    """The rows of each of the node's outputs."""
    op = node.qualified_op
    is_flattened = any(rows.is_flattened for name in node.reads if (rows := facts.rows(name)))
    if is_flattened and op not in ("Cast", "Identity", "Slice"):
        raise Mixes
    if op in ("Cast", "Identity") and (rows := facts.rows(node.inputs[0])):
        is_exact = facts.graph.tensor(node.writes[0]).dtype in ("int32", "int64")
        return rows if is_exact else Rows(rows.mask, rows.axis, rows.is_flattened)
    if op in ELEMENTWISE:
        return _elementwise(node, facts)
    if op.startswith("Reduce") or op in ("CumSum", "Squeeze"):
        return _beside(node, facts, _listed_axes(node, facts))
    if op not in _RULES:
        raise Mixes
    return _RULES[op](node, facts)


def is_stretched(expand: Node, facts: Facts, rows: Rows) -> bool:
    """Whether an Expand takes a plain tensor to have one slice for each selected element."""
    data = expand.inputs[0]
    return facts.is_plain(data) and not facts.is_spread(
        data, rows.axis - facts.rank(expand.writes[0])
    )


def _first(node: Node, facts: Facts) -> Rows:
    """The rows of the first input, provided that no other input depends on the selection."""
    rows = facts.rows(node.inputs[0])
    _require(rows and not rows.is_flattened and facts.is_plain(*node.inputs[1:]))
    assert rows
    return Rows(rows.mask, rows.axis)


def _shared(names: Iterable[str], facts: Facts, rank: int) -> Rows:
    """The rows that these tensors have in common, once they are broadcast to that rank."""
    found = {
        Rows(rows.mask, rows.axis + rank - facts.rank(name))
        for name in names
        if (rows := facts.rows(name))
    }
    _require(len(found) == 1 and not any(map(facts.counts, names)))
    return found.pop()


def _elementwise(node: Node, facts: Facts) -> Rows:
    rank = facts.rank(node.writes[0])
    rows = _shared(node.reads, facts, rank)
    _require(all(facts.rows(n) or facts.is_spread(n, rows.axis - rank) for n in node.reads))
    # A row that is not selected could divide by zero, which ends the process on some backends.
    is_integer = "int" in facts.graph.tensor(node.writes[0]).dtype
    _require(not (node.op in ("Div", "Mod") and is_integer and facts.rows(node.inputs[1])))
    return rows


def _listed_axes(node: Node, facts: Facts, position: int = 1) -> list[int]:
    given = node.input(position)
    axes = facts.integers(given) if given else node.attrs.get("axes")
    _require(axes)
    return list(axes or ())


def _beside(node: Node, facts: Facts, axes: Iterable[int]) -> Rows:
    """The rows of the output of an op that works along other axes, and may drop those axes."""
    rows, rank = _first(node, facts), facts.rank(node.inputs[0])
    axes = [axis % rank for axis in axes]
    _require(rows.axis not in axes)
    dropped = sum(axis < rows.axis for axis in axes) if facts.rank(node.writes[0]) < rank else 0
    return Rows(rows.mask, rows.axis - dropped)


def _along_an_axis(node: Node, facts: Facts) -> Rows:
    if node.op.endswith("max") and node.opset < 13:
        return _from_an_axis_on(node, facts, default=1)
    return _beside(
        node, facts, [node.attrs.get("axis", 0 if node.op[0] == "A" or node.op == "Split" else -1)]
    )


def _from_an_axis_on(node: Node, facts: Facts, default: int = -1) -> Rows:
    rank = facts.rank(node.inputs[0])
    rows = _beside(node, facts, range(node.attrs.get("axis", default) % rank, rank))
    _require(all(facts.is_spread(name, rows.axis - rank) for name in node.inputs[1:] if name))
    return rows


def _batched(node: Node, facts: Facts) -> Rows:
    _require(len(node.writes) == 1)
    return _beside(node, facts, range(1, facts.rank(node.inputs[0])))


def _product(node: Node, facts: Facts) -> Rows:
    rank, right = facts.rank(node.writes[0]), node.inputs[1]
    if node.op == "Gemm":
        _require(
            not node.attrs.get("transA")
            and (not node.input(2) or facts.is_spread(node.inputs[2], -2))
        )
        return _beside(node, facts, [1])
    if facts.is_plain(right) and facts.rank(right) <= 2:
        return _beside(node, facts, [-1])
    rows = _shared(node.reads, facts, rank)
    _require(rows.axis < rank - 2 and min(map(facts.rank, node.reads)) > 1)
    return _elementwise(node, facts)


def _slice(node: Node, facts: Facts) -> Rows:
    _require(node.input(2))
    count = len(facts.settled(node.inputs[1]))
    axes = facts.integers(node.inputs[3]) if node.input(3) else list(range(count))
    if (ends := facts.counts(node.inputs[2])) is None:
        return _beside(node, facts, axes)
    # The first of some values, as many as are selected: how masked_scatter reads its source.
    axis, rows = axes[0] % facts.rank(node.inputs[0]), facts.rows(node.inputs[0])
    _require(facts.integers(node.inputs[1]) == [0] and not facts.counts(node.inputs[0]))
    _require(not node.input(4) or facts.integers(node.inputs[4]) == [1])
    _require(rows is None or rows.axis == axis)
    return Rows(ends.masks[0], axis, is_flattened=True)


def _pad(node: Node, facts: Facts) -> Rows:
    _require(node.input(1))
    pads = facts.settled(node.inputs[1])
    axes = facts.integers(node.inputs[3]) if node.input(3) else range(len(pads) // 2)
    return _beside(node, facts, (a for n, a in enumerate(axes) if pads[n :: len(axes)] != [0, 0]))


def _concat(node: Node, facts: Facts) -> Rows:
    rank = facts.rank(node.writes[0])
    rows, axis = _shared(node.reads, facts, rank), node.attrs["axis"] % rank
    first = facts.rows(node.inputs[0])
    _require(axis != rows.axis and all(map(facts.rows, node.reads)))
    assert first
    leads = first.is_numbered and axis == rank - 1 and facts.fixed(node.inputs[0], -1) == 1
    return replace(rows, leads_with_number=leads)


def _transpose(node: Node, facts: Facts) -> Rows:
    rows = _first(node, facts)
    order = node.attrs.get("perm", range(facts.rank(node.inputs[0]))[::-1])
    return _moved(node, facts, list(order).index(rows.axis))


def _unsqueeze(node: Node, facts: Facts) -> Rows:
    rank = facts.rank(node.writes[0])
    added = {axis % rank for axis in _listed_axes(node, facts)}
    return _moved(node, facts, [n for n in range(rank) if n not in added][_first(node, facts).axis])


def _moved(node: Node, facts: Facts, axis: int) -> Rows:
    rows = facts.rows(node.inputs[0])
    assert rows
    return Rows(rows.mask, axis, is_numbered=rows.is_numbered)


def _flatten(node: Node, facts: Facts) -> Rows:
    _require(node.attrs.get("axis", 1) == 1 and _first(node, facts).axis == 0)
    return _moved(node, facts, 0)


def _reshape(node: Node, facts: Facts) -> Rows:
    data, result = node.inputs[0], node.writes[0]
    rows, counts = facts.rows(data), facts.counts(node.inputs[1])
    _require(rows)
    assert rows

    def volume(name: str, axes: slice) -> int | None:
        sizes = [facts.fixed(name, axis) for axis in range(facts.rank(name))[axes]]
        return None if None in sizes else math.prod(filter(None, sizes))

    target, before = facts.settled(node.inputs[1]), volume(data, slice(rows.axis))
    width = volume(data, slice(rows.axis + 1, None))
    if counts:
        counted = rows_of_shape(counts, len(target))
        # The volume is kept, so that it is enough to compare what is on one side of the count.
        sides = (
            (before, volume(result, slice(counted.axis))),
            (width, volume(result, slice(counted.axis + 1, None))),
        )
        _require(counted.mask == rows.mask and any(one and one == other for one, other in sides))
        return _moved(node, facts, counted.axis)
    _require(before == 1 and target)
    if target[0] == 0 == rows.axis and not node.attrs.get("allowzero"):
        return _moved(node, facts, 0)
    _require(target[0] == -1)
    if None not in target and 0 not in target and width == math.prod(filter(None, target[1:])):
        return _moved(node, facts, 0)
    _require(len(target) == 1)
    return Rows(rows.mask, 0, is_flattened=True)


def _expand(node: Node, facts: Facts) -> Rows:
    rank, (data, shape) = facts.rank(node.writes[0]), node.inputs
    _require(not facts.counts(data) and not facts.rows(shape))
    counts = facts.counts(shape)
    rows = rows_of_shape(counts, rank) if counts else _shared([data], facts, rank)
    if facts.is_plain(data):
        return rows
    _require(rows == _shared([data], facts, rank))
    _require(counts or ([1] * rank + facts.settled(shape))[rows.axis - rank] == 1)
    return _moved(node, facts, rows.axis)


def _gather(node: Node, facts: Facts) -> Rows:
    data, indices = node.inputs
    axis = node.attrs.get("axis", 0) % facts.rank(data)
    if facts.is_plain(data):
        rows = _shared([indices], facts, facts.rank(indices))
        return Rows(rows.mask, axis + rows.axis)
    rows = _first(node, facts)
    _require(rows.axis != axis)
    return Rows(rows.mask, rows.axis + (facts.rank(indices) - 1) * (axis < rows.axis))


def _gather_elements(node: Node, facts: Facts) -> Rows:
    data, indices = node.inputs
    rank = facts.rank(data)
    rows = _shared(node.reads, facts, rank)
    is_along = rows.axis == node.attrs.get("axis", 0) % rank
    _require(facts.rows(indices) and is_along == facts.is_plain(data))
    return rows


def _gather_nd(node: Node, facts: Facts) -> Rows:
    data, indices = node.inputs
    if not facts.is_plain(data):
        return _row_by_row(node, facts)
    rows = _shared([indices], facts, facts.rank(indices))
    _require(node.attrs.get("batch_dims", 0) <= rows.axis < facts.rank(indices) - 1)
    return rows


def _row_by_row(node: Node, facts: Facts) -> Rows:
    """`x[arange(len(x)), ...]`, read or written."""
    found = [facts.rows(name) for name in node.inputs]
    indices = found[1]
    _require(indices and indices.leads_with_number and not node.attrs.get("batch_dims"))
    assert indices
    _require(all(each and (each.mask, each.axis) == (indices.mask, 0) for each in found))
    return Rows(indices.mask, 0)


def _require(condition: object) -> None:
    if not condition:
        raise Mixes


_RULES: dict[str, _Rule] = {
    **dict.fromkeys(_ALONG_AN_AXIS.split(), _along_an_axis),
    **dict.fromkeys(_BATCHED.split(), _batched),
    **dict.fromkeys(["Gemm", "MatMul"], _product),
    **dict.fromkeys(["LayerNormalization", "RMSNormalization"], _from_an_axis_on),
    "Concat": _concat,
    "Expand": _expand,
    "Flatten": _flatten,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "Pad": _pad,
    "Reshape": _reshape,
    "ScatterND": _row_by_row,
    "Slice": _slice,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}
