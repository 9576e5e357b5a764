from collections.abc import Sequence

import numpy as np
import onnx_graphsurgeon as gs

from trtsub.converters.base import Converter
from trtsub.converters.quantization.nbits import unpacked
from trtsub.converters.surgery import Decline, Results, Rewrite, optional
from trtsub.ir.index import Graph, Node
from trtsub.values import Array


class GatherBlockQuantized(Converter):
    """A quantized embedding table. It is stored in int8, and only the rows read are scaled."""

    ops = ("com.microsoft::GatherBlockQuantized",)

    def claim(self, node: Node, graph: Graph) -> Sequence[Node] | None:
        """A table that is tied to the last product is that product's weight, in another shape."""
        reshape = graph.producer(node.inputs[0], "Reshape")
        return [reshape] if reshape and all(map(graph.is_constant, reshape.reads)) else ()

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        table, indices, scales = node.inputs[:3]
        if (reshape := graph.nodes[0]) is not node:
            shape = [graph.fixed(table, axis) for axis in range(graph.rank(table))]
            table = gs.Constant("table", reshape.inputs[0].values.reshape(shape))
        zero_points = optional(node.inputs, 3)
        stored = [each for each in (table, scales, zero_points) if each is not None]
        if not all(isinstance(each, gs.Constant) for each in stored):
            raise Decline("its table is not a constant")
        axes = node.attrs.get("gather_axis", 0) % 2, node.attrs.get("quantize_axis", 1) % 2
        if graph.rank(table) != 2 or axes != (0, 1) or "int" not in table.dtype.name:
            raise Decline("it covers the rows of an integer matrix, with blocks along each row")
        if (block := node.attrs.get("block_size", 128)) < 1:
            raise Decline(f"its block_size is {block}, and has to be positive")
        bits = node.attrs.get("bits", 4)
        steps = _signed(table.values, bits)
        blocks = np.arange(steps.shape[1]) // block
        # An index out of range gives zeros. A backend's Gather may give anything.
        indices, count = graph.cast(indices, np.int64), len(steps)
        within = graph.op("Clip", indices, -count, count - 1)
        is_valid = graph.op("Unsqueeze", graph.op("Equal", within, indices), [-1])

        def rows(values: Array) -> gs.Tensor:
            # TensorRT lets nothing else read an int8 constant.
            real = graph.op("DequantizeLinear", values, np.float32(1), np.int8(0))
            return graph.cast(graph.op("Gather", real, within), scales.dtype)

        y = rows(steps)
        if zero_points is not None:
            zeros = rows(_signed(zero_points.values, bits))
            y = graph.op("Sub", y, graph.op("Gather", zeros, blocks, axis=-1))
        factors = graph.op(
            "Where", is_valid, graph.op("Gather", scales, within), scales.dtype.type(0)
        )
        return graph.op("Mul", y, graph.op("Gather", factors, blocks, axis=-1))


def _signed(stored: Array, bits: int) -> Array:
    """The table's values as int8, with the default zero point subtracted."""
    return (
        unpacked(stored, len(stored), bits) if stored.dtype == np.uint8 else stored.astype(np.int8)
    )
