"""The state of a decoder's sequence: how it starts, what it holds, and how it is rearranged."""

import contextlib
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from trtsub.backends.cuda.device_arrays import is_on_gpu
from trtsub.bundle.manifest import DecoderEntry
from trtsub.errors import RequestError
from trtsub.requests.feeds import Port
from trtsub.runtime.sequence.kv_cache import KeptCache
from trtsub.runtime.sequence.made_inputs import History, MadeInputs
from trtsub.values import Feed, Value


class Upcoming(NamedTuple):
    """A step that is about to run."""

    feed: Mapping[str, Value]
    # The inputs that the feed leaves out.
    state: Feed
    # What the next step's state has beside this one's outputs.
    lasting: Feed
    # The outputs that only this step hands on, each with its input.
    first_outputs: Mapping[str, str]


class DecoderStates:
    """A state maps inputs to values, and is never changed. Each method returns a new one."""

    def __init__(self, entry: DecoderEntry, inputs: Sequence[Port]) -> None:
        self._entry = entry
        self._ports = {port.name: port for port in inputs}
        self._pasts = list(entry.caches.values())
        self._made = MadeInputs(entry, inputs)

    def length(self, state: Feed) -> int:
        return _length(state[self._pasts[0]]) if self._pasts[0] in state else 0

    def before_a_step(
        self, feed: Mapping[str, Value], state: Feed, logits_to_keep: int = 0
    ) -> Upcoming:
        entry = self._entry
        if not isinstance(feed, Mapping):
            return Upcoming(feed, state, {}, {})
        if given := [name for name in entry.held if name in feed]:
            copies = {name: self._copy(name, feed[name]) for name in given}
            self._check_none_is_stale(copies, feed, state)
            state = state | copies
            feed = {name: value for name, value in feed.items() if name not in given}
        if self._pasts[0] not in state and entry.tokens in feed:
            empty = (*entry.carried.values(), *entry.first_step.values())
            batch = next(iter(_shape(feed[entry.tokens])), 1)
            state = {name: self._empty(name, batch) for name in empty} | state
        past, lasting = feed.get(self._pasts[0], state.get(self._pasts[0])), self.held(state)
        if self._made.are_any and len(tokens := _shape(feed.get(entry.tokens))) >= 2:
            sizes = tokens[0], _length(past), tokens[1]
            if type(past) is KeptCache:
                self._made.check_masks(feed, past.length + tokens[1])
            made, remembered = self._made.for_a_step(feed, state, sizes, logits_to_keep)
            state, lasting = state | made, lasting | remembered
        state = {name: each for name, each in state.items() if type(each) is not History}
        if entry.switch is None:
            return Upcoming(feed, state, lasting, {})
        has_past = past is not None and _length(past) > 0
        flag = np.full([1] * len(self._ports[entry.switch].shape or ()), has_past)
        is_first = not np.any(feed.get(entry.switch, flag))
        first = entry.first_step if is_first else {}
        return Upcoming(feed, state | {entry.switch: flag}, lasting, first)

    def held(self, state: Feed) -> Feed:
        return {name: state[name] for name in self._entry.held if name in state}

    def reordered(self, state: Feed, rows: Sequence[int]) -> Feed:
        past = state.get(self._pasts[0])
        if past is None:
            raise RequestError("The sequence has no rows to reorder before its first step.")
        batch = past.batch if type(past) is KeptCache else len(past)
        try:
            taken = [-1 if isinstance(row, bool) else operator.index(row) for row in rows]
        except TypeError:
            taken = []
        if not taken or not 0 <= min(taken) <= max(taken) < batch:
            raise RequestError(f"reorder takes a list of rows from 0 to {batch - 1}. Got {rows!r}.")
        if taken == list(range(batch)):
            return state
        if len(taken) != batch and isinstance(self._entry.axes[self._pasts[0]][0], int):
            raise RequestError(f"The model's batch is always {batch}. Give as many rows.")
        new = _each_once(state, lambda e: e.reordered(taken) if type(e) is KeptCache else e[taken])
        # Beams of one source hold the same rows. The old arrays are on the device already.
        return new | {n: e for n, e in self.held(state).items() if np.array_equal(e, new[n])}

    def rewound(self, state: Feed, count: int) -> Feed:
        length = self.length(state)
        is_a_count = isinstance(count, int | np.integer) and not isinstance(count, bool)
        if not is_a_count or not 0 <= count <= length:
            raise RequestError(f"rewind takes from 0 to {length} tokens here. Got {count!r}.")
        if (left := length - int(count)) == 0:
            return self.held(state)
        if count and self._entry.states:
            raise RequestError(
                f"'{min(self._entry.states.values())}' is a state that cannot forget tokens. "
                "Keep a fork() of the sequence to go back to."
            )

        def shorter(each: Value) -> Value:
            return replace(each, length=left) if type(each) is KeptCache else each[:, :, :left]

        return state | _each_once({name: state[name] for name in self._pasts}, shorter)

    def _check_none_is_stale(self, new: Feed, feed: Mapping[str, Value], state: Feed) -> None:
        """Cross-attention's cache was made of the encoder's output, and is read in its place."""
        held, past = self.held(state), feed.get(self._pasts[0], state.get(self._pasts[0]))
        is_made_again = self._entry.first_step and (past is None or not _length(past))
        if is_made_again and not np.any(feed.get(self._entry.switch or "", False)):
            return
        stale = [name for name in held if name not in new and len(self._entry.axes[name]) == 4]
        for name, value in new.items() if stale else ():
            is_real = "float" in self._ports[name].dtype
            if is_real and name in held and not np.array_equal(value, held[name], equal_nan=True):
                raise RequestError(
                    f"'{name}' differs from the one that this sequence holds, and the step would "
                    f"read '{stale[0]}', which was made of the old one. Open a new sequence for "
                    "another encoder output."
                )

    def _empty(self, name: str, batch: int) -> Value:
        sizes = {"batch": batch, "past": 0, "source": 0}
        shape = [each if isinstance(each, int) else sizes[each] for each in self._entry.axes[name]]
        return np.zeros(shape, self._ports[name].dtype)

    def _copy(self, name: str, value: Value) -> Value:
        """The caller may change its array before the next step."""
        if is_on_gpu(value):
            raise RequestError(f"A sequence holds a copy of '{name}', so give it as a NumPy array.")
        port = self._ports[name]
        try:
            array = np.array(value, None if hasattr(value, "dtype") else port.dtype)
        except (TypeError, ValueError, OverflowError) as error:
            raise RequestError(f"Input '{name}' is no usable array: {error}") from error
        if array.dtype != port.dtype:
            raise RequestError(f"Input '{name}' has dtype {array.dtype}, and must be {port.dtype}.")
        return array


