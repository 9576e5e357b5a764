"""Gives a Loop that appends to a list, which is then joined, a stacked output in its place.

No engine has lists. It is no converter, since the Loop's other results may be read too.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from onnx import helper

from trtsub.ir.index import Body, Graph, Node, live_nodes
from trtsub.ir.patch import Patch


class _List(NamedTuple):
    # Among the values that the Loop carries.
    position: int
    # The tensor that each iteration appends.
    item: str
    joins: tuple[Node, ...]


def with_stacked_lists(graph: Graph) -> Graph | None:
    """None if it has no such Loop. The caller infers the types of the new tensors."""
    new: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        if (loop := _in_its_bodies(node, graph)) is not node:
            new[node] = [loop]
        is_a_loop = loop.qualified_op == "Loop" and loop.opset >= 11
        if not (lists := list(_appended_lists(loop, graph)) if is_a_loop else []):
            continue
        # Such a loop carries no state, so IndependentIterations may compute all its items at once.
        has_only_lists = all(graph.tensor(name).container for name in loop.inputs[2:])
        if has_only_lists and not any(join.attrs["axis"] for e in lists for join in e.joins):
            continue
        patch = Patch(graph, loop.opset, (loop.name, "stacked"))
        stacks = [patch.tensor(graph.tensor(each.item).dtype) for each in lists]
        # A body's output must be written in it, and the item may come from outside.
        for each in lists:
            patch.op("Identity", each.item)
        new[node] = [_stacking(loop, {each.position for each in lists}, patch.nodes, stacks)]
        for each, stack in zip(lists, stacks, strict=True):
            new |= {e: _joined(e, stack, graph.tensor(each.item).rank, graph) for e in each.joins}
    nodes = tuple(each for node in graph.nodes for each in new.get(node, [node]))
    return replace(graph, nodes=nodes) if new else None


def _in_its_bodies(node: Node, graph: Graph) -> Node:
    inner = {body: with_stacked_lists(graph.body(body)) for body in node.bodies.values()}
    return node.with_bodies(lambda e: (inner[e] or e).nodes) if any(inner.values()) else node


def _appended_lists(loop: Node, graph: Graph) -> Iterator[_List]:
    body = graph.body(loop.bodies["body"])
    for position, (start, result) in enumerate(zip(loop.inputs[2:], loop.outputs, strict=False)):
        name, joins = body.outputs[1 + position], tuple(graph.readers(result))
        while copy := body.producer(name, "Identity"):
            name = copy.inputs[0]
        insert, earlier = body.producer(name, "SequenceInsert"), body.inputs[2 + position]
        if not (insert and graph.producer(start, "SequenceEmpty")) or insert.input(2):
            continue
        others = (each for n, each in enumerate(body.outputs) if n != 1 + position)
        needed = live_nodes(body.nodes, [*others, insert.inputs[1]])
        is_read_inside = earlier in body.outputs or any(earlier in node.reads for node in needed)
        if insert.inputs[0] != earlier or is_read_inside or result in graph.outputs:
            continue
        if all(_can_stack(each, graph.tensor(insert.inputs[1]).shape) for each in joins):
            yield _List(position, insert.inputs[1], joins)


def _can_stack(join: Node, shape: tuple[int | None, ...] | None) -> bool:
    """The join itself demands that the items are alike, except along an axis that they have."""
    if join.qualified_op != "ConcatFromSequence" or shape is None:
        return False
    return bool(join.attrs.get("new_axis")) or shape[join.attrs["axis"]] is not None


def _stacking(loop: Node, dropped: set[int], copies: list[Node], stacks: list[str]) -> Node:
    """The Loop without what it carries at the `dropped` positions. It stacks the `copies`."""
    body = loop.bodies["body"]

    def kept(values: tuple[Any, ...], first: int) -> list[Any]:
        return [each for n, each in enumerate(values) if n - first not in dropped]

    inputs = kept(body.input_infos, 2)
    outputs = [
        *kept(body.output_infos, 1),
        *(helper.make_empty_tensor_value_info(e.outputs[0]) for e in copies),
    ]
    nodes = live_nodes([*body.nodes, *copies], [each.name for each in outputs])
    stacking = loop.rewired(kept(loop.inputs, 2), [*kept(loop.outputs, 0), *stacks])
    return stacking.with_other_bodies({"body": Body(nodes, tuple(inputs), tuple(outputs))})


def _joined(join: Node, stack: str, rank: int | None, graph: Graph) -> list[Node]:
    assert rank is not None
    patch, is_new = Patch(graph, 15, (join.name,)), join.attrs.get("new_axis", 0)
    axis, op = join.attrs["axis"] % (rank + is_new), patch.op
    order = [*range(1, axis + 1), 0, *range(axis + 1, rank + 1)]
    moved = op("Transpose", stack, perm=order, into=join.outputs[0] if is_new else None)
    if not is_new:
        cuts = (0, axis), (axis, axis + 1), (axis + 1, axis + 2), (axis + 2, rank + 1)
        head, count, size, tail = (
            op("Shape", moved, start=a, end=b, dtype="int64") for a, b in cuts
        )
        sizes = [head] * (axis > 0) + [op("Mul", count, size)] + [tail] * (axis < rank - 1)
        op("Reshape", moved, op("Concat", *sizes, axis=0), into=join.outputs[0])
    return patch.nodes
