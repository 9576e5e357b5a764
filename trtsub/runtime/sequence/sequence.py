"""Steps that carry some outputs to the inputs of the next, without leaving the device."""

import contextlib
import re
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from trtsub.bundle.manifest import Manifest
from trtsub.errors import OptionError, RequestError, listing, suggestion
from trtsub.runtime.sequence.batches import blaming, run_together
from trtsub.runtime.sequence.decoder_state import DecoderStates, Upcoming, shared
from trtsub.runtime.sequence.stepper import Step, Stepper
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

    @property
    def length(self) -> int:
        """How many tokens it has had."""
        return self._decoder_for("length").length(self._state)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Value],
        *,
        device_outputs: bool | Sequence[str] = False,
        logits_to_keep: int = 0,
    ) -> list[Any]:
        """As `Session.run`. The feed wins over the state. A step that fails changes nothing."""
        with self._lock:
            upcoming, step = self._next(output_names, input_feed, device_outputs, logits_to_keep)
            outputs, carried = self._stepper.run(step)
            self._advance(upcoming, carried)
            return outputs

    @staticmethod
    def run_batch(
        stepper: Stepper,
        sequences: Sequence["Steps"],
        output_names: Sequence[str] | None,
        input_feeds: Sequence[Mapping[str, Value]],
        logits_to_keep: int,
    ) -> list[list[Any]]:
        """No sequence advances until all have their answers."""
        _check_batch(stepper, sequences, input_feeds)
        with contextlib.ExitStack() as locks:
            # In one order, so that two threads cannot wait for each other.
            for each in sorted(sequences, key=id):
                locks.enter_context(each._lock)
            steps = []
            for n, (each, feed) in enumerate(zip(sequences, input_feeds, strict=True)):
                with blaming(n):
                    steps.append(each._next(output_names, feed, False, logits_to_keep))
            results = run_together(stepper, [step for _, step in steps])
            for each, (upcoming, _), (_, carried) in zip(sequences, steps, results, strict=True):
                each._advance(upcoming, carried)
            return [outputs for outputs, _ in results]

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

    def _next(
        self,
        output_names: Sequence[str] | None,
        feed: Mapping[str, Value],
        device_outputs: bool | Sequence[str],
        logits_to_keep: int,
    ) -> tuple[Upcoming, Step]:
        self._check_is_open()
        if type(logits_to_keep) is not int or logits_to_keep:
            logits_to_keep = self._checked_count(logits_to_keep)
        buffers = self._stores[0]
        if self._decoder:
            upcoming = self._decoder.before_a_step(feed, self._state, logits_to_keep)
        else:
            upcoming = Upcoming(feed, self._state, {}, {})
        if upcoming.first_outputs:
            buffers = buffers | dict.fromkeys(upcoming.first_outputs)
        given = buffers, device_outputs, logits_to_keep
        return upcoming, self._stepper.checked(output_names, upcoming, *given)

    def _advance(self, upcoming: Upcoming, carried: Feed) -> None:
        first = upcoming.first_outputs
        input_of = {**self._pairs, **first} if first else self._pairs
        self._state = upcoming.lasting | {input_of[name]: each for name, each in carried.items()}
        self._stores = self._stores[::-1]

    def _checked_count(self, count: object) -> int:
        if isinstance(count, bool) or not isinstance(count, int | np.integer) or count < 0:
            raise RequestError(
                f"logits_to_keep is a number of tokens, or 0 for all. Got {count!r}."
            )
        self._decoder_for("logits_to_keep")
        if not (self._stepper.manifest.decoder and self._stepper.manifest.decoder.logits):
            raise RequestError(
                "logits_to_keep needs an output of logits, and the bundle names none. If the model "
                "has one, compile it again."
            )
        return int(count)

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


def _check_batch(stepper: Stepper, sequences: object, feeds: object) -> None:
    if not (isinstance(sequences, Sequence) and isinstance(feeds, Sequence)):
        raise RequestError("run_batch takes a list of sequences, and a list with a feed for each.")
    if len(sequences) != len(feeds):
        raise RequestError(f"run_batch got {len(sequences)} sequences, and {len(feeds)} feeds.")
    for each in sequences:
        if not isinstance(each, Steps) or each._stepper is not stepper:
            raise RequestError("run_batch takes only sequences that this session has opened.")
        each._decoder_for("run_batch")
    if len(set(sequences)) < len(sequences):
        raise RequestError("run_batch got one sequence twice. Use fork() for a second branch.")
