"""Finds the activation after a layer, however it is spelled, and repeats it on another tensor."""

from collections.abc import Sequence

from trtsub.ir.index import Node
from trtsub.passes.tuning.editor import Editor

_ELEMENTWISE = """Add Clip Div Elu Erf Gelu HardSigmoid HardSwish LeakyRelu Max Min Mish Mul Pow
    Relu Sigmoid Softplus Sub Swish Tanh"""


def activation_after(editor: Editor, name: str) -> tuple[list[Node], str]:
    """The nodes that map each value of the tensor by itself, and their one result.

    With no such nodes, or if something else reads what lies between, that is the tensor itself.
    """
    graph, nodes, inside = editor.graph, list[Node](), [name]
    for tensor in inside:
        for node in graph.readers(tensor):
            others = (each for each in node.reads if each not in inside)
            is_alone = all(editor.graph.scalar(each) is not None for each in others)
            if node.qualified_op in _ELEMENTWISE.split() and is_alone and node not in nodes:
                nodes.append(node)
                inside.append(node.outputs[0])
    is_closed = all(
        each not in graph.outputs and all(reader in nodes for reader in graph.readers(each))
        for each in inside[:-1]
    )
    is_alike = editor.is_shaped_like(name, inside[-1])
    return (nodes, inside[-1]) if is_closed and is_alike else ([], name)


def repeated_on(editor: Editor, nodes: Sequence[Node], old: str, new: str) -> str:
    """What `activation_after` found for the tensor `old`, computed for `new`."""
    names = {old: new}
    for node in nodes:
        inputs = (names.get(each, each) for each in node.inputs)
        patch = editor.instead_of(node, opset=node.opset)
        new = names[node.outputs[0]] = patch.op(node.op, *inputs, **node.attrs)
    return new
