"""Parses a model, and computes its network on demand, with its loops and conditionals."""

import itertools
from collections import defaultdict
from functools import cache

import numpy as np
import tensorrt_rtx as trt

from tests.network import arithmetic, movement, windows
from tests.network.layers import (
    Undefined,
    Untranslated,
    inputs_of,
    outputs_of,
    specialize,
    type_of,
    widened,
)

_LAYERS = arithmetic.LAYERS | movement.LAYERS | windows.LAYERS
_BOUNDARIES = ("RECURRENCE", "ITERATOR", "CONDITIONAL_INPUT")


@cache
def _logger():
    """It must outlive every builder."""
    return trt.Logger(trt.Logger.INTERNAL_ERROR)


class Network:
    """Values live in a list of scopes: the request's, then one for each loop that is under way."""

    def __init__(self, source_path):
        self._builder = trt.Builder(_logger())
        strongly_typed = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        self._network = self._builder.create_network(strongly_typed)
        # The parser owns the weights.
        self._parser = trt.OnnxParser(self._network, _logger())
        if not self._parser.parse(source_path.read_bytes(), str(source_path)):
            raise ValueError(f"The parser refuses it: {self._parser.get_error(0).desc()}")
        self._kinds = {layer: specialize(layer) for layer in self._network}
        self._makers = {tensor: layer for layer in self._kinds for tensor in outputs_of(layer)}
        self._parts = defaultdict(list)
        for layer, kind in self._kinds.items():
            owner = getattr(layer, "loop", None) or getattr(layer, "conditional", None)
            self._parts[owner, kind].append(layer)

    def run(self, feed):
        network = self._network
        inputs = map(network.get_input, range(network.num_inputs))
        scopes = [{tensor: _fitted(tensor, feed[tensor.name]) for tensor in inputs}]
        with np.errstate(all="ignore"):
            results = {each.name: self._value(each, scopes).copy() for each in outputs_of(network)}
            for layer in self._parts[None, "ASSERTION"]:
                claim = layer.get_input(0)
                if self._is_reached(claim, scopes[0]) and not self._value(claim, scopes).all():
                    raise Undefined(f"an assertion fails: {layer.message}")
        return results

    def _is_reached(self, tensor, known):
        """False inside a loop, or a branch that was not taken."""
        if tensor is None or tensor in known:
            return True
        layer = self._makers[tensor]
        sources = (self._is_reached(each, known) for each in inputs_of(layer))
        return self._kinds[layer] not in _BOUNDARIES and all(sources)

    def _value(self, wanted, scopes):
        # A model is deeper than Python's stack.
        pending = [wanted]
        while pending:
            if _depth(pending[-1], scopes) is None:
                pending += self._advance(self._makers[pending[-1]], scopes)
            else:
                pending.pop()
        return scopes[_depth(wanted, scopes)][wanted]

    def _advance(self, layer, scopes):
        """Runs the layer, or returns the tensors that it waits for."""
        kind, sources = self._kinds[layer], inputs_of(layer)
        if kind == "LOOP_OUTPUT":
            self._loop(layer.loop, scopes)
            return []
        if kind == "CONDITIONAL_OUTPUT":
            condition = self._parts[layer.conditional, "CONDITION"][0].get_input(0)
            taken = sources[0 if self._value(condition, scopes) else 1]
            scopes[-1][layer.get_output(0)] = self._value(taken, scopes)
            return []
        if kind not in _LAYERS:
            raise Untranslated(f"a layer of type {kind}")
        depths = {each: _depth(each, scopes) for each in sources if each is not None}
        if missing := [each for each, depth in depths.items() if depth is None]:
            return missing
        values = [each and widened(scopes[depths[each]][each]) for each in sources]
        results = _LAYERS[kind](layer, *values)
        results = results if isinstance(results, tuple) else [results]
        # What does not depend on an iteration outlives it.
        scope = scopes[max(depths.values(), default=0)]
        for tensor, result in zip(outputs_of(layer), results, strict=True):
            scope[tensor] = _fitted(tensor, result)
        return []

    def _loop(self, loop, scopes):
        limits = {each.kind.name: each.get_input(0) for each in self._parts[loop, "TRIP_LIMIT"]}
        count = self._value(limits["COUNT"], scopes).item() if "COUNT" in limits else np.inf
        recurrences, outputs = self._parts[loop, "RECURRENCE"], self._parts[loop, "LOOP_OUTPUT"]
        state = {each.get_output(0): self._value(each.get_input(0), scopes) for each in recurrences}
        histories = {each: [] for each in outputs if each.kind.name != "LAST_VALUE"}
        for turn in itertools.count():
            inner = [*scopes, state]
            if turn >= count:
                break
            for each in self._parts[loop, "ITERATOR"]:
                rows = np.moveaxis(self._value(each.get_input(0), scopes), each.axis, 0)
                at = count - 1 - turn if each.reverse else turn
                state[each.get_output(0)] = rows[at] if at < len(rows) else np.zeros_like(rows[0])
            if "WHILE" in limits and not self._value(limits["WHILE"], inner):
                break
            for each, history in histories.items():
                history.append(self._value(each.get_input(0), inner))
            state = {
                each.get_output(0): self._value(each.get_input(1), inner) for each in recurrences
            }
        for each in outputs:
            if each in histories:
                result = _stacked(each, histories[each], self._value(each.get_input(1), scopes))
            else:
                result = self._value(each.get_input(0), inner)
            scopes[-1][each.get_output(0)] = _fitted(each.get_output(0), result)


def _depth(tensor, scopes):
    return next((n for n in reversed(range(len(scopes))) if tensor in scopes[n]), None)


def _stacked(layer, history, length):
    if len(history) != length:
        raise Undefined(f"a loop of {len(history)} turns fills an output of length {length}")
    if not history:
        return np.zeros([max(size, 0) for size in layer.get_output(0).shape])
    return np.stack(history[:: -1 if layer.kind.name == "REVERSE" else 1], layer.axis)


def _fitted(tensor, value):
    """In the tensor's type. TensorRT's own shape inference checks this package's."""
    value, declared = np.asarray(value).astype(type_of(tensor), copy=False), tuple(tensor.shape)
    sizes = zip(declared, value.shape, strict=False)
    fits = len(declared) == value.ndim and all(wanted in (-1, got) for wanted, got in sizes)
    assert fits, f"'{tensor.name}' has the shape {value.shape}, and TensorRT infers {declared}"
    return value
