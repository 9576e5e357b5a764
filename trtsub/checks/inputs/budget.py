"""Bounds the requests of a check by their estimated work and bytes, and never by the clock."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

# The work of all the requests of one check: about a second on two cores.
_MOST_FLOPS = 30e9
# For the largest tensor of a made-up request, and of one that a check cannot do without.
_MOST_BYTES, _MOST_BYTES_AT_NEED = 32 << 20, 1 << 30
# A CPU computes about this many tokens in the time that it takes to read a decoder's weights.
_TOKENS_FOR_THE_WEIGHTS = 16
Shapes = Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class Cost:
    """What a request takes at the opt shapes."""

    input_sizes: Mapping[str, int]
    flops: float
    largest_bytes: float
    # What every request takes, such as reading the weights.
    fixed_flops: float = 0
    # The cost grows as this power of the inputs' size. It is 2 for attention.
    power: float = 1

    def growth(self, shapes: Shapes) -> float:
        known = shapes.keys() & self.input_sizes.keys()
        ratio = max((math.prod(shapes[n]) / max(1, self.input_sizes[n]) for n in known), default=1)
        return float(ratio**self.power if ratio > 1 else ratio)


class Budget:
    def __init__(self, cost: Cost, times: float = 1) -> None:
        """`times` makes it that many times as large."""
        self._cost, self._spent, self._times = cost, 0.0, times

    def fits(self, shapes: Shapes, share: float = 1) -> bool:
        """Whether the requests so far and this one stay within that share of the budget."""
        is_small = self._cost.largest_bytes * self._cost.growth(shapes) <= self._times * _MOST_BYTES
        return is_small and self._spent + self._flops(shapes) <= share * self._times * _MOST_FLOPS

    def fits_at_need(self, shapes: Shapes) -> bool:
        growth = self._cost.growth(shapes)
        is_possible = self._cost.largest_bytes * growth <= _MOST_BYTES_AT_NEED
        return self.fits(shapes) or (growth <= 1 and is_possible)

    @property
    def tokens(self) -> int:
        """About how long a prompt of a decoder may be, to take a whole budget by itself."""
        return int(
            self._times * _MOST_FLOPS * _TOKENS_FOR_THE_WEIGHTS / max(1, self._cost.fixed_flops)
        )

    def spend(self, shapes: Shapes) -> None:
        self._spent += self._flops(shapes)

    def _flops(self, shapes: Shapes) -> float:
        return self._cost.fixed_flops + self._cost.flops * self._cost.growth(shapes)
