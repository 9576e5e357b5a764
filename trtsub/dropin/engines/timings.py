"""Tells whether a session's engines are clearly slower than the caller's own session."""

from collections import deque
from typing import NamedTuple

# Engines lose if they take this many times as long, and have lost this many seconds in all.
_MOST_RATIO, _MOST_LOST_SECONDS = 1.05, 0.1
# A service that has just started is taken to serve at least this many requests.
_FEWEST_REQUESTS = 100
# A round times this many requests, and the latest few rounds count.
_ROUND, _REMEMBERED = 4, 12
# Engines that take less than this share of the time need no closer look.
_CLEAR_WIN = 0.7
# Near a tie, half of all replays suggest that the verdict is wrong. So each round of timing waits
# for twice as many such replays as the round before, up to this many.
_MOST_DOUBTS = 32


class Times(NamedTuple):
    """In seconds, for one request."""

    engines: float
    onnx_runtime: float

    def is_a_clear_loss(self, requests: int) -> bool:
        lost = (self.engines - self.onnx_runtime) * max(requests, _FEWEST_REQUESTS)
        return lost > _MOST_LOST_SECONDS and self.engines > _MOST_RATIO * self.onnx_runtime


class Timings:
    """In a round, each request that one side has answered runs on the other side too.

    That is in the request's own thread, so that neither side competes with a request. Only a
    very short request is repeated, since a decoder's every step has a new shape, which costs time.
    """

    def __init__(self) -> None:
        self.left_in_the_round, self._is_resting = _ROUND, False
        self._times: deque[Times] = deque(maxlen=_REMEMBERED)
        self._doubts, self._doubts_for_a_round = 0, 1

    @property
    def mean(self) -> Times:
        """It leaves out the engines' worst loss, which may be a first run or an interruption."""
        times = sorted(self._times, key=lambda each: each.engines - each.onnx_runtime)
        times = times[:-1] or times
        return Times(*(sum(each) / len(times) for each in zip(*times, strict=True)))

    def takes_this_request(self) -> bool:
        """Not the one after a timed request: the other side's threads spin for a while."""
        is_taken = self.left_in_the_round > 0 and not self._is_resting
        self._is_resting = is_taken
        return is_taken

    def add(self, times: Times) -> None:
        self._times.append(times)
        is_clear = all(map(_is_a_clear_win, self._times)) and len(self._times) > 1
        self.left_in_the_round = 0 if is_clear else max(0, self.left_in_the_round - 1)

    def hint(self, times: Times, are_serving: bool) -> None:
        """A replay competes with the requests, so its times only say when to look closer."""
        may_lose, may_win = not _is_a_clear_win(times), times.engines < times.onnx_runtime
        if self.left_in_the_round or not (may_lose if are_serving else may_win):
            return
        self._doubts += 1
        if self._doubts >= self._doubts_for_a_round:
            self.left_in_the_round, self._doubts = _ROUND, 0
            self._doubts_for_a_round = min(2 * self._doubts_for_a_round, _MOST_DOUBTS)

    def start_again(self) -> None:
        self._times.clear()
        self._doubts, self._doubts_for_a_round = 0, 1
        self.left_in_the_round = _ROUND


def is_slower(times: Times, requests: int, was_slower: bool) -> bool:
    """Engines that have lost come back only when they win, so that near ties do not flip."""
    return times.engines > times.onnx_runtime if was_slower else times.is_a_clear_loss(requests)


def _is_a_clear_win(times: Times) -> bool:
    return times.engines < _CLEAR_WIN * times.onnx_runtime
