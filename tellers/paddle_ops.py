"""The ops that PaddlePaddle gave to TensorRT 6, in ONNX terms."""

from dataclasses import dataclass

from trtsub.ir.index import Graph, Node
from trtsub.ir.op_facts import QUANTIZERS
from trtsub.tellers.matrix_products import is_fully_connected
from trtsub.tellers.neighbours import is_weight, source, users
from trtsub.tellers.paddle_spellings import reshapes_sized_by, spelled_op

_POOLS = "AveragePool GlobalAveragePool GlobalMaxPool MaxPool"
# The names in lower case are Paddle's own, for what ONNX has no one op for.
_WITH_SCALES = frozenset(
    f"{_POOLS} Add BatchNormalization Concat Conv ConvTranspose LeakyRelu Mul Relu Softmax "
    "fc relu6".split()
)
_FLOAT_ONLY = (
    "Dropout Gelu Gemm HardSwish InstanceNormalization LayerNormalization MatMul PRelu Pad "
    "Sigmoid Split Swish Tanh com.microsoft::Gelu shuffle_channel stack"
)
# The first TensorRT release that had each op.
_SINCE = {
    **dict.fromkeys([*_WITH_SCALES, *_FLOAT_ONLY.split()], 0),
    "HardSigmoid": 5,
    "relu6": 5,
    "Slice": 6,
    "com.microsoft::Attention": 6,
    "com.microsoft::EmbedLayerNormalization": 6,
    "com.microsoft::SkipLayerNormalization": 6,
}


@dataclass(frozen=True)
class PaddleOps:
    generation: int
    # Whether the model carries its own int8 scales, which shortens the list.
    with_scales: bool

    def __call__(self, node: Node, graph: Graph) -> bool:
        if node.op in QUANTIZERS or is_weight(graph, node.outputs[0]):
            return True
        if node.qualified_op == "Identity":
            # It goes where its neighbour goes, and so causes no cut.
            earlier = source(graph, node.inputs[0])
            return any(self(each, graph) for each in ([earlier] if earlier else users(graph, node)))
        if self._lists(node.qualified_op) or is_fully_connected(node, graph):
            return True
        if self._lists(spelled_op(node, graph)):
            return True
        targets = reshapes_sized_by(node, graph)
        return bool(targets) and all(self._lists(spelled_op(each, graph)) for each in targets)

    def _lists(self, op: str | None) -> bool:
        if op is None or op not in _SINCE or (self.with_scales and op not in _WITH_SCALES):
            return False
        return self.generation >= _SINCE[op]
