"""What sequences gain by stepping together, and a prompt by keeping only its last logits."""

import math
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np

import trtsub
from benchmarks.decoders import CONTEXT, one_token
from benchmarks.downloads import made_once
from benchmarks.measure import by_turns, hardware, show
from trtsub.backends.cpu import Cpu
from trtsub.bundle.reading import Bundle
from trtsub.checks.simulation import SimulatedRunner, simulated_session


def _batched_smollm2():
    from examples.generate import export

    return made_once(export, "smollm2-batched")()


def together(folder, users=4, count=24):
    """Each user has a prompt of another length, and then gets `count` tokens."""
    rows, path, bundle, dims = [], _batched_smollm2(), folder / "b", {"batch": (1, users)}
    trtsub.compile(path, bundle, backend="openvino", context=CONTEXT, dims=dims)
    for threads in 1, 2:
        with trtsub.load(bundle, fallback="error", threads=threads) as session:
            names, tokens = [session.get_outputs()[0].name], {}

            def taken(in_one_run, session=session, names=names, tokens=tokens):
                sequences = [session.sequence() for _ in range(users)]
                prompts = (np.arange(500, 520 + 30 * n)[None] for n in range(users))
                feeds = [{"input_ids": each} for each in prompts]
                answers = session.run_batch(sequences, names, feeds, logits_to_keep=1)
                start = time.perf_counter()
                for _ in range(count):
                    feeds = [{"input_ids": logits.argmax(-1)} for (logits,) in answers]
                    if in_one_run:
                        answers = session.run_batch(sequences, names, feeds)
                    else:
                        answers = [e.run(names, f) for e, f in zip(sequences, feeds, strict=True)]
                tokens[in_one_run] = [int(logits.argmax()) for (logits,) in answers]
                return time.perf_counter() - start

            times = by_turns({each: partial(taken, each) for each in (True, False)}, 3)
            speeds = f"{users * count / times[True]:.1f}", f"{times[False] / times[True]:.2f}"
            rows.append((threads, *speeds, tokens[True] == tokens[False]))
    header = "Threads", "Tokens a second", "Over one by one (target: 2.3)", "Same tokens"
    show(f"{users} sequences of SmolLM2 on OpenVINO, on {hardware()}", header, rows)


def bytes_together(folder, users=8, length=128, prompt=512):
    path, bundle, moved = _batched_smollm2(), folder / "b", {}
    for batch in 1, users:
        options = {"dims": {"batch": (1, batch)}, "tolerance": math.inf, "check": False}
        report, found = one_token(path, bundle, "fp16", **options)
        assert report["segments"][0]["engine"]["cache"]["by_lengths"]
        moved[batch] = (found.moved - found.caches * (1 - length / CONTEXT)) / batch
    with simulated_session(Bundle(bundle), Cpu()) as session, session.sequence() as steps:
        sizes, feed = [], {"input_ids": np.arange(prompt)[None]}
        with mock.patch.object(SimulatedRunner, "collect", _noting(sizes)):
            steps.run([session.get_outputs()[0].name], feed, logits_to_keep=1)
    rows = [
        (f"MB a token, with {users} sequences of {length}", f"{moved[users] / 1e6:.1f}"),
        ("Over one sequence alone (target: 0.2)", f"{moved[users] / moved[1]:.3f}"),
        (
            f"MB that the engine gives for a prompt of {prompt} (target: 0.2)",
            f"{sum(sizes) / 1e6:.3f}",
        ),
    ]
    show(
        "SmolLM2 in fp16 on TensorRT-RTX. Bytes are estimates, and no times.", ("", "Result"), rows
    )


def _noting(sizes, collect=SimulatedRunner.collect):
    def noted(runner):
        sizes.extend(each.nbytes for each in collect(runner))
        return collect(runner)

    return noted


if __name__ == "__main__":
    for each in sys.argv[1:] or ("bytes", "speed"):
        with tempfile.TemporaryDirectory() as holder:
            {"bytes": bytes_together, "speed": together}[each](Path(holder))
