"""What TensorRT refuses or misreads."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from trtsub.converters.vision.uneven_resize import is_uneven, misread_axes
from trtsub.ir.index import Graph, Node
from trtsub.ir.op_facts import DATA_SIZED, QUANTIZERS
from trtsub.tellers.base import Teller, Verdict
from trtsub.values import Array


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


class DataSizeTeller(Teller):
    """TensorRT-RTX 1.7 claims to support these, and then fails with an assertion."""

    def tell(self, node: Node, graph: Graph) -> Verdict:
        if node.qualified_op not in DATA_SIZED:
            return Verdict.accept()
        is_native = node.op in ("NonMaxSuppression", "NonZero")
        is_native &= not MisreadingTeller().tell(node, graph).reason
        return Verdict.refuse(
            f"tensorrt-rtx has no {node.op}, nor any op whose size depends on its data",
            "standard TensorRT has it" if is_native else "put it last, where it costs no cut",
        )


class Uint8Teller(Teller):
    def tell(self, node: Node, graph: Graph) -> Verdict:
        dtypes = {graph.tensor(name).dtype for name in (*node.inputs, *node.outputs)}
        if "uint8" not in dtypes or (node.op == "Cast" and dtypes & {"float16", "float32"}):
            return Verdict.accept()
        return Verdict.refuse(
            "it works on uint8, which an engine takes only in a Cast to or from float32"
        )


class TuringTeller(Teller):
    """Refuses fp32 products for compute capability 7.5 at once, which saves a search for each."""

    def tell(self, node: Node, graph: Graph) -> Verdict:
        if node.op in ("Gemm", "MatMul") and graph.tensor(node.inputs[0]).dtype == "float32":
            return Verdict.refuse("tensorrt-rtx has no fp32 MatMul for sm75", "fp16 passes")
        return Verdict.accept()


class SymmetricQuantizationTeller(Teller):
    """TensorRT's Q/DQ has no zero point. Its parser would read uint8 as int8, and only warn."""

    def __init__(self, takes_negative_scales: bool = False) -> None:
        """TensorRT-RTX does for blocks of int4, which onnxruntime-genai's models for it rely on."""
        self._takes_negative_scales = takes_negative_scales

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
        if self._takes_negative_scales and dtype == "int4" and node.attrs.get("block_size"):
            scale = None if scale is None else np.abs(scale)
        if scale is not None and not (scale.astype(float) > 0).all():
            return Verdict.refuse(f"its scale {scale.min()} is not positive")
        if scale is not None and scale.size > 1 and "axis" not in node.attrs:
            return Verdict.refuse("it leaves `axis` out, for which TensorRT has another default")
        return Verdict.accept()


def _without_axes(node: Node, graph: Graph) -> bool:
    return not node.attrs.get("axes") and (
        not node.input(1) or not graph.tensor(node.inputs[1]).size
    )


def _may_be(name: str, graph: Graph, test: Callable[[Array], Any]) -> bool:
    value = graph.constant(name)
    return value is None or bool(np.any(test(value)))


def _ends_early(loop: Node, graph: Graph) -> bool:
    body = loop.bodies["body"]
    source = graph.body(body).producer(body.outputs[0], "Identity")
    passes_on = source is not None and source.inputs[0] == body.inputs[1]
    conditions = [loop.input(1), "" if passes_on else body.outputs[0]]
    values = [graph.tensor(name).value for name in conditions if name]
    has_scans = len(loop.outputs) > len(loop.inputs[2:])
    return has_scans and bool(loop.input(0)) and not all(v is not None and v.all() for v in values)


def _has_crossed_bounds(clip: Node, graph: Graph) -> bool:
    low, high = (graph.constant(clip.input(n)) for n in (1, 2))
    return low is not None and high is not None and bool(low > high)


def _has_many_scores(suppression: Node, graph: Graph) -> bool:
    _, classes, boxes = graph.tensor(suppression.inputs[1]).shape or (None, None, None)
    return classes != 1 or boxes is None or boxes > 5000


_Test = Callable[[Node, Graph], Any]
# For some ops: when the parser takes them and builds something else, and what it does.
_MISREAD: list[tuple[str, _Test, str]] = [
    ("Attention", lambda n, g: n.input(6), "drops nonpad_kv_seqlen"),
    (
        "Attention",
        lambda n, g: max(n.attrs.get(f"{s}_window_size", -1) for s in ("left", "right")) >= 0,
        "drops its window",
    ),
    ("Clip", _has_crossed_bounds, "gives min where that is above max"),
    (
        "GlobalLpPool LpPool",
        lambda n, g: n.attrs.get("p", 2) % 2,
        "takes no absolute value for an odd p",
    ),
    ("GroupNormalization", lambda n, g: n.attrs["num_groups"] == 1, "takes one group for many"),
    ("GRU LSTM RNN", lambda n, g: n.attrs.get("layout"), "ignores its layout"),
    (
        "Loop",
        _ends_early,
        "stacks an iteration for each count, even if the condition ends it sooner",
    ),
    ("LSTM", lambda n, g: "clip" in n.attrs, "clips its cell too"),
    (
        "Mod",
        lambda n, g: (
            "float" in g.tensor(n.inputs[0]).dtype
            and _may_be(n.inputs[1], g, lambda divisor: np.abs(np.frexp(divisor)[0]) != 0.5)
        ),
        "rounds the quotient of floats, unless the divisor is a constant power of two",
    ),
    (
        "Pad",
        lambda n, g: n.attrs.get("mode") == "wrap" and _may_be(n.input(1), g, lambda p: p < 0),
        "wraps before it crops",
    ),
    (
        "ReduceL1 ReduceL2 ReduceLogSum ReduceSumSquare",
        lambda n, g: n.attrs.get("noop_with_empty_axes") and _without_axes(n, g),
        "does nothing at all without axes",
    ),
    (
        "Resize",
        lambda n, g: (
            n.opset < 11
            and n.attrs.get("mode", "nearest") == "nearest"
            and _may_be(n.inputs[1], g, lambda scales: scales < 1)
        ),
        "picks other pixels than ONNX Runtime to shrink, in opset 10",
    ),
    (
        "Resize Upsample",
        lambda n, g: misread_axes(n, g, is_uneven),
        "places pixels by the ratio of the sizes, and the size times the scale is not whole",
    ),
    ("SpaceToDepth", lambda n, g: n.attrs.get("mode") == "CRD", "ignores its mode"),
    (
        "Squeeze",
        lambda n, g: _without_axes(n, g) and (n.input(1) or g.tensor(n.outputs[0]).rank is None),
        "keeps an axis that is 1 on only some requests, unless it is named",
    ),
    (
        "ConvTranspose",
        lambda n, g: "output_shape" in n.attrs or "SAME" in n.attrs.get("auto_pad", ""),
        "places the pads that it works out otherwise",
    ),
    (
        "NonMaxSuppression",
        _has_many_scores,
        "sorts across classes, and keeps only the best 5,000 boxes",
    ),
]


class MisreadingTeller(Teller):
    def tell(self, node: Node, graph: Graph) -> Verdict:
        for ops, applies, what in _MISREAD:
            if node.qualified_op in ops.split() and applies(node, graph):
                return Verdict.refuse(f"TensorRT {what}")
        return Verdict.accept()
