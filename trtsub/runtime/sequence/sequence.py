"""Steps that carry some outputs to the inputs of the next, without leaving the device."""

import math
import re
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, Self

import numpy as np

from trtsub.bundle.manifest import Manifest, TensorEntry
from trtsub.errors import OptionError, RequestError, listing, suggestion
from trtsub.runtime.sequence.decoder_state import Decoding, shared
from trtsub.values import Feed, Value

_MOST_RESERVED = 1 << 20
# TensorRT may ask for a little more than an output holds.
_MARGIN = 256
# For each carried output, two buffers: a step reads one, and writes the other.
Stores = tuple[dict[str, Any], dict[str, Any]]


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
    """The bytes of the largest that it can be, within reason, so that it seldom has to move."""
    largest = math.prod(tensor.shape[2]) * np.dtype(tensor.dtype).itemsize if tensor.shape else 0
    return min(largest + _MARGIN, _MOST_RESERVED)


def _filled(glob: str, matched: Sequence[str]) -> str:
    parts = iter(matched)
    return re.sub(r"\*", lambda _: next(parts), glob)


class Stepper(Protocol):
    """What a sequence needs of its session."""

    def step(
        self,
        output_names: Sequence[str] | None,
        feed: Mapping[str, Value],
        state: Feed,
        output_buffers: Mapping[str, Any],
        device_outputs: bool | Sequence[str],
    ) -> tuple[list[Value], Feed]:
        """Returns the outputs, and the value of each output that has a buffer."""

    def on_host(self, state: Feed) -> Feed:
        """The state, with no tensor that lies in a sequence's buffers."""

    def stores(self, names: tuple[str, ...]) -> tuple[Stores, Callable[[], None]]:
        """Buffers for these outputs, and a function that gives them back."""


class Steps:
    """Made by `Session.sequence`. Any thread may take the next step."""

    def __init__(
        self, stepper: Stepper, pairs: Mapping[str, str], decoding: Decoding | None
    ) -> None:
        self._stepper, self._pairs, self._decoding = stepper, pairs, decoding
        self._stores, give_back = stepper.stores(tuple(pairs))
        self._state: Feed = {}
        self._lock = threading.Lock()
        self._release = weakref.finalize(self, give_back)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Value],
        *,
        device_outputs: bool | Sequence[str] = False,
    ) -> list[Any]:
        """As `Session.run`. The feed wins over the state. A step that fails changes nothing."""
        with self._lock:
            self._check_is_open()
            (written, read), state, decoding = self._stores, self._state, self._decoding
            output_buffers, carried = written, self._pairs
            if decoding:
                input_feed, state, first = decoding.before_a_step(input_feed, state)
                output_buffers = written | dict.fromkeys(first) if first else written
                carried = {**carried, **first} if first else carried
            outputs, kept = self._stepper.step(
                output_names, input_feed, state, output_buffers, device_outputs
            )
            held = decoding.held(state) if decoding else {}
            self._state = held | {carried[name]: value for name, value in kept.items()}
            self._stores = read, written
            return outputs

    def reorder(self, rows: Sequence[int]) -> None:
        """Makes these rows of the batch the new batch, as beam search does. They may repeat."""
        with self._lock:
            decoding = self._decoding_for("reorder")
            self._state = decoding.reordered(self._stepper.on_host(self._state), rows)

    def rewind(self, count: int) -> None:
        """Forgets the last `count` tokens."""
        with self._lock:
            decoding = self._decoding_for("rewind")
            self._state = decoding.rewound(self._stepper.on_host(self._state), count)

    def fork(self) -> "Steps":
        """Another sequence that goes on from here. Neither sees the other's later steps."""
        with self._lock:
            self._check_is_open()
            other = Steps(self._stepper, self._pairs, self._decoding)
            self._state = other._state = shared(self._stepper.on_host(self._state))
            return other

    def close(self) -> None:
        with self._lock:
            self._state = {}
            self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _check_is_open(self) -> None:
        if not self._release.alive:
            raise RequestError("The sequence is closed.")

    def _decoding_for(self, action: str) -> Decoding:
        self._check_is_open()
        if self._decoding is None:
            raise RequestError(
                f"{action} must know the axes of the state, so it needs a bundle that was compiled "
                "with context, and a sequence that was opened with no argument."
            )
        return self._decoding
