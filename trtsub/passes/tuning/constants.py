"""Does once, at compile time, the work on constants that an engine would repeat on every request.

Exporters leave such work in the graph: a weight normalization, or a table of positions that is
resized to the picture. TensorRT-RTX 1.7 folds only some of it.
"""

from collections.abc import Collection, Iterator

import numpy as np

from trtsub.analysis.work import MATRIX_OPS
from trtsub.backends.cpu import Cpu
from trtsub.errors import OptionError
from trtsub.ir.evaluating import evaluate
from trtsub.ir.index import Graph, Node, free_tensors, live_nodes
from trtsub.ir.op_facts import COPY_FIRST_INPUT, QUANTIZERS, is_random
from trtsub.ir.patch import Patch
from trtsub.ir.tensors import SMALL
from trtsub.passes.tuning.attention import attentions
from trtsub.passes.tuning.editor import Editor
from trtsub.values import Array

# TensorRT does these by itself, and folding one would store a shared weight twice.
_ONLY_MOVES = COPY_FIRST_INPUT | {"Cast", "Concat", "Split"}


def folded_constants(editor: Editor) -> None:
    """A result that is larger than its operands is left, since storing it would move more bytes."""
    graph = editor.graph
    constant_part = _constant_part(editor)
    inside = {node.name for node in constant_part.nodes}
    inside -= set(_projections_for_attention(graph, inside))
    for node in graph.nodes:
        is_candidate = node.name in inside and len(node.outputs) == 1
        if not is_candidate or "float" not in graph.tensor(result := node.outputs[0]).dtype:
            continue
        if result not in graph.outputs and all(e.name in inside for e in graph.readers(result)):
            continue
        nodes = live_nodes(constant_part.nodes, [result])
        operands = [constant_part.tensor(name) for name in free_tensors(nodes)]
        if all(each.size <= SMALL for each in operands) or {e.op for e in nodes} <= _ONLY_MOVES:
            continue
        try:
            (found,) = evaluate(Cpu(optimize=False), constant_part.part(nodes, (), [result]), [{}])
        except OptionError:
            # ONNX Runtime lacks an op that the backend has.
            continue
        if found[result].nbytes <= sum(each.nbytes for each in operands):
            editor.instead_of(node).op("Identity", found[result], into=result)


def _projections_for_attention(graph: Graph, constant: Collection[str]) -> Iterator[str]:
    """RTX 1.7 fails on attention whose queries are a constant, so their last layer stays."""
    for attention in attentions(graph):
        first, last = attention.products
        for name in () if last.name in constant else (*first.inputs, last.inputs[1]):
            node = graph.producer(name)
            while node and node.name in constant:
                yield node.name
                sources = () if node.op in MATRIX_OPS else map(graph.producer, node.inputs)
                node = next(filter(None, sources), None)


def _constant_part(editor: Editor) -> Graph:
    """The nodes whose results are the same for every request in the engine's range."""
    graph, nodes = editor.graph.overlay(), list[Node]()
    known = set[str]()
    for node in graph.nodes:
        if node.bodies or node.op in QUANTIZERS or is_random(node):
            continue
        if all(name in known or graph.is_constant(name) for name in node.reads):
            nodes.append(node)
            known.update(node.writes)
        elif (sizes := _fixed_sizes(editor, result := node.writes[0])) is not None:
            patch = Patch(graph, graph.opsets[""], (result, "fixed"), nodes)
            patch.op("Identity", sizes, into=result)
            known.add(result)
    return graph.part(nodes, (), ())


def _fixed_sizes(editor: Editor, name: str) -> Array | None:
    """The value of a tensor of sizes, if the engine's range leaves it only one."""
    if (values := editor.values(name)) is None:
        return None
    if not all(isinstance(each, int) for each in values):
        return None
    return np.array(values if editor.dims(name) else values[0], np.int64)
