"""Other spellings of the nodes that TensorRT's parser refuses or misreads."""

import numpy as np
import onnx
from onnx import numpy_helper

from trtsub.converters.respelling import Respelling
from trtsub.graph.index import Graph, Node


class LoopCondition(Respelling):
    """TensorRT-RTX 1.7 cannot parse a Loop that omits its condition."""

    ops = ("Loop",)

    def respell(self, node: Node, graph: Graph, fragment: onnx.GraphProto) -> bool:
        if len(node.inputs) < 2 or node.inputs[1]:
            return False
        name = fragment.node[0].input[1] = graph.names.derived(node.name, "condition")
        fragment.initializer.append(numpy_helper.from_array(np.array(True), name))
        return True
