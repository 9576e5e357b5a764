"""Tells an engine's kernels and attention in the names of the model's own nodes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import onnx

from trtsub.backends.protocol import Kernels
from trtsub.ir.index import Graph, Node, walk
from trtsub.ir.op_facts import WHOLE_ATTENTION
from trtsub.passes.tuning.attention import attentions


def in_the_models_names(
    kernels: Kernels | None, source: onnx.ModelProto, names: Sequence[str]
) -> Kernels | None:
    """`source` is what the builder was given, and `names` are the model's nodes, in order."""
    if kernels is None:
        return None
    positions = {name: position for position, name in enumerate(names)}
    nodes = walk(Node.of_proto(proto, {}) for proto in source.graph.node)
    origins = {node.name: positions.keys() & node.origins for node in nodes}

    def own(built: Sequence[str]) -> tuple[str, ...]:
        found = {each for name in built for each in origins.get(name, ())}
        return tuple(sorted(found, key=positions.__getitem__))

    def renamed(told: Kernels) -> Kernels:
        launches = (replace(each, nodes=own(each.nodes)) for each in told.launches)
        return Kernels(
            tuple(launches), told.scratch_bytes, tuple(map(renamed, told.later_profiles))
        )

    return renamed(kernels)


def attention_nodes(graph: Graph) -> Iterator[Node]:
    """One node for each attention: its Softmax, or the op that is all of it."""
    yield from (each.softmax for each in attentions(graph))
    for node in graph.nodes:
        if node.op in WHOLE_ATTENTION:
            yield node
        for body in node.bodies.values():
            yield from attention_nodes(graph.body(body))
