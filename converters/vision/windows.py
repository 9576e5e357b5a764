"""Plain spellings of the windows that backends place otherwise than ONNX Runtime."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx_graphsurgeon as gs

from trtsub.converters.base import Converter
from trtsub.converters.surgery import Decline, Results, Rewrite
from trtsub.ir.index import Graph, Node


class CeilPool(Converter):
    """ceil_mode as pads at the end, short enough that each window starts in the input."""

    ops = "AveragePool", "LpPool", "MaxPool"

    def claim(self, node: Node, graph: Graph) -> Sequence[Node] | None:
        attrs = node.attrs
        is_plain = (
            attrs.get("auto_pad", "NOTSET") in ("NOTSET", "VALID")
            and max(attrs.get("dilations", [1])) == 1
        )
        if node.domain or not attrs.get("ceil_mode") or not is_plain:
            return None
        pads, reach = _pads_and_reach(attrs)
        may_overshoot = any(n >= size for n, size in zip(reach, attrs["kernel_shape"], strict=True))
        counts_pads = node.op == "LpPool" or (attrs.get("count_include_pad") and any(pads))
        return () if may_overshoot or counts_pads else None

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        graph.opset, x, attrs = max(graph.source_opset, 11), node.inputs[0], dict(node.attrs)
        pads, reach = _pads_and_reach(attrs)
        begin, end = pads[: len(reach)], pads[len(reach) :]
        wider = [min(n, size - 1) for n, size in zip(reach, attrs["kernel_shape"], strict=True)]
        if attrs.pop("count_include_pad", 0):
            # The model's own pads count, and those that ceil_mode adds do not.
            x = graph.op("Pad", x, [0, 0, *begin, 0, 0, *end])
            begin, wider = [0] * len(begin), [b - a for a, b in zip(end, wider, strict=True)]
        attrs |= {"ceil_mode": 0, "auto_pad": "NOTSET", "pads": [*begin, *wider]}
        return graph.node(node.op, x, outputs=len(node.outputs), **attrs)


def _pads_and_reach(attrs: Mapping[str, Any]) -> tuple[list[int], list[int]]:
    """For each axis: the pads, and how far past the input the last window may reach."""
    spatial = len(attrs["kernel_shape"])
    pads, strides = attrs.get("pads", [0] * 2 * spatial), attrs.get("strides", [1] * spatial)
    return pads, [pad + stride - 1 for pad, stride in zip(pads[spatial:], strides, strict=True)]


class ExplicitPads(Converter):
    """Spells out the pads of a ConvTranspose, which backends work out in their own ways."""

    ops = ("ConvTranspose",)

    def claim(self, node: Node, graph: Graph) -> Sequence[Node] | None:
        is_implied = "output_shape" in node.attrs or "SAME" in node.attrs.get("auto_pad", "")
        return () if is_implied and not node.domain else None

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        (x, weight, *_), attrs = node.inputs, dict(node.attrs)
        spatial, mode = graph.rank(weight) - 2, attrs.pop("auto_pad", "")
        wanted, totals = attrs.pop("output_shape", [])[-spatial:], []
        for n in range(spatial):
            stride, dilation = (
                attrs.get(key, [1] * spatial)[n] for key in ("strides", "dilations")
            )
            total = (graph.fixed(weight, n + 2) - 1) * dilation + 1 - stride
            total += attrs.get("output_padding", [0] * spatial)[n]
            totals.append(total + graph.fixed(x, n + 2) * stride - wanted[n] if wanted else total)
        if min(totals) < 0:
            raise Decline("it does not cover an output that is larger than the windows reach")
        begin = [(total + (mode != "SAME_UPPER")) // 2 for total in totals]
        end = [total - first for total, first in zip(totals, begin, strict=True)]
        attrs["pads"] = [*begin, *end]
        return graph.op(node.op, *node.inputs, **attrs)


class AdaptiveRoiAlign(Converter):
    """Left out, sampling_ratio is 1 to OpenVINO and to TensorRT 10.1, and 0 to ONNX."""

    ops = ("RoiAlign",)

    def claim(self, node: Node, graph: Graph) -> Sequence[Node] | None:
        return None if node.attrs.get("sampling_ratio") else ()

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        graph.opset = max(graph.source_opset, 11)
        y = graph.op(node.op, *node.inputs, **node.attrs | {"sampling_ratio": 0})
        # A region with no area gets no sample, and OpenVINO then divides 0 by 0.
        return graph.op("Where", graph.op("IsNaN", y), node.inputs[0].dtype.type(0), y)
