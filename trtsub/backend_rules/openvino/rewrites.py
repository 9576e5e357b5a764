"""Keeps OpenVINO's attention, its masks and its sums with constants right."""

from functools import partial, reduce

import numpy as np

from trtsub.analysis.work import MATRIX_OPS
from trtsub.ir.index import Node
from trtsub.ir.op_facts import REARRANGING
from trtsub.passes.tuning.attention import attentions
from trtsub.passes.tuning.editor import Editor
from trtsub.shapes.symbolic.expressions import Size, least

# In float32, a sum with a number of this size is rounded to about 0.001.
_LARGE_TERM = 1e4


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


def lowest_as_infinity(editor: Editor) -> None:
    """In the mask of ONNX's Attention, ONNX Runtime takes the lowest number for -inf.

    So a row that has only that gives zeros, where OpenVINO gives the mean of the values.
    """
    graph, rewritten = editor.graph, dict[str, str]()
    for node in (each for each in graph.nodes if each.qualified_op == "Attention"):
        mask = node.input(3)
        if (dtype := graph.tensor(mask).dtype) not in ("float16", "float32"):
            continue
        if mask not in rewritten:
            patch, number = editor.instead_of(node), np.dtype(dtype).type
            is_lowest = patch.op("Equal", mask, number(np.finfo(number).min))
            rewritten[mask] = patch.op("Where", is_lowest, number(-np.inf), mask)
        editor.replace(node, node.rewired([*node.inputs[:3], rewritten[mask], *node.inputs[4:]]))


def terms_kept_apart(editor: Editor) -> None:
    """Keeps OpenVINO from merging constants where that loses the values between them.

    It makes (1 - mask) * -1e9 + bias into mask * 1e9 + (bias - 1e9), which has lost the bias.
    It makes (x - mean) * scale into x * scale - mean * scale, which has lost an x near the mean.
    """
    graph = editor.graph
    # For each tensor that is a * x + b, with constants for a and b: about how large b is.
    terms: dict[str, float] = {}
    # A layer rounds as much as the merge does, and is faster with the constants in its weights.
    after_a_layer = set[str]()
    for node in graph.nodes:
        if node.qualified_op in MATRIX_OPS or not after_a_layer.isdisjoint(node.reads):
            after_a_layer.update(node.outputs)
        varying = [name for name in node.inputs if not graph.is_constant(name)]
        if len(varying) != 1 or graph.tensor(x := varying[0]).dtype != "float32":
            continue
        term = terms.get(x, 0.0)
        if node.qualified_op in (*REARRANGING, "Neg"):
            terms[node.outputs[0]] = term
        elif node.qualified_op in ("Add", "Div", "Mul", "Sub"):
            sizes = np.abs(np.asarray(graph.constant(node.inputs[node.inputs[0] == x]), float))
            is_sum, is_divisor = node.op in ("Add", "Sub"), node.op == "Div" and node.inputs[1] == x
            # A mask's term of 1 is scaled exactly.
            is_rounded = term not in (0, 1) and x not in after_a_layer and not is_divisor
            if term >= _LARGE_TERM if is_sum else is_rounded:
                # Max(x, x) is x, but OpenVINO does not merge constants across it.
                apart = editor.instead_of(node).op("Max", x, x)
                editor.replace(node, node.rewired(apart if n == x else n for n in node.inputs))
                term = 0
            if is_sum:
                term += float(sizes.max(initial=0))
            elif node.op == "Mul":
                term *= float(sizes.max(initial=0))
            else:
                term = 0 if is_divisor else term / (float(sizes.min(initial=np.inf)) or 1)
            terms[node.outputs[0]] = term


def _may_be_one(size: Size) -> bool:
    return not isinstance(size, int) and least(size) <= 1
