"""Tells TensorRT which type a product is to sum in. These rewrites run on the graph with its casts.

TensorRT-RTX 1.7 reads Cast16(MatMul(Cast32(a), Cast32(b))) as a product of 16-bit operands with
sums in fp32. That takes the same kernels and bytes as the plain product.
"""

from trtsub.analysis.work import MATRIX_OPS
from trtsub.ir.index import Graph, Node
from trtsub.ir.op_facts import COPY_FIRST_INPUT
from trtsub.ir.tensors import HALF_TYPES
from trtsub.passes.tuning.attention import attentions
from trtsub.passes.tuning.editor import Editor

# TensorRT looks through these, or folds them into the layer before, when it looks for that pattern.
_TRANSPARENT = COPY_FIRST_INPUT | {"Add", "BatchNormalization", "Div", "Mul", "Split", "Sub"}


def fp32_sums_in_attention(editor: Editor) -> None:
    """Fused attention sums in fp16 by default, which loses most on long sequences."""
    graph = editor.graph
    # Two attentions may share their scores.
    products: dict[Node, None] = {}
    for attention in attentions(graph):
        # With a Softmax in fp32, the scores are summed in fp32 already.
        has_narrow_softmax = graph.tensor(attention.softmax.inputs[0]).dtype == "float16"
        products |= dict.fromkeys(attention.products[0 if has_narrow_softmax else 1 :])
    for product in products:
        _sum_in_fp32(editor, product)


def fp32_sums_in_layers(editor: Editor) -> None:
    """A Conv has no such form, and the Casts would make TensorRT expand quantized weights."""
    for node in editor.graph.nodes:
        if editor.graph.is_constant(node.input(1)):
            _sum_in_fp32(editor, node)


def _sum_in_fp32(editor: Editor, product: Node) -> None:
    graph = editor.graph
    is_plain = not any(graph.producer(name, "DequantizeLinear") for name in product.inputs)
    is_fp16 = graph.tensor(product.outputs[0]).dtype == "float16"
    if product.qualified_op == "MatMul" and is_fp16 and is_plain:
        patch = editor.instead_of(product)
        wide = patch.op("MatMul", *(patch.cast(name, "float32") for name in product.inputs))
        patch.cast(wide, "float16", into=product.outputs[0])


def fp32_weights_kept(editor: Editor) -> None:
    """An fp32 layer between two Casts looks like that pattern too, so RTX rounds its weights.

    Any op in fp32 before the second Cast prevents it. A LeakyRelu with a slope of 1 changes no
    value, runs in the layer's own kernel, and is not optimized away as a Mul by 1 is.
    """
    graph = editor.graph
    for node in graph.nodes:
        is_narrowing = node.op == "Cast" and graph.tensor(node.outputs[0]).dtype in HALF_TYPES
        layer = _layer_before(graph, node.inputs[0]) if is_narrowing else None
        if layer and _has_one_narrow_operand(graph, layer):
            patch = editor.instead_of(node)
            same = patch.op("LeakyRelu", node.inputs[0], alpha=1.0)
            patch.op("Cast", same, into=node.outputs[0], **node.attrs)


def _layer_before(graph: Graph, name: str) -> Node | None:
    node = _source(graph, name)
    is_wide = graph.tensor(name).dtype == "float32"
    return node if node and is_wide and node.op in MATRIX_OPS else None


def _has_one_narrow_operand(graph: Graph, layer: Node) -> bool:
    """If both operands come from 16 bits, the pattern rounds nothing."""
    sources = (_source(graph, name) for name in layer.inputs[:2])
    casts = [each for each in sources if each and each.op == "Cast"]
    return sum(graph.tensor(each.inputs[0]).dtype in HALF_TYPES for each in casts) == 1


def _source(graph: Graph, name: str) -> Node | None:
    """The node that the tensor comes from, apart from moves and arithmetic with constants."""
    while (node := graph.producer(name)) and node.qualified_op in _TRANSPARENT:
        floats = (each for each in node.reads if "float" in graph.tensor(each).dtype)
        varying = [each for each in floats if not graph.is_constant(each)]
        if len(varying) != 1:
            break
        (name,) = varying
    return node
