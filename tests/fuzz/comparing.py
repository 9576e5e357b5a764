"""Whether two answers differ, and whether rounding alone could make them."""

import numpy as np
from onnx import helper, numpy_helper

from tests.fuzz.case import answers, assembled, traced

TOLERANCE, FLOOR = 1e-3, 1e-5
NUDGE = 2e-6
STEPS = {"Floor", "Ceil", "Round", "Sign", "Cast", "QuantizeLinear", "ArgMax", "ArgMin", "TopK"}
STEPS |= {"Greater", "Less", "GreaterOrEqual", "LessOrEqual"}


def difference(got, wanted):
    """In words, or None."""
    if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
        return f"is {got.dtype}{list(got.shape)}, not {wanted.dtype}{list(wanted.shape)}"
    if wanted.dtype.kind != "f":
        unequal = np.count_nonzero(got != wanted)
        return f"differs in {unequal} of {wanted.size}" if unequal else None
    error, norm = np.linalg.norm(got.astype(float) - wanted), np.linalg.norm(wanted)
    close = error <= TOLERANCE * norm + FLOOR * wanted.size**0.5
    return None if close else f"is off by {error:.3g} in a norm of {norm:.3g}"


def unsteady(model, feed):
    """The outputs whose reference changes when the inputs, or those of a step, move by rounding.

    Moving the inputs alone would miss a step that follows a saturated op or a sum to one.
    """
    random = np.random.default_rng(0)
    feeds = [{name: _jittered(random, array) for name, array in feed.items()} for _ in range(4)]
    wanted, *others = answers(model, [feed, *feeds])
    tensors = traced(model, [feed])
    # One step at a time, since two nudges could cancel.
    for node in model.graph.node:
        if node.op_type in STEPS and (source := tensors[node.input[0]][0]).dtype.kind == "f":
            for sign in (1, -1):
                others += answers(_nudged(model, node, source, sign), [feed])
    return {
        info.name
        for other in others
        for info, got, right in zip(model.graph.output, other, wanted, strict=True)
        if difference(got, right)
    }


def _jittered(random, array):
    if array.dtype.kind != "f":
        return array
    return np.asarray(array * (1 + random.uniform(-NUDGE, NUDGE, array.shape)), array.dtype)


def _nudged(model, step, source, sign):
    shift = np.full(source.shape, sign * NUDGE * (1 + np.abs(source).max()))
    if step.op_type in ("ArgMax", "ArgMin", "TopK"):
        shift *= np.arange(shift.shape[-1])
    graph, place = model.graph, list(model.graph.node).index(step)
    nodes = list(graph.node)
    nodes.insert(place, helper.make_node("Add", [step.input[0], "nudge"], ["nudged"]))
    weights = [*graph.initializer, numpy_helper.from_array(shift.astype(np.float32), "nudge")]
    nudged = assembled(nodes, graph.input, graph.output, weights)
    nudged.graph.node[place + 1].input[0] = "nudged"
    return nudged
