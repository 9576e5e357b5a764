"""An engine's ONNX, made to round and overflow in fp16, which ONNX Runtime's CPU provider does not."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx


def rounding(source, at_random=False):
    """What to run for that file. `at_random` rounds otherwise than trtsub's simulation does."""
    if b"/float16" not in source.read_bytes():
        return source
    # Late, because each process of a test imports the stand-in, and some must not load these.
    from trtsub.backends.cpu import Cpu
    from trtsub.checks.reference.stored_graphs import typed_graph
    from trtsub.frontend.loading import load_model
    from trtsub.ir.cutting import cut
    from trtsub.ir.weights import Weights
    from trtsub.precision.half.rounding import with_explicit_rounding

    with tempfile.TemporaryDirectory() as holder:
        folder = Path(holder)
        data = load_model(source, Weights(folder)).SerializeToString()
        graph = _losing_nan(with_explicit_rounding(typed_graph(data, folder, Cpu())))
        model = cut(_dithered(graph) if at_random else graph)
        onnx.load_external_data_for_model(model, holder)
    # An input that the engine does not read is still bound.
    del model.graph.input[:]
    model.graph.input.extend(onnx.load(source, load_external_data=False).graph.input)
    return model


def _losing_nan(graph):
    """CUDA's fmaxf gives the other operand for a NaN, where ONNX Runtime's Relu keeps it."""
    from trtsub.ir.patch import Patch

    patch = Patch(graph, 13, ("losing nan",))
    for node in graph.nodes:
        if node.op == "Relu" and graph.tensor(x := node.inputs[0]).dtype == "float32":
            is_nan = patch.op("IsNaN", x, dtype="bool")
            node = node.rewired([patch.op("Where", is_nan, np.float32(0), x, dtype="float32")])
        patch.nodes.append(node)
    return replace(graph, nodes=tuple(patch.nodes))


def _dithered(graph):
    """Before each rounding, a value moves by up to half a step, as its own low bits say."""
    from trtsub.ir.patch import Patch

    patch = Patch(graph, 13, ("at random",))
    low, high, fast, step, one = map(patch.constant, np.float32([-1e5, 1e5, 1e4, 2**-12, 1]))
    for node in graph.nodes:
        types = [graph.tensor(name).dtype for name in (*node.inputs, *node.outputs)]
        if node.op == "Cast" and types == ["float32", "float16"]:
            angle = patch.op("Mul", patch.op("Clip", node.inputs[0], low, high), fast)
            factor = patch.op("Add", patch.op("Mul", patch.op("Sin", angle), step), one)
            node = node.rewired([patch.op("Mul", node.inputs[0], factor)])
        patch.nodes.append(node)
    return replace(graph, nodes=tuple(patch.nodes))
