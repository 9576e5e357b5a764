import onnx

from trtsub.converters.respelling import Respelling
from trtsub.ir.index import Graph, Node

# For an op: the first of the outputs that can go, without a change to those before it.
_FIRST_EXTRA = {"Attention": 3, "Dropout": 1, "LayerNormalization": 1, "MaxPool": 1}


class UnreadOutputs(Respelling):
    """Backends and converters refuse some optional outputs, even if nothing reads them."""

    ops = tuple(_FIRST_EXTRA)

    def respell(self, node: Node, graph: Graph, fragment: onnx.GraphProto) -> bool:
        outputs = fragment.node[0].output
        while len(outputs) > _FIRST_EXTRA[node.op] and not _is_read(outputs[-1], graph):
            outputs.pop()
        while not outputs[-1]:
            outputs.pop()
        return len(outputs) < len(node.outputs)


def _is_read(name: str, graph: Graph) -> bool:
    return name in graph.outputs or bool(graph.readers(name))
