"""Keeps what the accuracy guard's search has seen, so that the report can give its price."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from trtsub.backends.protocol import Kernels
from trtsub.bundle.manifest import Price, TradeOff

_MOST_TRADE_OFFS = 5


@dataclass
class SearchLog:
    """One for a whole compile, since the guard may search in several rounds."""

    # The first has nothing raised.
    trials: list[TradeOff] = field(default_factory=list)
    # Those of each engine, before anything was raised.
    kernels: Sequence[Kernels | None] = ()

    def price(self, chosen: TradeOff, kernels: Sequence[Kernels | None]) -> Price | None:
        """None if the guard has not searched."""
        if not self.trials:
            return None
        before, after = _counts(self.kernels), _counts(kernels)
        return Price(
            trade_offs=[*self._cheaper_than(chosen), chosen],
            extra_kernels=after[0] - before[0] if before and after else None,
            lost_attention=before[1] - after[1] if before and after else None,
        )

    def _cheaper_than(self, chosen: TradeOff) -> list[TradeOff]:
        """Nothing raised, and a few trials that each have less error than all cheaper ones."""
        front = self.trials[:1]
        for each in sorted(self.trials[1:], key=lambda each: each.extra_time):
            is_better = chosen.error < each.error < 0.9 * front[-1].error
            front += [each] if is_better and each.extra_time < chosen.extra_time else []
        return front[:: math.ceil(len(front) / (_MOST_TRADE_OFFS - 1))]


def _counts(engines: Iterable[Kernels | None]) -> tuple[int, int] | None:
    """All the kernels, and those of fused attention. None if the backend does not tell them."""
    launches = [kernel for each in engines if each for kernel in each.launches]
    return (len(launches), sum(each.kind == "attention" for each in launches)) if launches else None
