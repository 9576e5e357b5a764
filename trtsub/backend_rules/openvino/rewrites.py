"""Keeps OpenVINO's fused attention right for every length."""

from functools import partial, reduce

import numpy as np

from trtsub.ir.index import Node
from trtsub.passes.tuning.attention import attentions
from trtsub.passes.tuning.editor import Editor
from trtsub.shapes.symbolic.expressions import Size, least


def masks_of_zeros(editor: Editor) -> None:
    """Gives a mask of zeros to each attention that has none, and may get a single key.

    OpenVINO 2026.5 generates the code at the first request. If that has one key, the code is wrong
    for 16 or more. With a mask, one key gets code of its own.
    """
    graph = editor.graph

    def last_size(name: str) -> Size | None:
        return (editor.dims(name) or [None])[-1]

    for attention in attentions(graph):
        softmax, product = attention.softmax, attention.products[0]
        scores, dims = softmax.inputs[0], editor.dims(softmax.inputs[0])
        if not (dims and _may_be_one(dims[-1])):
            continue
        operands = (name for node, own in attention.steps for name in node.inputs if name != own)
        if dims[-1] in map(last_size, operands):
            continue
        # To read the shape of the scores, or to Expand the zeros, would undo the fusion.
        keys = product.inputs[1] if last_size(product.inputs[1]) == dims[-1] else scores
        patch = editor.instead_of(softmax)
        length = patch.op("Gather", patch.op("Shape", keys), [-1])
        zeros = patch.op("Tile", np.zeros(1, graph.tensor(scores).dtype), length)
        editor.replace(softmax, softmax.rewired([patch.op("Add", scores, zeros)]))
    for node in (each for each in graph.nodes if each.qualified_op == "Attention"):
        _mask_onnxs_own_op(editor, node)


def _mask_onnxs_own_op(editor: Editor, node: Node) -> None:
    dims = editor.dims(node.inputs[1])
    if node.input(3) or node.input(6) or node.attrs.get("is_causal") or not dims:
        return
    if _may_be_one(dims[-2]) or (node.input(4) and dims[-2] == 1):
        patch = editor.instead_of(node)
        keys = filter(None, (node.inputs[1], node.input(4)))
        lengths = [patch.op("Gather", patch.op("Shape", each), [-2]) for each in keys]
        shape = patch.op("Concat", [1], reduce(partial(patch.op, "Add"), lengths), axis=0)
        zeros = patch.op("Tile", np.zeros((1, 1), editor.graph.tensor(node.inputs[0]).dtype), shape)
        editor.replace(node, node.rewired([*node.inputs[:3], zeros, *node.inputs[4:]]))


def _may_be_one(size: Size) -> bool:
    return not isinstance(size, int) and least(size) <= 1
