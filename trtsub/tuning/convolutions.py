"""Rewrites of what follows a convolution."""

import numpy as np

from trtsub.graph.index import Node
from trtsub.tuning.editor import Editor
from trtsub.values import Array


def channels_last_means(editor: Editor) -> None:
    """TensorRT-RTX 1.7 convolves with the channels last, and would copy the result to average it.

    Where the size is fixed, it has a pooling kernel that needs no copy.
    """
    for node in editor.graph.nodes:
        if node.qualified_op == "GlobalAveragePool" and editor.graph.producer(
            node.inputs[0], "Conv"
        ):
            dims = editor.dims(node.inputs[0]) or ()
            if len(dims) == 4 and not all(isinstance(size, int) for size in dims[2:]):
                patch = editor.instead_of(node)
                pixels = patch.op("Transpose", node.inputs[0], perm=[0, 2, 3, 1])
                mean = patch.reduce("ReduceMean", pixels, [1, 2])
                patch.op("Transpose", mean, into=node.outputs[0], perm=[0, 3, 1, 2])


def folded_scales(editor: Editor) -> None:
    """Folds the nodes that scale and shift a convolution's channels into its weights."""
    graph = editor.graph
    for node in graph.nodes:
        is_plain = node.qualified_op == "Conv" or (
            node.qualified_op == "ConvTranspose" and node.attrs.get("group", 1) == 1
        )
        if not is_plain or not all(map(graph.is_constant, filter(None, node.inputs[1:]))):
            continue
        weight, axis = np.asarray(graph.constant(node.inputs[1])), int(node.op == "ConvTranspose")
        scale, bias = np.ones(weight.shape[axis]), graph.constant(node.input(2))
        shift, nodes = 0 * scale if bias is None else bias, [node]
        while reader := editor.only_reader(nodes[-1].outputs[0]):
            if (found := _affine(editor, reader, len(scale), weight.ndim)) is None:
                break
            scale, shift = scale * found[0], shift * found[0] + found[1]
            nodes.append(reader)
        if len(nodes) > 1 and weight.dtype == np.float32 and not any(map(editor.is_pinned, nodes)):
            scaled = weight * np.float32(scale).reshape(-1, *[1] * (weight.ndim - 1 - axis))
            inputs = node.inputs[0], scaled, np.asarray(shift, np.float32)
            editor.instead_of(*nodes).op(node.op, *inputs, into=nodes[-1].outputs[0], **node.attrs)


def _affine(
    editor: Editor, node: Node, channels: int, rank: int
) -> tuple[Array | float, Array | float] | None:
    """The factor and the term, for each channel or for all."""
    graph = editor.graph
    given = [each for name in node.inputs if (each := graph.constant(name)) is not None]
    if len(given) != len(node.inputs) - 1 or not all(np.isfinite(each).all() for each in given):
        return None
    if node.qualified_op == "BatchNormalization" and len(node.writes) == 1:
        gamma, beta, mean, variance = given
        factor = gamma / np.sqrt(variance.astype(np.float64) + node.attrs.get("epsilon", 1e-5))
        return (factor, beta - mean * factor) if factor.shape == (channels,) else None
    if node.qualified_op not in ("Add", "Mul") or given[0].ndim > rank:
        return None
    shape = (1,) * (rank - given[0].ndim) + given[0].shape
    if given[0].size != shape[1] or shape[1] not in (1, channels):
        return None
    return (given[0].ravel(), 0) if node.op == "Mul" else (1, given[0].ravel())
