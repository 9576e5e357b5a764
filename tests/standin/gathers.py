"""TensorRT's Gather answers for an index that is out of range, where ONNX Runtime's raises."""

import onnx
from onnx.helper import make_node


def with_lenient_gathers(model):
    """`model` is a path or a serialized model. Such an index wraps around, to a wrong row."""
    proto = onnx.load_from_string(model) if isinstance(model, bytes) else onnx.load(model)
    nodes = []
    for node in proto.graph.node:
        if node.op_type == "Gather":
            shape, axis, length, wide, index = (f"{node.output[0]}/lenient{n}" for n in range(5))
            nodes += [
                make_node("Shape", node.input[:1], [shape]),
                make_node("Constant", [], [axis], value_int=sum(e.i for e in node.attribute)),
                make_node("Gather", [shape, axis], [length]),
                make_node("Cast", node.input[1:], [wide], to=onnx.TensorProto.INT64),
                make_node("Mod", [wide, length], [index]),
            ]
            node.input[1] = index
        nodes.append(node)
    del proto.graph.node[:]
    proto.graph.node.extend(nodes)
    return proto.SerializeToString()
