"""Removes the casts, reshapes and transposes that exporters leave around layers.

TensorRT cannot tell that two computed sizes are equal, so each such node can keep it from fusing
the layer with what follows.
"""

from collections.abc import Sequence

import numpy as np

from trtsub.ir.index import Node
from trtsub.ir.op_facts import RESHAPING
from trtsub.passes.tuning.editor import Editor
from trtsub.shapes.symbolic.expressions import least
from trtsub.shapes.symbolic.shapes import SymbolicShape


def no_idle_nodes(editor: Editor) -> None:
    """Removes the nodes that change nothing, which exporters leave around layers."""
    for node in editor.graph.nodes:
        types = {editor.graph.tensor(name).dtype for name in (*node.reads, *node.writes)}
        if node.qualified_op in ("Cast", "Identity") and types == {"float32"}:
            editor.instead_of(node).op("Identity", node.inputs[0], into=node.outputs[0])


def unflattened_products(editor: Editor) -> None:
    """A Gemm between two Reshapes is a MatMul of the tensor as it was."""
    graph = editor.graph
    for node in graph.nodes:
        flatten = node.qualified_op == "Gemm" and graph.producer(node.inputs[0], *RESHAPING)
        back = flatten and editor.only_reader(node.outputs[0], "Reshape")
        if not (flatten and back) or node.attrs.get("transA") or editor.is_pinned(node):
            continue
        before, after = editor.dims(flatten.inputs[0]), editor.dims(back.outputs[0])
        weight, shape = graph.constant(node.inputs[1]), graph.tensor(node.inputs[1]).dims
        is_narrow = graph.producer(node.inputs[1], "DequantizeLinear") and not (
            node.attrs.get("transB") or graph.producer(node.inputs[0], "DequantizeLinear")
        )
        if not (before and after and len(after) > 1 and shape) or (
            weight is None and not is_narrow
        ):
            continue
        is_plain = node.attrs.get("alpha", 1) == node.attrs.get("beta", 1) == 1
        has_row_bias = not node.input(2) or graph.tensor(node.inputs[2]).rank == 1
        leading, (depth, width) = after[:-1], shape[:: -1 if node.attrs.get("transB") else 1]
        if is_plain and has_row_bias and (*before[: len(leading)], width) == after:
            patch = editor.instead_of(node)
            x = patch.op("Reshape", flatten.inputs[0], [*[0] * len(leading), depth])
            matrix = np.asarray(weight).T if node.attrs.get("transB") else node.inputs[1]
            y = patch.op("MatMul", x, matrix)
            y = patch.op("Add", y, node.inputs[2]) if node.input(2) else y
            patch.op("Identity", y, into=back.outputs[0])


def direct_transposes(editor: Editor) -> None:
    """PyTorch transposes keys by flattening their batch and heads, and restoring those after."""
    graph = editor.graph
    for node in graph.nodes:
        swap = node.qualified_op == "Reshape" and graph.producer(node.inputs[0], "Transpose")
        flatten = swap and graph.producer(swap.inputs[0], "Reshape")
        if not (swap and flatten) or swap.attrs.get("perm") != [0, 2, 1]:
            continue
        before, flat, after = map(editor.dims, (flatten.inputs[0], swap.inputs[0], node.outputs[0]))
        if not (before and flat and after) or after[:-1] != (*before[:-2], before[-1]):
            continue
        # A target's 0 would copy another size, but then the tensor is empty.
        target = tuple(editor.values(flatten.input(1)) or flat)
        keeps_the_rest = after[-1] == before[-2] or all(least(size) > 0 for size in after[:-1])
        if before[-2:] in (flat[1:], target[1:]) and keeps_the_rest:
            order = [*range(len(before) - 2), len(before) - 1, len(before) - 2]
            patch = editor.instead_of(flatten, swap, node)
            patch.op("Transpose", flatten.inputs[0], into=node.outputs[0], perm=order)


def merged_transposes(editor: Editor) -> None:
    """Makes one Transpose of several in a row."""
    for node in editor.graph.nodes:
        if node.qualified_op != "Transpose" or "perm" not in node.attrs:
            continue
        source, order = node.inputs[0], node.attrs["perm"]
        while (earlier := editor.graph.producer(source, "Transpose")) and "perm" in earlier.attrs:
            source, order = earlier.inputs[0], [earlier.attrs["perm"][axis] for axis in order]
        if order == sorted(order):
            editor.instead_of(node).op("Identity", source, into=node.outputs[0])
        elif source != node.inputs[0]:
            editor.instead_of(node).op("Transpose", source, into=node.outputs[0], perm=order)


def constant_reshapes(editor: Editor) -> None:
    """One Reshape for a row of them, with a constant target if it can have one."""
    graph = editor.graph
    for node in graph.nodes:
        if node.qualified_op not in ("Expand", "Reshape") or _is_size(editor, node):
            continue
        source, result = node.inputs[0], node.outputs[0]
        while node.op == "Reshape" and (earlier := graph.producer(source, "Expand", *RESHAPING)):
            if earlier.op == "Expand" and not editor.is_shaped_like(earlier.inputs[0], source):
                break
            source = earlier.inputs[0]
        before, after = editor.dims(source), editor.dims(result)
        if before is None or after is None:
            continue
        is_roundabout = source != node.inputs[0] or not graph.is_constant(node.inputs[1])
        if before == after:
            editor.instead_of(node).op("Identity", source, into=result)
        elif node.op == "Reshape" and is_roundabout and (target := _target(before, after)):
            editor.instead_of(node).op("Reshape", source, target, into=result)


def _is_size(editor: Editor, node: Node) -> bool:
    tensor = editor.graph.tensor(node.outputs[0])
    return tensor.dtype == "int64" and tensor.rank in (0, 1)


def _target(before: SymbolicShape, after: SymbolicShape) -> Sequence[int] | None:
    target = []
    for axis, size in enumerate(after):
        if isinstance(size, int) and size:
            target.append(size)
        else:
            target.append(0 if before[axis : axis + 1] == (size,) else -1)
    # The size for a -1 is found by dividing by the others.
    others = (size for size, entry in zip(after, target, strict=True) if entry != -1)
    is_solvable = target.count(-1) == 1 and all(least(size) > 0 for size in others)
    return target if -1 not in target or is_solvable else None
