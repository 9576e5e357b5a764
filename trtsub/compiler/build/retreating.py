"""An engine passes as the model has it, but not tuned and lowered. Finds the least to give up."""

import logging
from collections.abc import Callable, Mapping, Sequence

from trtsub.backends.protocol import Outcome
from trtsub.partition.segments import Segment
from trtsub.precision.concessions import Concessions
from trtsub.precision.lowering import Lowering

# A rewrite or a precision, and a node.
_Suspect = tuple[str, str]
_log = logging.getLogger("trtsub")


def retreat(
    segment: Segment,
    concessions: Concessions,
    lowering: Lowering,
    attempt: Callable[[Concessions], Outcome],
) -> Concessions:
    """`attempt` tries the engine with some more concessions."""
    anchor = segment.units[0].node.name
    rewrites = [(each.__name__, anchor) for each in lowering.rewrites(segment, concessions)]
    lowered = lowering.lowered_nodes(segment, concessions)
    untuned, wide = _undoing(dict.fromkeys(rewrites, "")), _widening(dict.fromkeys(lowered, ""))
    if rewrites and not attempt(untuned).failure:
        return _least(rewrites, _undoing, attempt)
    if not (failure := attempt(wide).failure):
        _log.info("Looking for the nodes that fail in the lower precision")
        return _least(lowered, _widening, attempt)
    if rewrites and not attempt(wide | untuned).failure:
        return _least(rewrites, _undoing, lambda more: attempt(wide | more))
    return Concessions(as_they_are={anchor: failure})


def _undoing(causes: Mapping[_Suspect, str]) -> Concessions:
    return Concessions(undone=causes)


def _widening(causes: Mapping[_Suspect, str]) -> Concessions:
    return Concessions(too_narrow=causes)


def _least(
    suspects: Sequence[_Suspect],
    giving_up: Callable[[Mapping[_Suspect, str]], Concessions],
    attempt: Callable[[Concessions], Outcome],
) -> Concessions:
    """The engine fails as it is, and passes if all the suspects are given up."""
    causes = dict.fromkeys(suspects, "")

    def take_back(group: Sequence[_Suspect]) -> None:
        members = set(group)
        rest = {name: why for name, why in causes.items() if name not in members}
        outcome = attempt(giving_up(rest))
        if not outcome.failure:
            for name in group:
                del causes[name]
        elif len(group) == 1:
            causes[group[0]] = outcome.failure
        elif 0 < len(named := [each for each in group if each[1] in outcome.refused]) < len(group):
            take_back([each for each in group if each not in named])
            take_back(named)
        else:
            take_back(group[: len(group) // 2])
            take_back(group[len(group) // 2 :])

    take_back(suspects)
    return giving_up(causes)
