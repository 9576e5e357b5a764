"""Gives an engine one more output, which is finite only if fp16 has not overflowed in it."""

import numpy as np

from trtsub.ir.index import Graph, Node
from trtsub.ir.patch import Patch
from trtsub.passes.runtime_guards.overflow_watch import Watch
from trtsub.passes.runtime_guards.tally import Tally


def with_overflow_sum(graph: Graph, watch: Watch) -> tuple[Graph, str | None]:
    """The graph with the sum of the watched tensors as its last output, and that output's name."""
    tally = Tally(graph.overlay(), "overflow")
    patch = tally.patch

    def add_sums(part: Graph) -> None:
        for node in part.nodes:
            if node.bodies:
                with_sum = tally.through_bodies(node, lambda body: add_sums(part.body(body)))
                patch.nodes.append(with_sum)
            elif node.writes[0] in watch.unsaturated:
                _pass_an_overflow_on(patch, node)
            elif node.writes[0] in watch.relus:
                # TensorRT-RTX 1.7 builds this as max(x, 0 * x), inside the kernel of the layer.
                patch.op("LeakyRelu", node.inputs[0], alpha=0.0, into=node.outputs[0])
                patch.nodes[-1] = patch.nodes[-1].renamed(node.name).standing_for(node.origins)
            else:
                patch.nodes.append(node)
            for name in filter(watch.tensors.__contains__, node.writes):
                tensor = graph.tensor(name)
                wide = name if tensor.dtype == "float32" else patch.cast(name, "float32")
                tally.add(tally.sum_of(wide, tensor.shape, is_alone=len(watch.tensors) == 1))

    if watch.tensors:
        add_sums(graph)
    return tally.finished()


def _pass_an_overflow_on(patch: Patch, node: Node) -> None:
    """Writes the node so that an input that is not finite comes out as it went in."""
    x = node.inputs[0]
    dtype = patch.graph.tensor(x).dtype
    patch.nodes.append(node.rewired(outputs=[saturated := patch.tensor(dtype)]))
    is_finite = patch.op("Less", patch.op("Abs", x), np.array(np.inf, dtype), dtype="bool")
    patch.op("Where", is_finite, saturated, x, into=node.outputs[0])
