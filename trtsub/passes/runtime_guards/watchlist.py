"""What is known of each tensor on the way forward through an engine, and which ones are watched."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from trtsub.analysis.growth import Growth, WeightFacts
from trtsub.ir.index import Graph
from trtsub.passes.runtime_guards.nan_losses import Losses
from trtsub.values import HUGE, NonFinite

# A tensor that may be larger than this is taken for a product of two of the request's numbers.
ABOVE_HUGE = HUGE * 2**10


@dataclass(frozen=True)
class Mask:
    """What makes an attention's scores -inf."""

    tensor: str
    # For a condition: its value where a score stays. None for numbers that are added to the scores.
    keeps_on: bool | None


@dataclass(frozen=True)
class NanWatch:
    # What each of these tensors must not hold.
    tensors: dict[str, NonFinite] = field(default_factory=dict)
    # By the result of an attention: its mask, which must not hide all of a row.
    masks: dict[str, Mask] = field(default_factory=dict)
    # For those that must not be huge: from which magnitude on a number is.
    limits: dict[str, float] = field(default_factory=dict)
    # For some inputs of integers: the least and the greatest that they may be.
    ranges: dict[str, tuple[int, int]] = field(default_factory=dict)


class Watchlist:
    def __init__(
        self,
        losses: Losses,
        inputs: Collection[str],
        peaks: Mapping[str, float],
        weights: WeightFacts,
    ) -> None:
        """`inputs` depend on the values of the request. No tensor in `peaks` is larger."""
        self.losses, self.watch = losses, NanWatch()
        # The tensors that depend on the values of the request.
        self.of_the_request = set(inputs)
        # Those that may hold what must not get past the next Where.
        self.before_a_where = set[str]()
        # Those that may hold an infinity, which is harmless so far.
        self.infinite = set[str]()
        # The results of the nodes that may overflow.
        self.overflowed = set[str]()
        self.growth = Growth(self.of_the_request, peaks, weights)

    def suspect(self, name: str, kinds: NonFinite, graph: Graph, limit: float = HUGE**2) -> None:
        """Watches the tensor for those kinds of value that would end in a wrong answer.

        A number counts as huge from `limit` on, or from HUGE on if the tensor is no product.
        """
        if NonFinite.INFINITY in kinds:
            kinds |= NonFinite.PLUS_INFINITY
        if found := kinds & self.losses.before_any_where[name]:
            self.watch.tensors[name] = found | self.watch.tensors.get(name, found)
        if NonFinite.HUGE in found:
            if self.growth.peak(name, graph) <= ABOVE_HUGE:
                limit = min(limit, HUGE)
            self.watch.limits[name] = min(limit, self.watch.limits.get(name, limit))
            self.growth.limit(name, limit, graph)
        if kinds & self.losses.anywhere[name] & ~found:
            self.before_a_where.add(name)
        if NonFinite.INFINITY in kinds & ~found:
            self.infinite.add(name)
        elif NonFinite.INFINITY in found:
            self.infinite.discard(name)

    def take_over(self, name: str, sources: Collection[str], graph: Graph) -> None:
        """For a tensor that is one of those, on the other side of a body's edge."""
        self.growth.assume(name, max(self.growth.peak(each, graph) for each in sources), graph)
        if not self.infinite.isdisjoint(sources):
            self.infinite.add(name)
