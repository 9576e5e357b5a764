"""Timing by turns, so that a machine's drift hits every contender alike."""

import platform
import statistics
import time
from pathlib import Path

from trtsub.report.layout import table


def seconds(action):
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def by_turns(timers, rounds):
    """The median of each timer, which returns its own seconds."""
    taken = {name: [] for name in timers}
    for _ in range(rounds):
        for name, timer in timers.items():
            taken[name].append(timer())
    return {name: statistics.median(times) for name, times in taken.items()}


def show(title, header, rows):
    print(f"\n{title}", *table([header, *rows]), sep="\n", flush=True)


def hardware():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    return f"{len(names)} cores of {names[0]}" if names else platform.processor()
