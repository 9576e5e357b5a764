"""An engine's ONNX, computed with other roundings than those of trtsub's simulation."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx


def rounding_at_random(source):
    """Before each rounding to fp16, a value moves by up to half a step, as its own low bits say."""
    # Late, because each process of a test imports the stand-in, and some must not load these.
    from trtsub.backends.cpu import Cpu
    from trtsub.checks.simulation import typed_graph
    from trtsub.graph.cutting import cut
    from trtsub.graph.patch import Patch
    from trtsub.precision.rounding import with_explicit_rounding

    with tempfile.TemporaryDirectory() as folder:
        graph = with_explicit_rounding(typed_graph(source.read_bytes(), Path(folder), Cpu()))
        patch = Patch(graph, 13, ("at random",))
        low, high, fast, step, one = map(patch.constant, np.float32([-1e5, 1e5, 1e7, 2**-12, 1]))
        for node in graph.nodes:
            types = [graph.tensor(name).dtype for name in (*node.inputs, *node.outputs)]
            if node.op == "Cast" and types == ["float32", "float16"]:
                angle = patch.op("Mul", patch.op("Clip", node.inputs[0], low, high), fast)
                factor = patch.op("Add", patch.op("Mul", patch.op("Sin", angle), step), one)
                node = node.rewired([patch.op("Mul", node.inputs[0], factor)])
            patch.nodes.append(node)
        model = cut(replace(graph, nodes=tuple(patch.nodes)))
        onnx.load_external_data_for_model(model, folder)
    return model
