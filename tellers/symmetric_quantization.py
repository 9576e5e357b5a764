from trtsub.graph.index import Graph, Node
from trtsub.graph.op_facts import QUANTIZERS
from trtsub.tellers.base import Teller, Verdict


class SymmetricQuantizationTeller(Teller):
    """TensorRT's Q/DQ has no zero point. Its parser would read uint8 as int8, and only warn."""

    def tell(self, node: Node, graph: Graph) -> Verdict:
        if node.op not in QUANTIZERS:
            return Verdict.accept()
        quantized = node.inputs[0] if node.op == "DequantizeLinear" else node.outputs[0]
        dtype = graph.tensor(quantized).dtype
        if dtype.startswith("uint") or dtype == "int32":
            return Verdict.refuse(f"it quantizes to {dtype}; int8, int4 and float8 pass")
        zero_point = graph.constant(node.inputs[2]) if node.input(2) else None
        if node.input(2) and (zero_point is None or zero_point.astype(float).any()):
            return Verdict.refuse("its zero point is not a constant 0")
        scale = graph.constant(node.inputs[1])
        if scale is not None and not (scale.astype(float) > 0).all():
            return Verdict.refuse(f"its scale {scale.min()} is not positive")
        if scale is not None and scale.size > 1 and "axis" not in node.attrs:
            return Verdict.refuse("it leaves `axis` out, for which TensorRT has another default")
        return Verdict.accept()
