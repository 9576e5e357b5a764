"""What TensorRT refuses or misreads."""

from collections.abc import Callable
from dataclasses import dataclass

from trtsub.graph.index import Graph, Node
from trtsub.graph.op_facts import QUANTIZERS
from trtsub.tellers.base import Teller, Verdict


@dataclass(frozen=True)
class ParserTeller(Teller):
    backend: str
    supports: Callable[[str], bool]
    has_plugins: bool

    def tell(self, node: Node, graph: Graph) -> Verdict:
        # It ignores domains, and would read com.microsoft's Attention as ONNX's.
        is_custom = not node.substitute and not node.domain.startswith(("com.microsoft", "ai.onnx"))
        if is_custom and self.has_plugins if node.domain else self.supports(node.op):
            return Verdict.accept()
        reason = f"{self.backend} has no {node.qualified_op}"
        return Verdict.refuse(reason, "a converter could lower it")


class Uint8Teller(Teller):
    def tell(self, node: Node, graph: Graph) -> Verdict:
        dtypes = {graph.tensor(name).dtype for name in (*node.inputs, *node.outputs)}
        if "uint8" not in dtypes or (node.op == "Cast" and dtypes & {"float16", "float32"}):
            return Verdict.accept()
        return Verdict.refuse(
            "it works on uint8, which an engine takes only in a Cast to or from float32"
        )


class TuringTeller(Teller):
    """Spares a search for each product of the model."""

    def tell(self, node: Node, graph: Graph) -> Verdict:
        if node.op in ("Gemm", "MatMul") and graph.tensor(node.inputs[0]).dtype == "float32":
            return Verdict.refuse("tensorrt-rtx has no fp32 MatMul for sm75", "fp16 passes")
        return Verdict.accept()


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
