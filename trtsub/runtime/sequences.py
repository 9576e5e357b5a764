"""Steps that carry some outputs to the inputs of the next, without leaving the device."""

import math
import re
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from trtsub.bundle.manifest import Manifest, TensorEntry
from trtsub.errors import OptionError, RequestError, listing, suggestion
from trtsub.values import Value

_MOST_RESERVED = 1 << 20
# TensorRT may ask for a little more than an output holds.
_MARGIN = 256
# For each carried output, two places: a step reads one, and writes the other.
Stores = tuple[dict[str, Any], dict[str, Any]]
# Takes the names, the feed, the state, the places and `device_outputs`.
_RunStep = Callable[..., tuple[list[Any], dict[str, Any]]]


def carried_pairs(carry: Mapping[str, str], manifest: Manifest) -> dict[str, str]:
    """The input of each carried output. What a `*` matches in one is put into the other."""
    if not carry or not isinstance(carry, Mapping):
        raise OptionError('sequence maps outputs to inputs, as in {"present.*": "past.*"}.')
    inputs, outputs = ({p.name: p for p in ports} for ports in (manifest.inputs, manifest.outputs))
    pairs: dict[str, str] = {}
    for source, target in ((str(a), str(b)) for a, b in carry.items()):
        if source in outputs:
            found = {source: target}
        else:
            if source.count("*") != target.count("*"):
                raise OptionError(f"'{source}' and '{target}' need the same number of *.")
            pattern = re.compile("(.*)".join(map(re.escape, source.split("*"))), re.DOTALL)
            matches = filter(None, map(pattern.fullmatch, outputs))
            found = {match[0]: _filled(target, match.groups()) for match in matches}
        if not found:
            raise OptionError(
                f"'{source}' matches no output.{suggestion(source, outputs)} "
                f"The outputs are: {listing(outputs)}."
            )
        pairs = found | pairs
    for source, target in pairs.items():
        about = f"Output '{source}' is to be carried to '{target}'"
        if target not in inputs:
            raise OptionError(f"{about}, which is no input. The inputs are: {listing(inputs)}.")
        if inputs[target].dtype != outputs[source].dtype:
            types = f"{outputs[source].dtype} and {inputs[target].dtype}"
            raise OptionError(f"{about}, but their types are {types}.")
        if list(pairs.values()).count(target) > 1:
            raise OptionError(f"{about}, and so is another.")
    return pairs


def first_size(tensor: TensorEntry) -> int:
    """Room for the largest that it can be, within reason, so that it seldom has to move."""
    largest = math.prod(tensor.shape[2]) * np.dtype(tensor.dtype).itemsize if tensor.shape else 0
    return min(largest + _MARGIN, _MOST_RESERVED)


def _filled(glob: str, matched: Sequence[str]) -> str:
    parts = iter(matched)
    return re.sub(r"\*", lambda _: next(parts), glob)


class Steps:
    """Made by `Session.sequence`. Any thread may take the next step."""

    def __init__(
        self, step: _RunStep, pairs: Mapping[str, str], stores: Stores, spare: list[Stores]
    ) -> None:
        self._step, self._pairs, self._stores = step, pairs, stores
        self._state: dict[str, Any] = {}
        self._turn = threading.Lock()
        # Freeing device memory waits for the whole GPU, so the next sequence gets it.
        self._release = weakref.finalize(self, spare.append, stores)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Value],
        *,
        device_outputs: bool | Sequence[str] = False,
    ) -> list[Any]:
        """As `Session.run`. The feed wins over the state. A step that fails changes nothing."""
        with self._turn:
            if not self._release.alive:
                raise RequestError("The sequence is closed.")
            written, read = self._stores
            outputs, kept = self._step(
                output_names, input_feed, self._state, written, device_outputs
            )
            state = {self._pairs[name]: value for name, value in kept.items()}
            self._state, self._stores = state, (read, written)
            return outputs

    def close(self) -> None:
        with self._turn:
            self._state = {}
            self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
