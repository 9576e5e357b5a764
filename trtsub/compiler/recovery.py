"""Finds what made an engine fail, and turns that into a refusal or a split."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Sequence

from trtsub.backends.protocol import Outcome
from trtsub.graph.index import Node, walk
from trtsub.partition.segments import Segment
from trtsub.partition.units import Unit
from trtsub.tellers.learned import LearnedTeller, signature

# Parses or builds a segment, whichever failed.
Attempt = Callable[[Segment], Outcome]
_log = logging.getLogger("trtsub")


class Recovery:
    def __init__(self, backend: str, learned: LearnedTeller) -> None:
        self.splits: dict[str, set[str]] = defaultdict(set)
        # Why an engine starts at a node, by the node's name.
        self.split_causes: dict[str, str] = {}
        self._backend, self._learned = backend, learned

    def recover(self, segment: Segment, failure: Outcome, attempt: Attempt) -> None:
        """Learns enough that the next partition does not make this segment again."""
        named = self._units_named(segment, failure)
        if sum(self._fails_alone(segment, unit, attempt) for unit in named):
            return
        units = segment.units
        _log.info("Looking for the cause among %d nodes: %s", len(units), failure.failure[:120])
        culprit = _longest_prefix(segment, _mentioned(units, failure.failure), attempt)
        unit = units[culprit]
        if self._fails_alone(segment, unit, attempt):
            kind = signature(unit.node, segment.graph)
            for other in units[culprit + 1 :]:
                if other.node.op == unit.node.op and signature(other.node, segment.graph) == kind:
                    self._fails_alone(segment, other, attempt)
        else:
            cause = attempt(segment.part(units[: culprit + 1])).failure or failure.failure
            self._split(unit, units[:culprit], cause)

    def _units_named(self, segment: Segment, failure: Outcome) -> list[Unit]:
        """The units that hold a node that the parser refused, or have one among their followers."""
        if not failure.refused:
            return []
        holds: set[Unit] = set()
        for unit in segment.members:
            is_named = any(node.name in failure.refused for node in walk(unit.mark.lowered))
            if is_named or not holds.isdisjoint(unit.followers):
                holds.add(unit)
        return [unit for unit in segment.units if unit in holds]

    def _fails_alone(self, segment: Segment, unit: Unit, attempt: Attempt) -> bool:
        alone = segment.part([unit])
        outcome = attempt(alone)
        if not outcome.failure:
            return False
        stage = "builder fails on" if outcome.parsed else "parser refuses"
        lowered = [node for member in alone.members for node in member.mark.lowered]
        if node := _named(lowered, outcome):
            reason = f"the {self._backend} {stage} it: {outcome.refused[node.name]}"
            self._learned.learn_alike(node, segment.graph, reason)
        else:
            reason = f"the {self._backend} {stage} it: {outcome.failure}"
            self._learned.learn_group(unit.mark.lowered, reason)
        return True

    def _split(self, unit: Unit, earlier: Sequence[Unit], cause: str) -> None:
        """Parts the node from its producers. If that was not enough, from all that is before it."""
        name = unit.node.name
        producers = [each for each in earlier if not set(unit.reads).isdisjoint(each.node.writes)]
        apart = producers if producers and name not in self.splits else earlier
        self.splits[name].update(each.node.name for each in apart)
        self.split_causes[name] = cause


def _mentioned(units: Sequence[Unit], message: str) -> int | None:
    """The position of the last unit whose result the builder's message names."""
    words = set(re.split(r"[\s,;()\[\]{}]+", message))
    named = [n for n, unit in enumerate(units) if not words.isdisjoint(unit.node.writes)]
    return max(named, default=None)


def _longest_prefix(segment: Segment, hint: int | None, attempt: Attempt) -> int:
    """How many of the failing segment's units pass. Each try is a build, so `hint` goes first."""
    passes, fails = 0, len(segment.units)
    guesses = [] if hint is None else [hint + step for step in (1, 0, 4, 16)]
    while fails - passes > 1:
        count = next((n for n in guesses if passes < n < fails), (passes + fails) // 2)
        if attempt(segment.part(segment.units[:count])).failure:
            fails = count
        else:
            passes = count
    return passes


def _named(nodes: Sequence[Node], outcome: Outcome) -> Node | None:
    # A node in a body may be refused only for being there, so control flow is learned whole.
    by_name = {node.name: node for node in nodes if not node.bodies}
    return next((by_name[name] for name in outcome.refused if name in by_name), None)
