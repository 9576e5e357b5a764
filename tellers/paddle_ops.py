"""The ops that PaddlePaddle gave to TensorRT 6, in ONNX terms."""

from dataclasses import dataclass

from trtsub.graph.index import Graph, Node
from trtsub.graph.op_facts import QUANTIZERS
from trtsub.tellers.fully_connected import is_fully_connected

_POOLS = "AveragePool GlobalAveragePool GlobalMaxPool MaxPool"
_WITH_SCALES = frozenset(
    f"{_POOLS} Add BatchNormalization Concat Conv ConvTranspose LeakyRelu Mul Relu Softmax".split()
)
_FLOAT_ONLY = (
    "Dropout Gelu Gemm HardSwish InstanceNormalization LayerNormalization MatMul PRelu Pad "
    "Sigmoid Split Swish Tanh com.microsoft::Gelu"
)
# The first TensorRT release that had each op.
_SINCE = {
    **dict.fromkeys([*_WITH_SCALES, *_FLOAT_ONLY.split()], 0),
    "HardSigmoid": 5,
    "Slice": 6,
    "com.microsoft::Attention": 6,
    "com.microsoft::EmbedLayerNormalization": 6,
    "com.microsoft::SkipLayerNormalization": 6,
}
_RELU6_SINCE = 5


@dataclass(frozen=True)
class PaddleOps:
    generation: int
    # Whether the model carries its own int8 scales, which shortens the list.
    with_scales: bool

    def __call__(self, node: Node, graph: Graph) -> bool:
        if node.op in QUANTIZERS:
            return True
        if node.qualified_op == "Clip":
            return self.generation >= _RELU6_SINCE and _is_relu6(node, graph)
        if node.qualified_op == "Flatten":
            return _only_feeds_fully_connected(node, graph)
        if self.with_scales:
            return node.qualified_op in _WITH_SCALES or is_fully_connected(node, graph)
        if node.qualified_op in _SINCE:
            return self.generation >= _SINCE[node.qualified_op]
        return _is_in_stack(node, graph) or _is_in_shuffle(node, graph)


def _is_relu6(node: Node, graph: Graph) -> bool:
    bounds = [node.attrs.get("min"), node.attrs.get("max")]
    if node.opset >= 11:
        bounds = [graph.tensor(node.input(position)).value for position in (1, 2)]
    return [None if bound is None else float(bound) for bound in bounds] == [0, 6]


def _only_feeds_fully_connected(node: Node, graph: Graph) -> bool:
    readers = graph.readers(node.outputs[0])
    return bool(readers) and all(
        _only_feeds_fully_connected(reader, graph)
        if reader.op in QUANTIZERS
        else is_fully_connected(reader, graph)
        for reader in readers
    )


def _is_in_stack(node: Node, graph: Graph) -> bool:
    readers = graph.readers(node.outputs[0]) if node.qualified_op == "Unsqueeze" else ()
    return bool(readers) and all(
        reader.op == "Concat" and all(graph.producer(name, "Unsqueeze") for name in reader.inputs)
        for reader in readers
    )


def _is_in_shuffle(node: Node, graph: Graph) -> bool:
    if node.qualified_op == "Reshape":
        neighbours = (graph.producer(node.inputs[0]), *graph.readers(node.outputs[0]))
        return any(n and n.op == "Transpose" and _is_in_shuffle(n, graph) for n in neighbours)
    return (
        node.qualified_op == "Transpose"
        and node.attrs.get("perm") == [0, 2, 1, 3, 4]
        and graph.producer(node.inputs[0], "Reshape") is not None
        and [reader.op for reader in graph.readers(node.outputs[0])] == ["Reshape"]
    )
