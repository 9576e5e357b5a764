"""Rewrites around convolutions."""

import numpy as np

from trtsub.ir.index import Node
from trtsub.passes.tuning.activations import activation_after, repeated_on
from trtsub.passes.tuning.editor import Editor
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


def split_convolutions(editor: Editor) -> None:
    """A Conv whose channels are split, as in YOLO's blocks, becomes one Conv for each part.

    Each part is then written where it is read, so neither the Split nor a later Concat copies it.
    """
    graph = editor.graph
    for node in graph.nodes:
        is_plain = node.qualified_op == "Conv" and node.attrs.get("group", 1) == 1
        if not is_plain or not all(map(graph.is_constant, filter(None, node.inputs[1:]))):
            continue
        activation, result = activation_after(editor, node.outputs[0])
        split, dims = editor.only_reader(result, "Split"), editor.dims(result)
        if not (split and dims and len(split.writes) == len(split.outputs) == 2):
            continue
        first = (editor.dims(split.outputs[0]) or (0, 0))[1]
        is_by_channel = split.attrs.get("axis", 0) % len(dims) == 1 and isinstance(first, int)
        if not is_by_channel or first in (0, dims[1]) or any(map(editor.is_pinned, [node, split])):
            continue
        given = [np.asarray(graph.constant(name)) for name in node.inputs[1:] if name]
        for name, rows in zip(split.outputs, (slice(first), slice(first, None)), strict=True):
            weights = (each[rows] for each in given)
            part = editor.instead_of(node).op("Conv", node.inputs[0], *weights, **node.attrs)
            part = repeated_on(editor, activation, node.outputs[0], part)
            editor.instead_of(split).op("Identity", part, into=name)


def pointwise_convolutions(editor: Editor) -> None:
    """ConvNeXt's two products on the channels become 1 x 1 Convs.

    TensorRT-RTX 1.7 fuses no activation into a MatMul of four axes. `folded_scales` then takes in
    the biases and the block's own scale.
    """
    graph = editor.graph
    for node in graph.nodes:
        if node.qualified_op != "Transpose" or node.attrs.get("perm") != [0, 3, 1, 2]:
            continue
        if not (second := _layer_before(editor, node.inputs[0])):
            continue
        source = second[0].inputs[0]
        while (earlier := graph.producer(source)) and not _layer_before(editor, source):
            source = next((each for each in earlier.reads if not graph.is_constant(each)), "")
            source = source if editor.is_shaped_like(source, earlier.writes[0]) else ""
        first = _layer_before(editor, source)
        activation, result = activation_after(editor, source)
        if first and editor.only_reader(result) is second[0]:
            x = editor.instead_of(first[0]).op("Transpose", first[0].inputs[0], perm=[0, 3, 1, 2])
            x = repeated_on(editor, activation, source, _as_convolution(editor, first, x))
            y = _as_convolution(editor, second, x)
            editor.instead_of(node).op("Identity", y, into=node.outputs[0])


def _layer_before(editor: Editor, name: str) -> list[Node]:
    """A MatMul by a constant matrix, and the nodes after it that scale and shift its columns."""
    graph, nodes = editor.graph, list[Node]()
    while node := graph.producer(name, "Add", "MatMul", "Mul"):
        if nodes and editor.only_reader(name) is None:
            break
        nodes.insert(0, node)
        given = [graph.tensor(each).shape or () for each in node.inputs if graph.is_constant(each)]
        if len(given) != 1 or editor.is_pinned(node) or len(editor.dims(name) or ()) != 4:
            break
        if node.op == "MatMul":
            return nodes if graph.is_constant(node.inputs[1]) and len(given[0]) == 2 else []
        if len(given[0]) != 1 or given[0][0] == 1:
            break
        name = next(each for each in node.inputs if not graph.is_constant(each))
    return []


def _as_convolution(editor: Editor, layer: list[Node], x: str) -> str:
    for node in layer:
        values = np.asarray(
            editor.graph.constant(next(filter(editor.graph.is_constant, node.inputs)))
        )
        op = "Conv" if node.op == "MatMul" else node.op
        x = editor.instead_of(node).op(op, x, values.T[..., None, None])
    return x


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
