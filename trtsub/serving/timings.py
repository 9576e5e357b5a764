"""Tells whether a session's engines are clearly slower than the caller's own session."""

import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

# Engines lose if they take this many times as long, and the two amounts below are both exceeded.
_MOST_RATIO = 1.05
_FELT_IN_A_REQUEST, _FELT_IN_ALL = 1e-4, 0.1
# A service that has just started is taken to serve at least this many requests.
_FEWEST_REQUESTS = 100
# A round times this many requests in a row. The latest few rounds count.
_ROUND, _REMEMBERED = 3, 12
# A side that looks slow runs this often, since a first run or another process may have held it up.
_RUNS = 3
# Engines that win a request that took this long need no more of the round.
_LONG_SECONDS = 0.5


class Times(NamedTuple):
    """In seconds, for one request."""

    engines: float
    onnx_runtime: float

    def is_a_clear_loss(self, requests: int) -> bool:
        loss = self.engines - self.onnx_runtime
        is_felt = (
            loss > _FELT_IN_A_REQUEST and loss * max(requests, _FEWEST_REQUESTS) > _FELT_IN_ALL
        )
        return is_felt and self.engines > _MOST_RATIO * self.onnx_runtime


class Timings:
    """A round runs in the requests' own thread, so that neither side competes with a request."""

    def __init__(self) -> None:
        self.left_in_the_round = _ROUND
        self._times: deque[Times] = deque(maxlen=_REMEMBERED)

    @property
    def mean(self) -> Times:
        times = list(self._times)
        return Times(*(sum(each) / len(times) for each in zip(*times, strict=True)))

    def measure(self, on_engines: Callable[[], object], on_caller: Callable[[], object]) -> None:
        found = Times(seconds(on_engines), seconds(on_caller))
        if found.engines > _MOST_RATIO * found.onnx_runtime:
            # One side's runs come together: its threads spin for a while after each.
            again = [min(seconds(e) for _ in range(_RUNS - 1)) for e in (on_engines, on_caller)]
            found = Times(*map(min, found, again))
        self._times.append(found)
        is_enough = found.engines < found.onnx_runtime and sum(found) > _LONG_SECONDS
        self.left_in_the_round = 0 if is_enough else max(0, self.left_in_the_round - 1)

    def start_a_round(self) -> None:
        self.left_in_the_round = self.left_in_the_round or _ROUND


def is_slower(times: Times, requests: int, was_slower: bool) -> bool:
    """Engines that have lost come back only when they win, so that near ties do not flip."""
    return times.engines > times.onnx_runtime if was_slower else times.is_a_clear_loss(requests)


def seconds(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started
