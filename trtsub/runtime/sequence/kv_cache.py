"""The instruction for an engine that keeps a decoder's cache to itself.

In a sequence, the cache stays in the engine's memory, and a KeptCache stands for all its tensors.
Any other request brings and takes plain tensors, on the host or the device, as the model has them.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from trtsub.backends.cpu import complaint
from trtsub.backends.failures import is_short_of_memory
from trtsub.backends.runtime_protocol import CacheRow, CacheRunner, Wiring
from trtsub.bundle.manifest import KEPT, Manifest, SegmentEntry
from trtsub.errors import EngineError, RequestError
from trtsub.options.precision import FP16_MAX
from trtsub.runtime import fallbacks as causes
from trtsub.runtime.executor import Executor
from trtsub.runtime.fallbacks import Fallbacks
from trtsub.runtime.program.instructions import CpuInstruction, EngineInstruction, Slots
from trtsub.runtime.program.profiles import Miss
from trtsub.values import Array, Feed, Value

# The profile that `stats` counts several tokens on a cache under.
TURN = "turn"


@dataclass(eq=False, slots=True)
class _Memory:
    handle: Any
    # How many tokens have been written. After a failure or a rewind, the sequence has fewer.
    filled: int
    # False for a row that a run can extend only together with the others of its batch.
    is_separable: bool = True
    # Equal for the sequences that last stepped together. Those that never did sort last.
    group: float = math.inf


@dataclass(frozen=True, slots=True)
class KeptCache:
    """The first `length` tokens of a sequence. Later steps write past those, or into a copy."""

    instruction: "CachedEngineInstruction"
    memory: _Memory
    batch: int
    length: int
    # If set, the memory is shared or in another order, and the next step takes these rows of it.
    rows: tuple[int, ...] | None = None

    def reordered(self, rows: Sequence[int]) -> "KeptCache":
        taken = tuple(row if self.rows is None else self.rows[row] for row in rows)
        return replace(self, batch=len(taken), rows=taken)

    def read(self, name: str, executor: Executor) -> Array:
        """The value of the model's input of that name."""
        return self.instruction.read(self, name, executor)


