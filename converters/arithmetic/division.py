"""Exact integer division for OpenVINO, which divides in float32 but multiplies and adds exactly."""

import numpy as np
import onnx_graphsurgeon as gs

from trtsub.converters.base import Converter
from trtsub.converters.surgery import Decline, Results, Rewrite

# It outweighs float32's roundings, so that no estimate is too large and no product overflows.
_UNDER_ONE = np.float32(1 - 2**-21)


class ExactDivision(Converter):
    """Div and Mod of integers, exact within 32 bits. OpenVINO divides them as floats."""

    ops = "Div", "Mod"
    last_resort = True

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        x, divisor = node.inputs
        if x.dtype not in (np.int32, np.int64):
            raise Decline("it covers int32 and int64")
        for each in node.inputs:
            if (
                isinstance(each, gs.Constant)
                and (each.values.astype(np.int32) != each.values).any()
            ):
                raise Decline(f"'{each.name}' needs more than 32 bits")
        quotient = _truncated_quotient(graph, x, divisor)
        if node.op == "Div":
            return quotient
        rest = _rest(graph, x, quotient, divisor)
        if node.attrs.get("fmod"):
            return rest
        wraps = graph.cast(_differ_in_sign(graph, rest, divisor), x.dtype)
        return graph.op("Add", rest, graph.op("Mul", wraps, divisor))


def _truncated_quotient(graph: Rewrite, x: gs.Tensor, divisor: gs.Tensor) -> gs.Tensor:
    """An estimate, then an estimate of what that left over, and then at most 1 is missing."""

    def ratio(dividend: gs.Tensor) -> gs.Tensor:
        return graph.op("Div", *(graph.cast(each, np.float32) for each in (dividend, divisor)))

    def whole(real: gs.Tensor) -> gs.Tensor:
        return graph.cast(graph.cast(real, np.int32), x.dtype)

    first = whole(graph.op("Mul", ratio(x), _UNDER_ONE))
    rest = _rest(graph, x, first, divisor)
    second = whole(graph.op("Mul", ratio(rest), _UNDER_ONE))
    step = whole(graph.op("Sign", ratio(x)))
    further = graph.op("Add", second, step)
    overshoots = graph.cast(
        _differ_in_sign(graph, _rest(graph, rest, further, divisor), x), x.dtype
    )
    return graph.op("Add", first, _rest(graph, further, overshoots, step))


def _rest(graph: Rewrite, total: gs.Tensor, count: gs.Tensor, each: gs.Tensor) -> gs.Tensor:
    return graph.op("Sub", total, graph.op("Mul", count, each))


def _differ_in_sign(graph: Rewrite, one: gs.Tensor, other: gs.Tensor) -> gs.Tensor:
    product = graph.op("Mul", graph.cast(one, np.float32), graph.cast(other, np.float32))
    return graph.op("Less", product, np.float32(0))
