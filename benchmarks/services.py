"""Prints the first table of services in docs/figures.md."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil

import trtsub
from benchmarks import real_inputs as real
from benchmarks.compile_time import cold
from benchmarks.kills import wrong_after_kills
from benchmarks.measure import by_turns, hardware, seconds, show
from benchmarks.speed import on_openvino
from benchmarks.zoo import MODELS


def ask(session, feeds, threads):
    with ThreadPoolExecutor(threads) as pool:
        for _ in pool.map(lambda feed: bool(session.run(None, feed)), feeds):
            pass


def scaling(bundle):
    model, feeds = MODELS["minilm"], [real.tokens(real.SENTENCES[0], 20)] * 200
    with on_openvino(model.path(), bundle, {"threads": 1}, shapes=model.shapes) as session:
        session.warmup(feeds[0])
        timers = {n: partial(seconds, partial(ask, session, feeds, n)) for n in (1, 2)}
        one, two = by_turns(timers, rounds=5).values()
    return f"{one / two:.2f} ({one / len(feeds) * 1e3:.1f} ms a request)"


def memory_under_load(bundle):
    """Resident memory, with 16 threads and one request in ten out of range."""
    model = MODELS["ocr-cls"]
    line = real.text_lines(192)[0]
    feeds = [{"x": line[..., : 96 if n % 10 == 9 else 192].repeat(1 + n % 2, 0)} for n in range(10)]
    trtsub.compile(model.path(), bundle, backend="openvino", shapes=model.shapes)
    with trtsub.load(bundle, fallback="silent") as session:
        sizes = []
        for repeats in 100, 900, 1000, 1000:
            ask(session, feeds * repeats, 16)
            sizes.append(psutil.Process().memory_info().rss)
    return ", ".join(f"{size / 1e6:.0f}" for size in sizes)


def warm_compile(folder):
    model = MODELS["piper"]
    options = model.options() | {"cache_dir": folder / "cache"}
    compile_it = partial(trtsub.compile, model.path(), folder / "piper", **options)
    first, second = cold(compile_it), cold(compile_it)
    return f"{second / first:.2f} ({second:.1f} s of {first:.1f} s)"


def measures(folder):
    yield "Throughput of two threads over one", ">= 1.6", scaling(folder / "bundle")
    yield (
        "MB after 1, 10, 20 and 30 thousand requests",
        "flat",
        memory_under_load(folder / "bundle"),
    )
    yield "Warm compile of Piper over cold", "<= 0.25", warm_compile(folder)
    (folder / "kills").mkdir()
    yield "Wrong loads after 50 kills", "0", wrong_after_kills(folder / "kills", 50)


def main():
    with tempfile.TemporaryDirectory() as folder:
        show(hardware(), ("Measure", "Target", "Result"), list(measures(Path(folder))))


if __name__ == "__main__":
    main()
