"""Follows a product's columns to the tensors that hold them as attention heads."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from trtsub.ir.index import Node
from trtsub.passes.tuning.editor import Editor
from trtsub.values import Array


@dataclass(frozen=True)
class Part:
    """A tensor that holds some columns of the product, for every token."""

    name: str
    # Which column each element is. An axis of tokens has the size 1.
    columns: Array
    # Where the product's leading axes are now.
    token_axes: tuple[int, ...]
    nodes: tuple[Node, ...] = ()
    # A Mul by one number that it went through.
    factor: Array | None = None
    # Whether its last node is a Reshape that is not known to keep the leading axes.
    is_unproven: bool = False

    @property
    def head_axes(self) -> tuple[int, ...]:
        return tuple(n for n in range(self.columns.ndim) if n not in self.token_axes)

    @property
    def heads(self) -> Array:
        """The columns, with a row for each head."""
        return self.columns.squeeze(self.token_axes)


def heads_of(editor: Editor, name: str, width: int) -> Sequence[Part]:
    """The parts of a product that are split into heads. Empty if it is read in any other way."""
    leading = len(editor.dims(name) or ()) - 1
    if leading < 1:
        return ()
    pending = [Part(name, np.arange(width).reshape(*[1] * leading, -1), tuple(range(leading)))]
    found = []
    while pending:
        part = pending.pop(0)
        if len(part.head_axes) == 2:
            found.append(_with_a_later_factor(editor, part))
            continue
        steps = [_through(editor, node, part) for node in editor.graph.readers(part.name)]
        if part.name in editor.graph.outputs or not all(steps):
            return ()
        pending += [each for step in steps for each in step]
    return found


def _with_a_later_factor(editor: Editor, part: Part) -> Part:
    """Attention scales its queries and keys after it has moved their heads."""
    later = part
    while not part.is_unproven and later.factor is None:
        reader = editor.only_reader(later.name, "Mul", "Transpose")
        if not (steps := _through(editor, reader, later) if reader else []):
            return part
        later = steps[0]
    return later


def after_its_moves(editor: Editor, part: Part) -> Part:
    """The part after the Transposes, and any factor, that are all that reads it."""
    while (reader := editor.only_reader(part.name, "Mul", "Transpose")) and (
        steps := _through(editor, reader, part)
    ):
        (part,) = steps
    return part


def _through(editor: Editor, node: Node, part: Part) -> list[Part]:
    part = replace(part, name=node.outputs[0], nodes=(*part.nodes, node))
    op, columns, tokens = node.qualified_op, part.columns, part.token_axes
    before, after = editor.dims(node.inputs[0]), editor.dims(node.outputs[0])
    given = [editor.graph.constant(name) for name in node.inputs[1:]]
    if before is None or after is None:
        return []
    if op == "Reshape" and tokens == tuple(range(len(tokens))):
        return _reshaped(part, before, after)
    if any(each is None for each in given):
        return []
    values = [np.ravel(each).tolist() for each in given if each is not None]
    axis = node.attrs.get("axis", 0) % columns.ndim
    if op == "Mul" and before == after and len(values[0]) == 1 and part.factor is None:
        return [replace(part, factor=np.squeeze(np.asarray(given[0])))]
    if op == "Transpose" and (order := node.attrs.get("perm")):
        moved = tuple(map(order.index, tokens))
        return [replace(part, columns=columns.transpose(order), token_axes=moved)]
    if op == "Gather" and axis not in tokens and len(after) < len(before):
        return _without(replace(part, columns=columns.take(values[0], axis)), [axis])
    if op == "Squeeze":
        return _without(part, node.attrs.get("axes") or (values or [[]])[0])
    if op == "Slice" and len(values) > 2 and len(values[2]) == 1 and values[3:] in ([], [[1]]):
        axis, span = values[2][0] % columns.ndim, slice(values[0][0], values[1][0])
        taken = columns[(slice(None),) * axis + (span,)]
        return [] if axis in tokens else [replace(part, columns=taken)]
    if op == "Split" and axis not in tokens:
        sizes = [(editor.dims(name) or before)[axis] for name in node.outputs]
        if all(isinstance(size, int) for size in sizes) and sum(sizes) == columns.shape[axis]:
            pieces = np.split(columns, np.cumsum(np.array(sizes))[:-1], axis)
            pairs = zip(node.outputs, pieces, strict=True)
            return [replace(part, name=name, columns=piece) for name, piece in pairs]
    return []


def _reshaped(part: Part, before: Sequence[object], after: Sequence[object]) -> list[Part]:
    leading = len(part.token_axes)
    sizes = [size for size in after[leading:] if isinstance(size, int)]
    if before[:leading] == after[:leading] and len(sizes) == len(after) - leading > 0:
        return [replace(part, columns=part.columns.reshape(*[1] * leading, *sizes))]
    depth = after[-1] if len(before) + 1 == len(after) == leading + 2 else None
    if (
        not isinstance(depth, int)
        or depth < 2
        or part.columns.size % depth
        or after[-2] == before[-1]
    ):
        return []
    return [
        replace(part, columns=part.columns.reshape(*[1] * leading, -1, depth), is_unproven=True)
    ]


def _without(part: Part, axes: Sequence[int]) -> list[Part]:
    gone = tuple(axis % part.columns.ndim for axis in axes)
    if not gone or not set(gone).isdisjoint(part.token_axes):
        return []
    tokens = tuple(axis - sum(each < axis for each in gone) for axis in part.token_axes)
    return [replace(part, columns=part.columns.squeeze(gone), token_axes=tokens)]
