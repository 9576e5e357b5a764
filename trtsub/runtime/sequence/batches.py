"""Takes the steps of several sequences in as few runs of the engine as it can."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from time import perf_counter

import numpy as np

from trtsub.errors import EngineError, RequestError
from trtsub.runtime.dispatch import Results, to_bfloat16
from trtsub.runtime.executor import Executor
from trtsub.runtime.fallbacks import Refused
from trtsub.runtime.sequence.kv_cache import CachedEngineInstruction, KeptCache
from trtsub.runtime.sequence.stepper import Step, Stepper
from trtsub.values import Feed, Value

_log = logging.getLogger("trtsub")


@contextmanager
def blaming(position: int) -> Iterator[None]:
    """A server must know whose request is bad, so that it fails only that one."""
    try:
        yield
    except RequestError as error:
        raise RequestError(f"Sequence {position} of the batch: {error}") from error


def run_together(stepper: Stepper, steps: Sequence[Step]) -> list[Results]:
    """A step that cannot share a run, such as a prompt's, gets its own."""
    manifest, results = stepper.manifest, dict[int, Results]()
    if manifest.decoder and manifest.decoder.rows_mix and len(steps) > 1:
        raise RequestError(
            "In this model, one row of a batch changes the answers of the others, as with a "
            "quantizer whose scale they share. Step each sequence with its own run."
        )
    caches = {} if manifest.why_sequences_run_apart else _caches_of_single_tokens(stepper, steps)
    # Those that stepped together before do so again, since their caches lie side by side.
    ready = sorted(caches, key=lambda n: caches[n].memory.group)
    while ready[1:]:
        engine = caches[ready[0]].instruction
        chosen, ready = ready[: engine.largest_batch], ready[engine.largest_batch :]
        run = partial(_in_one_run, stepper, engine, [steps[n] for n in chosen])
        results |= zip(chosen, stepper.core.dispatcher.with_executor(run), strict=False)
    for n, step in enumerate(steps):
        with blaming(n):
            results[n] = results.get(n) or stepper.run(step)
    return [results[n] for n in range(len(steps))]


def _caches_of_single_tokens(stepper: Stepper, steps: Sequence[Step]) -> dict[int, KeptCache]:
    """By position, for the steps that add one token to a cache of one row in the engine."""
    decoder, found = stepper.manifest.decoder, {}
    assert decoder
    for n, (feed, _) in enumerate(steps):
        first, *others = (feed[name] for name in decoder.caches.values())
        is_kept = type(first) is KeptCache and all(each is first for each in others)
        given = (each for name, each in feed.items() if name not in decoder.carried.values())
        is_plain = feed.keys() <= decoder.axes.keys() and all(type(e) is np.ndarray for e in given)
        if is_kept and is_plain and first.batch == 1 and feed[decoder.tokens].shape[:2] == (1, 1):
            found[n] = first
    return found


def _in_one_run(
    stepper: Stepper, engine: CachedEngineInstruction, steps: Sequence[Step], executor: Executor
) -> list[Results]:
    """Empty if the run fails. Each step alone then finds its own fallback, or its own error."""
    started, wanted, decoder = perf_counter(), steps[0].wanted, stepper.manifest.decoder
    assert decoder
    executor.trail.clear()

    def returned(name: str, outputs: Feed) -> Value:
        value = outputs[name]
        if type(value) is KeptCache:
            value = value.read(decoder.caches[name], executor)
        if name in wanted.in_bfloat16:
            return to_bfloat16(name, value, is_for_the_device=False)
        # The caller may write to its outputs, so the state must not be the same arrays.
        return value.copy() if name in decoder.states else value

    try:
        with executor.lane:
            try:
                executor.lane.expect(engine.segment.outputs, {})
                answers = engine.run_together([step.feed for step in steps], executor) or []
                results = [
                    (
                        [returned(n, each) for n in wanted.names],
                        {n: each[n] for n in decoder.carried},
                    )
                    for each in answers
                ]
            finally:
                executor.wait()
    except Refused:
        raise
    except EngineError as error:
        _log.info(
            "%d sequences take a run each, since their joint run fails: %s", len(steps), error
        )
        return []
    executor.counts.update(executor.trail)
    executor.clock[engine.segment.name] += perf_counter() - started
    return results
