"""Makes one op of a layer normalization that an old opset had to spell out.

The op keeps its statistics in fp32 by itself. Spelled out, it takes its result along to fp32, and
with that every shortcut of the model.
"""

from trtsub.ir.index import Node
from trtsub.passes.tuning.editor import Editor

_STEPS = "Pow", "ReduceMean", "Add", "Sqrt", "Div", "Mul", "Add"
_OPSET = 17


def whole_layer_norms(editor: Editor) -> None:
    """Makes one op of a spelled-out LayerNorm, so that the shortcuts around it stay in 16 bits."""
    graph = editor.graph
    for node in graph.nodes:
        mean = node.qualified_op == "Sub" and graph.producer(node.inputs[1], "ReduceMean")
        if not mean or mean.inputs[0] != node.inputs[0]:
            continue
        centred = node.outputs[0]
        steps = [each for each in graph.readers(centred) if each.qualified_op == _STEPS[0]][:1]
        for op in _STEPS[1:] if steps else ():
            steps += filter(None, [editor.only_reader(steps[-1].outputs[0], op)])
        if tuple(each.op for each in steps) != _STEPS:
            continue
        square, variance, padded, _, divided, scaled, shifted = steps
        epsilon, gamma, beta = (_constant_input(editor, each) for each in (padded, scaled, shifted))
        width = (editor.dims(centred) or (None,))[-1:]
        if (
            editor.graph.scalar(square.inputs[1]) == 2
            and editor.graph.scalar(epsilon) is not None
            and divided.inputs[0] == centred
            and graph.tensor(gamma).shape == graph.tensor(beta).shape == width
            and editor.dims(centred) == editor.dims(shifted.outputs[0])
            and all(_is_over_the_last_axis(editor, each) for each in (mean, variance))
            # The squares may be too large for fp16, but the op computes those in fp32.
            and not any(map(editor.is_pinned, (mean, node, divided, scaled, shifted)))
        ):
            editor.instead_of(mean, node, *steps, opset=_OPSET).op(
                "LayerNormalization",
                *(node.inputs[0], gamma, beta),
                into=shifted.outputs[0],
                epsilon=editor.graph.scalar(epsilon),
            )


def _constant_input(editor: Editor, node: Node) -> str:
    return next(filter(editor.graph.is_constant, node.inputs), "")


def _is_over_the_last_axis(editor: Editor, mean: Node) -> bool:
    given, rank = editor.graph.constant(mean.input(1)), len(editor.dims(mean.inputs[0]) or ())
    axes = mean.attrs.get("axes") if given is None else given.tolist()
    return axes in ([-1], [rank - 1]) and bool(mean.attrs.get("keepdims", 1))
