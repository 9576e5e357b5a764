"""Steps that carry some outputs to the inputs of the next, without leaving the device."""

import re
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Self

from trtsub.bundle.manifest import Manifest
from trtsub.errors import OptionError, RequestError, listing, suggestion
from trtsub.runtime.sequence.decoder_state import DecoderStates, shared
from trtsub.runtime.sequence.stepper import Stepper
from trtsub.values import Feed, Value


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


def _filled(glob: str, matched: Sequence[str]) -> str:
    parts = iter(matched)
    return re.sub(r"\*", lambda _: next(parts), glob)


class Steps:
    """Made by `Session.sequence`. Any thread may take the next step."""

    def __init__(self, stepper: Stepper, carry: Mapping[str, str] | None) -> None:
        manifest = stepper.manifest
        known = manifest.decoder.carried if manifest.decoder else None
        if (pairs := known if carry is None else carried_pairs(carry, manifest)) is None:
            raise OptionError(
                'sequence needs to know what is carried, as in {"present.*": "past.*"}, unless '
                "the bundle was compiled with context."
            )
        self._stepper, self._carry, self._pairs = stepper, carry and dict(carry), pairs
        self._decoder = stepper.decoder if pairs == known else None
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
            (written, read), state, decoder = self._stores, self._state, self._decoder
            output_buffers, carried = written, self._pairs
            if decoder:
                input_feed, state, first = decoder.before_a_step(input_feed, state)
                output_buffers = written | dict.fromkeys(first) if first else written
                carried = {**carried, **first} if first else carried
            outputs, kept = self._stepper.step(
                output_names, input_feed, state, output_buffers, device_outputs
            )
            held = decoder.held(state) if decoder else {}
            self._state = held | {carried[name]: value for name, value in kept.items()}
            self._stores = read, written
            return outputs

    def reorder(self, rows: Sequence[int]) -> None:
        """Makes these rows of the batch the new batch, as beam search does. They may repeat."""
        with self._lock:
            decoder = self._decoder_for("reorder")
            self._state = decoder.reordered(self._stepper.on_host(self._state), rows)

    def rewind(self, count: int) -> None:
        """Forgets the last `count` tokens."""
        with self._lock:
            decoder = self._decoder_for("rewind")
            self._state = decoder.rewound(self._stepper.on_host(self._state), count)

    def fork(self) -> "Steps":
        """Another sequence that goes on from here. Neither sees the other's later steps."""
        with self._lock:
            self._check_is_open()
            other = Steps(self._stepper, self._carry)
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

    def _decoder_for(self, action: str) -> DecoderStates:
        self._check_is_open()
        if self._decoder is None:
            raise RequestError(
                f"{action} must know the axes of the state, so it needs a bundle that was compiled "
                "with context, and a sequence that was opened with no argument."
            )
        return self._decoder