class CachedEngineInstruction(EngineInstruction):
    def __init__(
        self,
        segment: SegmentEntry,
        slots: Slots,
        wiring: Wiring,
        cpu: CpuInstruction,
        fallbacks: Fallbacks,
        manifest: Manifest,
        open_host: Callable[[], Any],
    ) -> None:
        super().__init__(segment, slots, wiring, cpu, fallbacks)
        assert segment.engine and segment.engine.cache and manifest.decoder
        self._entry, self._decoder = segment.engine.cache, manifest.decoder
        self._pasts = {name: slots[name] for name in wiring.caches.values()}
        self._presents = [slots[name] for name in wiring.caches]
        self._positions = {name: position for position, name in enumerate(self._pasts)}
        self._dtypes = {name: manifest.tensors[name].dtype for name in self._pasts}
        self._others = [name for name in segment.inputs if name not in self._pasts]
        self._held = [slots[name] for name in wiring.held]
        self.largest_batch = segment.engine.shapes[next(iter(self._pasts))][2][0]
        self._group_numbers = itertools.count()
        # Another segment that reads the logits needs them all.
        readers = (each.inputs for each in manifest.program.walk())
        self._may_drop_logits = not any(manifest.decoder.logits in each for each in readers)
        self._host = host = open_host()
        lengths = {name: length for length, name in self._entry.host_lengths.items()}
        self._host_lengths = [
            (e.name, lengths[e.name]) for e in host.get_inputs() if e.name in lengths
        ]
        self._host_inputs = [e.name for e in host.get_inputs() if e.name not in lengths]
        self._host_outputs = [each.name for each in host.get_outputs()]

    def read(self, kept: KeptCache, name: str, executor: Executor) -> Array:
        runner = cast("CacheRunner", self.runner(executor))
        array = runner.read(kept.memory.handle, self._positions[name], kept.length)
        rows = array if kept.rows is None else array[list(kept.rows)]
        return rows.astype(self._dtypes[name], copy=False)

    def miss(self, values: list[Value], executor: Executor) -> Miss | None:
        if isinstance(lengths := self._lengths(values, None), Miss):
            return lengths
        try:
            found = self._run_host_model(values, lengths, executor)
        except RequestError as error:
            return Miss([], str(error))
        return found if isinstance(found, Miss) else None

    def _on_the_engine(self, values: list[Value], executor: Executor) -> str:
        if cause := self._why_unusable(executor):
            return cause
        pasts = [values[slot] for slot in self._pasts.values()]
        kept = pasts[0] if type(pasts[0]) is KeptCache else None
        if kept is None or any(each is not kept for each in pasts):
            kept = None
            self._read_kept(values, executor)
            # After an overflow, the fallback may have left numbers in the cache that fp16 lacks.
            given = (values[slot] for slot in self._pasts.values())
            arrays = filter(executor.lane.is_on_host, given)
            if self._watches_overflow and not all(map(_fits_fp16, arrays)):
                return self._overflowed()
        lengths = self._lengths(values, kept)
        if isinstance(lengths, Miss):
            return self._missed(lengths)
        try:
            profile = self._run_host_model(values, lengths, executor)
        except RequestError:
            # The host runs the model's own nodes, so the fallback will raise the model's own error.
            return causes.UNSAFE_VALUES
        if isinstance(profile, Miss):
            return self._missed(profile)
        inputs = [values[slot] for slot in self._inputs]
        held = [values[slot] for slot in self._held]
        try:
            runner = cast("CacheRunner", self.runner(executor))
            memory = self._memory_for(runner, values, kept, lengths, executor)
            runner.use(memory.handle, held)
            memory.filled = lengths["total"]
            if cause := self._launch(inputs, profile, values, executor):
                # The memory may be given back now, so nothing must still be writing to it.
                executor.wait()
                return cause
            if lengths["past"] and lengths["new"] > 1:
                executor.trail[-1] = self.segment.name, "engine", TURN
            total = lengths["total"]
            result = KeptCache(self, memory, lengths["batch"], total)
            for n, (slot, dtype) in enumerate(
                zip(self._presents, self._dtypes.values(), strict=True)
            ):
                values[slot] = (
                    result
                    if executor.in_sequence
                    else runner.output(memory.handle, n, total, dtype)
                )
            if not executor.in_sequence:
                executor.wait()
        except EngineError as error:
            return self._failed(error, executor)
        return ""

    def run_together(self, feeds: Sequence[Feed], executor: Executor) -> list[Feed] | None:
        """One run for one token of each sequence, whose `feeds` have a KeptCache of one row.

        Gives each one's outputs, or None if they must run one by one.
        """
        caches: list[KeptCache] = [feed[next(iter(self._pasts))] for feed in feeds]
        if self.engine is None or not (rows := self._inputs_by_row(feeds, caches, executor)):
            return None
        runner = cast("CacheRunner", self.runner(executor))
        joined = runner.joined([self._as_a_row(each) for each in caches], self.largest_batch)
        group, memories = next(self._group_numbers), []
        for kept, handle in zip(caches, joined.rows, strict=True):
            has_stayed = handle is kept.memory.handle
            memories.append(kept.memory if has_stayed else _Memory(handle, 0, joined.are_separable))
            memories[-1].filled, memories[-1].group = kept.length + 1, group
        inputs = [_stacked(each) for each in zip(*(rows[n] for n in joined.order), strict=True)]
        values: list[Value] = [None] * len(self.slots)
        for slot, value in zip(self._inputs, inputs, strict=True):
            values[slot] = value
        profile = self._profiles.first_that_holds(inputs, executor.to_host)
        outputs = [name for name in self.segment.outputs if name not in self._entry.caches]
        try:
            runner.use(joined.memory, ())
            if isinstance(profile, Miss) or self._launch(inputs, profile, values, executor):
                return None
            results = {name: executor.to_host(values[self.slots[name]]) for name in outputs}
        finally:
            # New rows go back to the pool if the run fails, so no copy into them may be under way.
            executor.wait()
        return [
            {name: result[row : row + 1].copy() for name, result in results.items()}
            | dict.fromkeys(self._entry.caches, KeptCache(self, memory, 1, memory.filled))
            for row, memory in zip(np.argsort(joined.order), memories, strict=True)
        ]

    def _inputs_by_row(
        self, feeds: Sequence[Feed], caches: Sequence[KeptCache], executor: Executor
    ) -> list[list[Array]]:
        """The engine's inputs for each sequence by itself. Empty if it cannot take one of them."""
        rows = []
        for feed, kept in zip(feeds, caches, strict=True):
            values: list[Value] = [None] * len(self.slots)
            for name in self._others:
                values[self.slots[name]] = executor.to_host(feed[name])
            lengths = self._lengths(values, kept)
            try:
                if isinstance(lengths, Miss) or self._add_host_results(values, lengths, executor):
                    return []
            except RequestError:
                return []
            rows.append([values[slot] for slot in self._inputs])
        return rows

    def _as_a_row(self, kept: KeptCache) -> CacheRow:
        is_clean, row = self._is_clean(kept, new=1), kept.rows[0] if kept.rows else 0
        return CacheRow(kept.memory.handle, row, kept.length, is_clean, is_clean and not kept.rows)

    def _is_clean(self, kept: KeptCache, new: int) -> bool:
        """Whether no rewound token is left in the memory once the new ones are written.

        With a fixed capacity, new tokens overwrite them. A cache that grows must lose them first.
        """
        return kept.memory.filled <= kept.length + (new if self._entry.room else 0)

    def _fall_back(self, values: list[Value], executor: Executor) -> None:
        self._read_kept(values, executor)
        super()._fall_back(values, executor)

    def _read_kept(self, values: list[Value], executor: Executor) -> None:
        for name, slot in self._pasts.items():
            if type(values[slot]) is KeptCache:
                values[slot] = values[slot].read(name, executor)

    def _lengths(self, values: list[Value], kept: KeptCache | None) -> dict[str, int] | Miss:
        """What each dimension counts in this request, if its inputs agree on that."""
        lengths = {"batch": kept.batch, "past": kept.length} if kept else {}
        decoder, slots = self._decoder, self.slots
        shapes = {
            n: values[slots[n]].shape for n in (self._others if kept else self.segment.inputs)
        }
        lengths["new"] = values[slots[decoder.tokens]].shape[1]
        lengths.setdefault("past", shapes.get(next(iter(self._pasts)), (0, 0, 0))[2])
        total = lengths["total"] = lengths["past"] + lengths["new"]
        for name, shape in shapes.items():
            wanted = tuple(
                each if isinstance(each, int) else lengths.setdefault(each, size)
                for each, size in zip(decoder.axes[name], shape, strict=False)
            )
            if shape != wanted:
                detail = f"'{name}' has shape {list(shape)}, where the step needs {list(wanted)}"
                return Miss([(name, "shape", shape)], detail)
        tokens = [(decoder.tokens, "shape", values[slots[decoder.tokens]].shape)]
        if total > decoder.context:
            detail = f"it has {total} tokens, for a context of {decoder.context}"
            return Miss(tokens, detail, total)
        lengths.setdefault("batch", tokens[0][2][0])
        if not (lengths["new"] and 0 < lengths["batch"] <= self.largest_batch):
            return Miss(
                tokens, f"it takes a batch of 1 to {self.largest_batch}, with a token or more"
            )
        return lengths

    def _run_host_model(
        self, values: list[Value], lengths: Mapping[str, int], executor: Executor
    ) -> int | Miss:
        """Puts the engine's inputs into `values`, by the host's model, and finds their profile."""
        if miss := self._add_host_results(values, lengths, executor):
            return miss
        for slot in self._held:
            values[slot] = executor.to_host(values[slot])
        inputs = [values[slot] for slot in (*self._inputs, *self._held)]
        return self._profiles.first_that_holds(inputs, executor.to_host)

    def _add_host_results(
        self, values: list[Value], lengths: Mapping[str, int], executor: Executor
    ) -> Miss | None:
        slots, conditions = self.slots, self._entry.conditions
        wanted = executor.logits_to_keep if self._may_drop_logits else 0
        lengths = {**lengths, KEPT: min(wanted or lengths["new"], lengths["new"])}
        feed = {name: executor.to_host(values[slots[name]]) for name in self._host_inputs}
        feed |= {name: np.array([lengths[each]]) for name, each in self._host_lengths}
        try:
            results = self._host.run(self._host_outputs, feed)
        except Exception as error:
            raise RequestError(f"its model for the host fails: {complaint(error)}") from error
        for name, result in zip(self._host_outputs, results, strict=True):
            if name not in conditions:
                values[slots[name]] = result
            elif not result.all():
                return Miss([], conditions[name])
        return None

    def _memory_for(
        self,
        runner: CacheRunner,
        values: list[Value],
        kept: KeptCache | None,
        lengths: Mapping[str, int],
        executor: Executor,
    ) -> _Memory:
        """Memory that holds the past, and that this step may write to."""
        past, is_clean = lengths["past"], kept and self._is_clean(kept, lengths["new"])
        if kept and is_clean and kept.rows is None and kept.memory.is_separable:
            return kept.memory
        try:
            if kept is None:
                pasts = [values[slot] for slot in self._pasts.values()]
                return _Memory(runner.new_memory(pasts), past)
            rows = kept.rows or range(kept.batch)
            # A fork that shares the memory copies it too before it writes, so it is still as clean.
            return _Memory(
                runner.copied(kept.memory.handle, rows, None if is_clean else past), past
            )
        except EngineError as error:
            if not (executor.in_sequence and is_short_of_memory(str(error))):
                raise
            size = self._entry.sequence_bytes * lengths["batch"]
            detail = (
                "The GPU is too full for another sequence"
                f"{f', which takes {size / 1e6:.3g} MB' if size else ''}. The others are as they "
                "were. Close one and try again, or compile with a shorter context"
            )
            raise causes.NoMemory(self.segment.name, causes.RUN_FAILED, detail) from error


def _stacked(rows: Sequence[Array]) -> Array:
    """Only a mask over a cache that grows differs in length. It hides the zeros before a row."""
    longest = max(each.shape[-1] for each in rows)
    if all(each.shape[-1] == longest for each in rows):
        return np.concatenate(rows)
    masks = np.full((len(rows), *rows[0].shape[1:-1], longest), -np.inf, rows[0].dtype)
    for mask, row in zip(masks, rows, strict=True):
        mask[..., longest - row.shape[-1] :] = row[0]
    return masks


def _fits_fp16(array: Array) -> bool:
    return bool(array.min(initial=0) >= -FP16_MAX and array.max(initial=0) <= FP16_MAX)
