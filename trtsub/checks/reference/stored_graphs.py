"""Reads a bundle's ONNX files back into graphs, for the checks that rewrite them."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import onnx

from trtsub.backends.cpu import Cpu
from trtsub.frontend.normalize import index_model
from trtsub.ir.cutting import cut
from trtsub.ir.index import Graph
from trtsub.ir.weights import Weights
from trtsub.precision.half.casting import cast_node
from trtsub.precision.half.rounding import with_explicit_rounding
from trtsub.shapes.inference.graphs import Inference
from trtsub.shapes.inference.operators import Operators


def typed_graph(model: bytes, folder: Path, cpu: Cpu) -> Graph:
    """One of a bundle's ONNX files, with what is known of its tensors."""
    graph = index_model(onnx.ModelProto.FromString(model), Weights(folder))
    Inference(Operators(cpu.op_libraries), graph.tensors).run(graph.nodes)
    return graph


def rounding_in_16_bits(source: bytes, folder: Path, cpu: Cpu, fused: Collection[str]) -> bytes:
    """An engine's ONNX, made to round on ONNX Runtime as it does on the backend."""
    graph = _with_wide_ports(typed_graph(source, folder, cpu))
    return cut(with_explicit_rounding(graph, fused)).SerializeToString()


def _with_wide_ports(graph: Graph) -> Graph:
    """A decoder's cache may be in bfloat16, which ONNX Runtime can neither take nor hand over."""
    graph, ports = graph.overlay(), (*graph.inputs, *graph.outputs)
    narrow = (name for name in ports if graph.tensor(name).dtype == "bfloat16")
    inner = {n: graph.add_like(graph.names.derived(n, "inner"), n, "bfloat16") for n in narrow}
    for name in inner:
        graph.tensors[name] = replace(graph.tensor(name), dtype="float32")
    nodes = (
        node.rewired(*([inner.get(n, n) for n in side] for side in (node.inputs, node.outputs)))
        for node in graph.nodes
    )
    before = (cast_node(graph, name, inner[name]) for name in graph.inputs if name in inner)
    after = (cast_node(graph, inner[name], name) for name in graph.outputs if name in inner)
    return replace(graph, nodes=(*before, *nodes, *after)) if inner else graph
