from collections.abc import Sequence

import numpy as np
import onnx_graphsurgeon as gs

from trtsub.converters.base import Converter
from trtsub.converters.surgery import Results, Rewrite
from trtsub.ir.index import Graph, Node


class BatchStatistics(Converter):
    """BatchNormalization in training mode, as two means over the batch."""

    ops = ("BatchNormalization",)

    def claim(self, node: Node, graph: Graph) -> Sequence[Node] | None:
        # Before opset 14, more outputs are what asks for training.
        is_training = node.attrs.get("training_mode") or len(node.outputs) > 1
        is_covered = node.attrs.get("spatial", 1) and not any(map(graph.is_read, node.outputs[3:]))
        is_narrow = graph.tensor(node.inputs[0]).dtype != "float64"
        return () if is_training and is_covered and is_narrow else None

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        (x, gain, shift, *running), op = node.inputs, graph.op
        axes, momentum = [0, *range(2, graph.rank(x))], node.attrs.get("momentum", 0.9)

        def by_channel(vector: gs.Tensor) -> gs.Tensor:
            return op("Unsqueeze", graph.cast(vector, np.float32), axes)

        def updated(old: gs.Tensor, new: gs.Tensor) -> gs.Tensor:
            flat, number = graph.cast(op("Reshape", new, [-1]), old.dtype), old.dtype.type
            return op(
                "Add", op("Mul", old, number(momentum)), op("Mul", flat, number(1 - momentum))
            )

        # Squares overflow 16 bits.
        with graph.in_fp32():
            wide = graph.cast(x, np.float32)
            mean = op("ReduceMean", wide, axes=axes)
            centred = op("Sub", wide, mean)
            variance = op("ReduceMean", op("Mul", centred, centred), axes=axes)
            spread = op("Sqrt", op("Add", variance, np.float32(node.attrs.get("epsilon", 1e-5))))
            scaled = op("Mul", centred, op("Div", by_channel(gain), spread))
            y = op("Add", scaled, by_channel(shift))
        return graph.cast(y, x.dtype), *map(updated, running, (mean, variance))
