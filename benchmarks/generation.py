"""Greedy generation, timed with the cache in the engine and passed from step to step."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import trtsub
from benchmarks.measure import by_turns, seconds, show
from tests.decoders.models import decoder

SIZES, TOKENS, CONTEXT = {"layers": 8, "heads": 16, "shared": 4, "depth": 64}, 64, 2048


def generate(step, prompt, count):
    """`step` takes the ids of the new tokens, and gives their logits."""
    tokens, new = [], prompt
    for _ in range(count):
        new = [int(step(np.array([new]))[0, -1].argmax())]
        tokens += new
    return tokens


def in_a_sequence(session, prompt, count, carry=None):
    logits, first = session.get_outputs()[0].name, _empty_cache(session) if carry else {}
    with session.sequence(carry) as steps:

        def step(ids):
            feed = {"input_ids": ids} | {name: first.pop(name) for name in list(first)}
            return steps.run([logits], feed)[0]

        return generate(step, prompt, count)


def in_a_plain_loop(session, prompt, count):
    cache = _empty_cache(session)

    def step(ids):
        logits, *presents = session.run(None, cache | {"input_ids": ids})
        cache.update(zip(cache, presents, strict=True))
        return logits

    return generate(step, prompt, count)


def _empty_cache(session):
    return {
        each.name: np.zeros((1, each.shape[1], 0, each.shape[3]), np.float32)
        for each in session.get_inputs()[1:]
    }


def generation():
    """For the GPU report: a decoder with random weights, which needs no download."""
    proto, count, rows = decoder(**SIZES, positions=2 * CONTEXT), TOKENS, []
    growing = {
        "decode": {"dims": {"batch": 1, "new": 1, "past": (1, CONTEXT)}},
        "prompt": {"dims": {"batch": 1, "new": (1, CONTEXT), "past": 0}},
    }
    with tempfile.TemporaryDirectory() as folder:
        forms = {}
        for name, options in {
            "in place": {"context": CONTEXT},
            "growing": {"profiles": growing},
        }.items():
            trtsub.compile(proto, Path(folder, name), precision="fp16", tolerance=np.inf, **options)
            forms[name] = trtsub.load(Path(folder, name), fallback="error", cuda_graphs=True)
        with forms["in place"] as kept, forms["growing"] as grown:
            for length in CONTEXT // 32, CONTEXT - count:
                prompt = [n % 50 for n in range(length)]
                loops = {
                    "in place": partial(in_a_sequence, kept, prompt, count),
                    "growing": partial(
                        in_a_sequence, grown, prompt, count, {"present.*": "past.*"}
                    ),
                }
                taken = by_turns({name: partial(seconds, each) for name, each in loops.items()}, 5)
                times = (f"{each * 1e3:.1f}" for each in taken.values())
                rows.append((length, *times, f"{taken['growing'] / taken['in place']:.2f}"))
    title = f"A prompt and {count} tokens in fp16, in ms"
    show(title, ("Prompt", "Cache in place", "Growing cache", "Speedup"), rows)
    return False