def as_a_first_step(
    feed: Mapping[str, Value], entry: DecoderEntry | None, inputs: Sequence[Port]
) -> Mapping[str, Value]:
    """A saved request for a decoder may be just a prompt. Its caches are empty then."""
    if entry is None or not isinstance(feed, Mapping) or feed.keys() & entry.caches.values():
        return feed
    rest, state, *_ = DecoderStates(entry, inputs).before_a_step(feed, {})
    return {**state, **rest}


def shared(state: Feed) -> Feed:
    """The state for two sequences. Each copies the engine's memory before it writes."""
    return _each_once(state, lambda e: e.reordered(range(e.batch)) if type(e) is KeptCache else e)


def _each_once(state: Feed, change: Callable[[Value], Value]) -> Feed:
    """One KeptCache stands for all the caches, and so must the one that it becomes."""
    changed = {id(value): value for value in state.values()}
    changed = {key: change(value) for key, value in changed.items()}
    return {name: changed[id(value)] for name, value in state.items()}


def _shape(value: Value) -> tuple[int, ...]:
    """Empty for a value that the session will refuse."""
    with contextlib.suppress(TypeError, ValueError):
        return tuple(getattr(value, "shape", None) or np.shape(value))
    return ()


def _length(past: Value) -> int:
    return past.length if type(past) is KeptCache else (*_shape(past), 0, 0, 0)[2]
