"""Runs the steps of a session's sequences, and keeps their buffers from one to the next."""

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from trtsub.errors import OptionError
from trtsub.runtime.core import SessionCore
from trtsub.runtime.dispatch import Results
from trtsub.runtime.executor import Executor
from trtsub.runtime.sequence.decoder_state import Decoding
from trtsub.runtime.sequence.sequence import Steps, Stores, carried_pairs, first_size
from trtsub.values import Feed, Value


class Stepping:
    def __init__(self, core: SessionCore) -> None:
        self._core = core
        self._spare_stores: dict[tuple[str, ...], list[Stores]] = defaultdict(list)

    def sequence(self, carry: Mapping[str, str] | None) -> Steps:
        self._core.check_is_open()
        manifest = self._core.manifest
        decoder = manifest.decoder
        known = decoder.carried if decoder else None
        if (pairs := known if carry is None else carried_pairs(carry, manifest)) is None:
            raise OptionError(
                'sequence needs to know what is carried, as in {"present.*": "past.*"}, unless '
                "the bundle was compiled with context."
            )
        decoding = Decoding(decoder, manifest.inputs) if decoder and pairs == known else None
        return Steps(self, pairs, decoding)

    def step(
        self,
        output_names: Sequence[str] | None,
        feed: Mapping[str, Value],
        state: Feed,
        output_buffers: Mapping[str, Any],
        device_outputs: bool | Sequence[str],
    ) -> Results:
        core = self._core
        caches = core.manifest.decoder.caches if core.manifest.decoder else {}
        wanted = replace(
            core.wanted(output_names, device_outputs),
            output_buffers=output_buffers,
            in_sequence=output_buffers.keys() >= caches.keys(),
        )
        outputs, kept = core.dispatcher.request(core.signature.check(feed, state), wanted)
        # The caller may write to its outputs, so the state must not be the same arrays.
        pairs = zip(wanted.names, outputs, strict=True)
        return [copy.deepcopy(each) if each is kept.get(n) else each for n, each in pairs], kept

    def on_host(self, state: Feed) -> Feed:
        def download(executor: Executor) -> Feed:
            with executor.lane:
                executor.lane.expect((), {})
                return {name: executor.to_host(value) for name, value in state.items()}

        return self._core.dispatcher.with_executor(download)

    def stores(self, names: tuple[str, ...]) -> tuple[Stores, Callable[[], None]]:
        core, spare = self._core, self._spare_stores[names]
        try:
            stores = spare.pop()
        except IndexError:
            sizes = {name: first_size(core.manifest.tensors[name]) for name in names}
            one, other = ({n: core.device.store(sizes[n]) for n in names} for _ in range(2))
            stores = one, other
        # Freeing device memory waits for the whole GPU, so the next sequence gets it.
        return stores, partial(spare.append, stores)
