"""Makes the masks and positions that a decoder's step leaves out."""

from collections.abc import Mapping, Sequence

import numpy as np

from trtsub.backends.cuda.device_arrays import is_on_gpu
from trtsub.bundle.manifest import Axis, DecoderEntry
from trtsub.errors import RequestError
from trtsub.requests.feeds import Port
from trtsub.values import Array, Feed, Value


class MadeInputs:
    """They go on from those that the caller gave last.

    So a state remembers, under each input's name, a mask that hides tokens, and how far the given
    positions were from the count of tokens. An array with no columns is one that lay on the GPU.
    """

    def __init__(self, entry: DecoderEntry, inputs: Sequence[Port]) -> None:
        def named(word: str, *forms: list[Axis]) -> dict[str, Port]:
            found = (e for e in inputs if word in e.name.lower() and e.name not in entry.held)
            return {e.name: e for e in found if entry.axes.get(e.name, [""])[-1:] in forms}

        self._masks = {n: e for n, e in named("mask", ["total"]).items() if len(e.shape or ()) == 2}
        positions = named("position", ["new"]).items()
        self._positions = {
            n: e for n, e in positions if "int" in e.dtype and len(e.shape or ()) < 3
        }
        self._counts = named("logits_to_keep", [], [1])
        self.are_any = bool(self._masks or self._positions or self._counts)

    def for_a_step(
        self, feed: Mapping[str, Value], state: Feed, sizes: tuple[int, int, int], kept: int
    ) -> tuple[Feed, Feed]:
        """The inputs that are left out, and what the next step's state is to remember.

        `sizes` are the batch, the past and the new tokens.
        """
        batch, past, new = sizes
        counts = self._counts.items()
        made: Feed = {n: np.full([1] * len(e.shape or ()), kept, e.dtype) for n, e in counts}
        offset: Array | None
        remembered: Feed = {}
        counted = np.broadcast_to(np.arange(past, past + new), (batch, new))
        for name, port in self._masks.items():
            if name not in feed:
                made[name] = np.ones((batch, past + new), port.dtype)
                if (earlier := _remembered(name, state, batch)) is not None:
                    made[name][:, : min(past, earlier.shape[1])] = earlier[:, :past]
            mask = _on_the_host(feed.get(name, made.get(name)), (batch, past + new))
            if not (mask.size and mask.all()):
                remembered[name] = mask.copy()
                counted = ((mask != 0).cumsum(1)[:, past:] - 1).clip(0) if mask.size else mask
        for name, port in self._positions.items():
            is_shared = len(port.shape or ()) == 1
            usual = np.arange(past, past + new)[None] if is_shared else counted
            if name in feed:
                given = _on_the_host(feed[name], (new,) if is_shared else (batch, new))
                is_known = given.size and usual.size
                offset = given[..., -1:] - usual[:, -1:] if is_known else np.zeros((batch, 0))
            else:
                offset = _remembered(name, state, batch)
                if not usual.size and new:
                    raise RequestError(f"Give '{name}' too, since the mask is on the GPU.")
                positions = usual if offset is None else usual + offset
                made[name] = np.array(positions[0] if is_shared else positions, port.dtype)
            if offset is not None and (offset.any() or not offset.size):
                remembered[name] = np.broadcast_to(offset, (batch, offset.shape[1]))
        return made, remembered


def _remembered(name: str, state: Feed, batch: int) -> Array | None:
    earlier: Array | None = state.get(name)
    if earlier is not None and not earlier.shape[1]:
        raise RequestError(f"'{name}' was last given on the GPU, so give it in each step.")
    return earlier if earlier is not None and len(earlier) == batch else None


def _on_the_host(value: Value, shape: tuple[int, ...]) -> Array:
    """With no columns if it is on the GPU, or is one that the session will refuse."""
    try:
        array = None if is_on_gpu(value) else np.asarray(value)
    except (TypeError, ValueError):
        array = None
    is_usable = array is not None and array.shape == shape and array.dtype.kind in "biuf"
    return array if array is not None and is_usable else np.zeros((shape[0], 0))
