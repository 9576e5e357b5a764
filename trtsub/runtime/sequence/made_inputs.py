"""Makes the masks and positions that a decoder's step leaves out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from trtsub.backends.cuda.device_arrays import is_on_gpu
from trtsub.bundle.manifest import Axis, DecoderEntry
from trtsub.errors import RequestError
from trtsub.requests.feeds import Port
from trtsub.values import Array, Feed, Value


@dataclass(frozen=True)
class History:
    """The steps in which the caller gave something else than the sequence would have made.

    Each has the length that it started at, so that a rewind forgets it, and a column for each token
    up to its end: a mask, or how far the positions were from the count of tokens. An array with no
    columns stands for one that could not be read.
    """

    steps: tuple[tuple[int, Array], ...] = ()

    def __getitem__(self, rows: list[int]) -> "History":
        return History(tuple((start, columns[rows]) for start, columns in self.steps))

    def up_to(self, length: int, batch: int) -> "History":
        steps = (each for each in self.steps if each[0] < length and len(each[1]) == batch)
        return History(tuple((start, columns[:, :length]) for start, columns in steps))

    def latest(self) -> Array | None:
        return self.steps[-1][1] if self.steps else None

    def with_step(self, start: int, columns: Array) -> "History":
        is_unread_again = not columns.size and self.steps and not self.steps[-1][1].size
        return self if is_unread_again else History((*self.steps, (start, columns)))


class MadeInputs:
    """Made inputs go on from those that the caller gave last, which a state keeps as a History."""

    def __init__(self, entry: DecoderEntry, inputs: Sequence[Port]) -> None:
        def named(word: str, *forms: list[Axis]) -> dict[str, Port]:
            found = (e for e in inputs if word in e.name.lower() and e.name not in entry.held)
            return {e.name: e for e in found if entry.axes.get(e.name, [""])[-1:] in forms}

        self._masks = {n: e for n, e in named("mask", ["total"]).items() if len(e.shape or ()) == 2}
        positions = named("position", ["new"]).items()
        self._positions = {
            n: e for n, e in positions if "int" in e.dtype and len(e.shape or ()) < 4
        }
        self._leading = {
            n: [e for e in entry.axes[n][:-2] if isinstance(e, int)] for n in self._positions
        }
        self._counts = named("logits_to_keep", [], [1])
        self.are_any = bool(self._masks or self._positions or self._counts)

    def check_masks(self, feed: Mapping[str, Value], total: int) -> None:
        """GroupQueryAttention would take a short mask as leave to overwrite the cache."""
        for name in self._masks.keys() & feed.keys():
            shape: Sequence[int] = getattr(feed[name], "shape", ())
            if len(shape) == 2 and shape[1] < total:
                raise RequestError(
                    f"'{name}' covers {shape[1]} tokens, and must cover the old and the new, which "
                    f"are {total}. Leave it out, and the sequence makes it."
                )

    def for_a_step(
        self, feed: Mapping[str, Value], state: Feed, sizes: tuple[int, int, int], kept: int
    ) -> tuple[Feed, Feed]:
        """The inputs that are left out, and what the next step's state is to remember.

        `sizes` are the batch, the past and the new tokens.
        """
        batch, past, new = sizes
        counts = self._counts.items()
        made: Feed = {n: np.full([1] * len(e.shape or ()), kept, e.dtype) for n, e in counts}
        names = (*self._masks, *self._positions)
        histories = {name: state[name].up_to(past, batch) for name in names if name in state}
        latest = {name: each.latest() for name, each in histories.items()}
        for name in (n for n, e in latest.items() if e is not None and not e.size):
            if name not in feed:
                raise RequestError(
                    f"'{name}' was last given on the GPU, or with another length than the "
                    "sequence's, so give it in each step."
                )

        def remember(name: str, columns: Array) -> None:
            histories[name] = histories.get(name, History()).with_step(past, columns)

        counted = np.broadcast_to(np.arange(past, past + new), (batch, new))
        for name, port in self._masks.items():
            mask = np.ones((batch, past + new), port.dtype)
            if (earlier := latest.get(name)) is not None:
                mask[:, : earlier.shape[1]] = earlier
            if name not in feed:
                made[name] = mask
            else:
                expected, mask = mask, _on_the_host(feed[name], mask.shape)
                if (earlier is not None and not earlier.size) or not np.array_equal(mask, expected):
                    remember(name, mask.copy())
            if not (mask.size and mask.all()):
                counted = ((mask != 0).cumsum(1)[:, past:] - 1).clip(0) if mask.size else mask
        for name, port in self._positions.items():
            is_shared, earlier = len(port.shape or ()) == 1, latest.get(name)
            usual = np.arange(past, past + new)[None] if is_shared else counted
            shape = (new,) if is_shared else (*self._leading[name], batch, new)
            offset = 0 if earlier is None else earlier[:, -1:]
            if name not in feed:
                if not usual.size and new:
                    raise RequestError(f"Give '{name}' too, since the mask is on the GPU.")
                positions = usual + offset
                made[name] = np.broadcast_to(
                    positions[0] if is_shared else positions, shape
                ).astype(port.dtype)
                continue
            given = _on_the_host(feed[name], shape)
            # After a picture, the text goes on from the largest of time, height and width.
            given = given.max(0) if given.ndim == 3 else given
            if not (given.size and usual.size):
                remember(name, np.zeros((batch, 0)))
            elif not np.size(offset) or (given - usual != offset).any():
                offsets = np.broadcast_to(given - usual, (batch, new))
                remember(name, np.pad(offsets, [(0, 0), (past, 0)]))
        return made, {name: each for name, each in histories.items() if each.steps}


def _on_the_host(value: Value, shape: tuple[int, ...]) -> Array:
    """With no columns if it is on the GPU, or does not fit the step."""
    try:
        array = None if is_on_gpu(value) else np.asarray(value)
    except (TypeError, ValueError):
        array = None
    is_usable = array is not None and array.shape == shape and array.dtype.kind in "biuf"
    return array if array is not None and is_usable else np.zeros((shape[0], 0))
