"""Finds the nodes and the loops in which float32 may overflow, and has them watched."""

import math
from collections.abc import Callable

from trtsub.analysis.growth import is_a_power
from trtsub.analysis.non_finite import is_a_scaling
from trtsub.ir.index import Graph, Node
from trtsub.ir.op_facts import ELEMENTWISE
from trtsub.passes.runtime_guards.masked_rows import is_a_mask
from trtsub.passes.runtime_guards.watchlist import Watchlist
from trtsub.values import HUGE, NonFinite

_TOO_LARGE = NonFinite.INFINITY | NonFinite.HUGE
# What a loop carries may be a sum over a thousand iterations, and still not count as growing.
_CARRIED, _GROWING = HUGE * 2**5, 1.001


def follow_growth(node: Node, graph: Graph, found: Watchlist, is_in_a_loop: bool) -> None:
    """For a node without bodies."""
    for name in found.growth.too_large_inputs(node, graph):
        found.suspect(name, _TOO_LARGE, graph, limit=HUGE)
    if not found.growth.add(node, graph, is_in_a_loop):
        return
    found.overflowed.add(result := node.writes[0])
    if node.op == "Add" and all(is_a_mask(name, graph, found) for name in node.inputs):
        # Two masks of the lowest number give -inf, which is as harmless as one on purpose.
        if not found.infinite.isdisjoint(node.inputs):
            found.suspect(result, NonFinite.PLUS_INFINITY, graph)
        found.infinite.add(result)
        return
    # In a sum of products, infinities of both signs may meet.
    kinds = _TOO_LARGE if node.op in ELEMENTWISE else _TOO_LARGE | NonFinite.NAN
    # More layers and factors tend to follow, and the lower limit leaves room for them.
    is_a_product = is_a_power(node, graph) or is_a_scaling(node, graph)
    found.suspect(result, kinds, graph, HUGE**2 if is_a_product else HUGE)


def follow_a_loop(
    loop: Node, graph: Graph, found: Watchlist, follow_the_body: Callable[[Graph], None]
) -> None:
    """If the body gives back no more than it gets, no count of iterations overflows."""
    growth, body, is_a_scan = found.growth, graph.body(loop.bodies["body"]), loop.op != "Loop"
    # A Loop's body takes its counter and its condition first, and gives its condition first.
    inputs = loop.bodies["body"].inputs[0 if is_a_scan else 2 :]
    results = body.outputs[0 if is_a_scan else 1 :]
    count = len(inputs) - loop.attrs.get("num_scan_inputs", 0)
    pairs = zip(inputs[:count], results, strict=False)
    carried = {name: result for name, result in pairs if "float" in graph.tensor(name).dtype}
    growth.assume(body.inputs[0], 1, graph)
    for name, start in zip(inputs[::-1], loop.inputs[::-1], strict=False):
        found.take_over(name, [start], graph)
        if name in carried:
            growth.assume(name, max(growth.peak(start, graph), _CARRIED), graph)
    follow_the_body(body)
    growing = [
        result
        for name, result in carried.items()
        if growth.peak(result, graph) > growth.peak(name, graph) * _GROWING
    ]
    # A test in the body costs each iteration, so it comes after the loop if it can.
    is_watched_inside = found.losses.happen_in(body)
    for name in growing if is_watched_inside else ():
        found.suspect(name, _TOO_LARGE | NonFinite.NAN, graph, limit=HUGE)
    for name, result in zip(loop.outputs, results, strict=False):
        found.take_over(name, [result], graph)
        if growing and not is_watched_inside and "float" in graph.tensor(name).dtype:
            growth.assume(name, math.inf, graph)
            found.suspect(name, _TOO_LARGE | NonFinite.NAN, graph)
