"""Runs the steps of a session's sequences, and keeps their buffers from one to the next."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from trtsub.bundle.manifest import TensorEntry
from trtsub.runtime.core import SessionCore
from trtsub.runtime.dispatch import Results, Wanted
from trtsub.runtime.executor import Executor
from trtsub.runtime.sequence.decoder_state import DecoderStates, Upcoming
from trtsub.values import Feed

_MOST_RESERVED = 1 << 20
# TensorRT may ask for a little more than an output holds.
_MARGIN = 256
# For each carried output, two buffers: a step reads one, and writes the other.
Stores = tuple[dict[str, Any], dict[str, Any]]


class Step(NamedTuple):
    # The request with the sequence's state.
    feed: Feed
    wanted: Wanted


class Stepper:
    """All the sequences of a session share it."""

    def __init__(self, core: SessionCore) -> None:
        self.core, self.manifest = core, core.manifest
        entry = self.manifest.decoder
        self.decoder = DecoderStates(entry, self.manifest.inputs) if entry else None
        self._spare_stores: dict[tuple[str, ...], list[Stores]] = defaultdict(list)

    def checked(
        self,
        output_names: Sequence[str] | None,
        upcoming: Upcoming,
        output_buffers: Mapping[str, Any],
        device_outputs: bool | Sequence[str],
        logits_to_keep: int,
    ) -> Step:
        """Raises for a request that does not fit the model's inputs or outputs."""
        core = self.core
        caches = core.manifest.decoder.caches if core.manifest.decoder else {}
        wanted = replace(
            core.wanted(output_names, device_outputs),
            output_buffers=output_buffers,
            in_sequence=output_buffers.keys() >= caches.keys(),
            logits_to_keep=logits_to_keep,
        )
        return Step(core.signature.check(upcoming.feed, upcoming.state), wanted)

    def run(self, step: Step) -> Results:
        """Returns the outputs, and the value of each output that has a buffer."""
        outputs, carried = self.core.dispatcher.request(*step)
        # The caller may write to its outputs, so the state must not be the same arrays.
        pairs = zip(step.wanted.names, outputs, strict=True)
        return [copy.deepcopy(e) if e is carried.get(n) else e for n, e in pairs], carried

    def on_host(self, state: Feed) -> Feed:
        """The state, with no tensor that lies in a sequence's buffers."""

        def download(executor: Executor) -> Feed:
            with executor.lane:
                executor.lane.expect((), {})
                return {name: executor.to_host(value) for name, value in state.items()}

        return self.core.dispatcher.with_executor(download)

    def stores(self, names: tuple[str, ...]) -> tuple[Stores, Callable[[], None]]:
        """Buffers for these outputs, and a function that gives them back."""
        self.core.check_is_open()
        core, spare = self.core, self._spare_stores[names]
        try:
            stores = spare.pop()
        except IndexError:
            sizes = {name: _initial_bytes(core.manifest.tensors[name]) for name in names}
            one, other = ({n: core.device.store(sizes[n]) for n in names} for _ in range(2))
            stores = one, other
        # Freeing device memory waits for the whole GPU, so the next sequence gets it.
        return stores, partial(spare.append, stores)


def _initial_bytes(tensor: TensorEntry) -> int:
    """A buffer starts at its tensor's max shape, within reason, so that it seldom has to grow."""
    largest = math.prod(tensor.shape[2]) * np.dtype(tensor.dtype).itemsize if tensor.shape else 0
    return min(largest + _MARGIN, _MOST_RESERVED)
