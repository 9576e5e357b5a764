"""Keeps a transformer's residual stream from overflowing fp16.

The stream is the running sum that every block adds its result to. In some models, such as T5, a few
of its channels pass 65,504 on ordinary requests, and which block takes them there depends on the
request. So the stream is treated as a whole, whichever of its tensors was seen to be large.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from trtsub.analysis.norms import NORM_OPS, Norm, norm_ending_in
from trtsub.ir.index import Graph, Node, Width
from trtsub.ir.op_facts import READS_SHAPE_ONLY, REARRANGING
from trtsub.ir.patch import Patch
from trtsub.options.precision import FP16_MAX
from trtsub.passes.tuning.editor import Editor
from trtsub.precision.half.mixed import is_near_the_limit

# A scaled stream has headroom for requests this many times as large as those that were seen.
_HEADROOM = 8
_LAYERS = "Conv", "ConvTranspose", "Gemm", "MatMul"
_DEFAULT_EPSILON = 1e-5


# The sums, the copies between them, and the layers and biases whose results only they read.
_Stream = set[Node]


def safe_residual_streams(editor: Editor) -> None:
    """Divides a large stream by a power of two if only norms read it, and otherwise keeps it wide.

    The division is exact, and the norms undo it. So all the layers can stay in fp16.
    """
    graph = editor.graph
    for stream in _streams(editor):
        peak = max(editor.magnitudes.get(node.outputs[0], 0) for node in stream)
        layers = sum(node.op in _LAYERS for node in stream)
        if not (layers and FP16_MAX < peak * _HEADROOM < math.inf):
            continue
        if norms := _norms_that_read(graph, stream):
            _scale(editor, stream, norms, 2.0 ** -math.ceil(math.log2(peak * _HEADROOM / FP16_MAX)))
        # The sum of one layer and a mask is large too, and is no stream.
        elif layers > 1 and is_near_the_limit(peak):
            for node in stream:
                editor.ask(node, Width.WIDE)


def _streams(editor: Editor) -> Iterator[_Stream]:
    graph, taken = editor.graph, set[Node]()
    for last in reversed(graph.nodes):
        if last in taken or not _is_residual_sum(graph, last):
            continue
        stream, pending = {last}, [last]
        while pending:
            node = pending.pop()
            for name in () if node.op in _LAYERS else _scaled_inputs(node).values():
                source = graph.producer(name, "Add", "Cast", *REARRANGING, *_LAYERS)
                is_new = source not in stream and source not in taken
                if source and is_new and _belongs_to_a_stream(editor, source):
                    stream.add(source)
                    pending.append(source)
        taken |= stream
        yield stream


def _is_residual_sum(graph: Graph, node: Node) -> bool:
    is_sum = node.qualified_op == "Add" and graph.tensor(node.outputs[0]).dtype == "float32"
    return is_sum and not any(map(graph.is_constant, node.inputs))


def _belongs_to_a_stream(editor: Editor, node: Node) -> bool:
    """For a node whose result the stream reads."""
    graph = editor.graph
    if graph.tensor(node.inputs[0]).dtype != "float32":
        return False
    if node.op not in _LAYERS:
        return True
    made = graph.producer(node.inputs[1], "DequantizeLinear", "Transpose")
    has_weights = graph.is_constant(made.inputs[0] if made else node.inputs[1])
    return has_weights and editor.only_reader(node.outputs[0]) is not None


def _scaled_inputs(node: Node) -> dict[int, str]:
    """By position, the inputs to scale so that the result is scaled: a layer's weights and bias."""
    positions = (1, 2) if node.op in _LAYERS else (0, 1) if node.op == "Add" else (0,)
    return {position: node.inputs[position] for position in positions if node.input(position)}


def _norms_that_read(graph: Graph, stream: _Stream) -> list[Norm]:
    """Empty if anything else reads the stream, or reads what a norm computes on its way."""
    found = (norm_ending_in(graph, node) for node in graph.nodes)
    tensors = {node.outputs[0] for node in stream}
    norms = [each for each in found if each and each.input in tensors]
    scaled = tensors.union(node.outputs[0] for each in norms for node in each.nodes[:-1])
    readers = {node for node in stream if node.op not in _LAYERS}
    readers.update(*(each.nodes for each in norms))
    is_closed = scaled.isdisjoint(graph.outputs) and all(
        reader in readers or reader.op in READS_SHAPE_ONLY
        for name in scaled
        for reader in graph.readers(name)
    )
    return norms if is_closed else []


def _scale(editor: Editor, stream: _Stream, norms: list[Norm], factor: float) -> None:
    """Repeats the stream and its norms on new tensors, for which no large magnitude is known."""
    graph, renamed = editor.graph, dict[str, str]()
    results, epsilon_adds = {each.output for each in norms}, {each.epsilon_add for each in norms}
    for node in sorted(stream.union(*(each.nodes for each in norms)), key=graph.position):
        patch, attrs = editor.instead_of(node, opset=node.opset), dict(node.attrs)
        inputs = [renamed.get(name, name) for name in node.inputs]
        for position, name in _scaled_inputs(node).items():
            if name not in renamed and node in stream:
                inputs[position] = _times(patch, name, factor)
            elif name not in renamed and node in epsilon_adds:
                inputs[position] = _times(patch, name, factor**2)
        if node.op in NORM_OPS:
            attrs["epsilon"] = attrs.get("epsilon", _DEFAULT_EPSILON) * factor**2
        if node.outputs[0] in results:
            patch.op(node.op, *inputs, into=node.outputs[0], **attrs)
        else:
            renamed[node.outputs[0]] = patch.op(node.op, *inputs, **attrs)
    # A Shape of an old tensor would keep the unscaled stream in the engine.
    for old, new in renamed.items():
        for reader in (each for each in graph.readers(old) if each.op in READS_SHAPE_ONLY):
            patch = editor.instead_of(reader, opset=reader.opset)
            patch.op(reader.op, new, into=reader.outputs[0], **reader.attrs)


def _times(patch: Patch, name: str, factor: float) -> str:
    """A weight takes the factor at compile time. If it is quantized, its scales do."""
    graph = patch.graph
    if (value := graph.constant(name)) is not None:
        return patch.constant(value * np.array(factor, value.dtype))
    if source := graph.producer(name, "DequantizeLinear"):
        values, scale, *rest = source.inputs
        scale = _times(patch, scale, factor)
        own = replace(patch, opset=source.opset, prefix=(*patch.prefix, name))
        return own.op(source.op, values, scale, *rest, **source.attrs)
    return patch.op("Mul", name, np.float32(factor))
