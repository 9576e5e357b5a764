"""Lets nodes that are safe in 16 bits run there, although their ops are not safe everywhere."""

from trtsub.ir.index import Width
from trtsub.passes.tuning.editor import Editor


def narrow_gelu(editor: Editor) -> None:
    """tanh(a * (x + b * x**3)) is right even where the cube overflows: it is 1 or -1 by then.

    With a cube in fp32, TensorRT does not fuse the activation into the product before it.
    """
    for node in editor.graph.nodes:
        if node.qualified_op != "Pow" or editor.graph.scalar(node.inputs[1]) != 3:
            continue
        steps = [node]
        for op in "Mul", "Add", "Mul", "Tanh":
            if step := editor.only_reader(steps[-1].outputs[0], op):
                steps.append(step)
        if len(steps) == 5 and node.inputs[0] in steps[2].inputs:
            factors = (
                editor.graph.scalar(name) or 0 for each in steps[1::2] for name in each.inputs
            )
            if sum(factor > 0.01 for factor in factors) == 2:
                for step in steps:
                    editor.ask(step, Width.NARROW)
