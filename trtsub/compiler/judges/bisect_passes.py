"""An engine passes as the model has it, but not tuned and lowered. Finds the least to give up."""

import itertools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from trtsub.compiler.build.builder import Failure
from trtsub.compiler.candidate import Candidate
from trtsub.ir.opsets import OpsetError
from trtsub.options.precision import NumberFormat
from trtsub.partition.segments import Segment
from trtsub.passes.tuning.editor import TuningError
from trtsub.precision.overrides import Overrides

# A rewrite's name or a number format, and a node.
_Suspect = TypeVar("_Suspect", tuple[str, str], tuple[NumberFormat, str])
_NOT_CLEARED = "it fails in some of these nodes, and the search for those has used up its budget"
_log = logging.getLogger("trtsub")


def retreat(
    segment: Segment,
    candidate: Candidate,
    attempt: Callable[[Overrides], Failure | None],
    most_attempts: float,
) -> Overrides:
    """The rewrites or precisions to do without. `attempt` tries the engine with more overrides."""
    anchor = segment.units[0].node.name
    rewrites = [
        (each.__name__, anchor) for each in candidate.passes.rewrites(segment, candidate.decisions)
    ]
    lowered = _lowered_nodes(segment, candidate)
    untuned, wide = _undoing(dict.fromkeys(rewrites, "")), _widening(dict.fromkeys(lowered, ""))
    if rewrites and not attempt(untuned):
        return _least(rewrites, _undoing, attempt, most_attempts)
    if not (failure := attempt(wide)):
        _log.info("Looking for the nodes that fail in the lower precision")
        return _least(lowered, _widening, attempt, most_attempts)
    if rewrites and not attempt(wide | untuned):
        return _least(rewrites, _undoing, lambda more: attempt(wide | more), most_attempts)
    return Overrides(plain_engines={anchor: failure.message})


def _lowered_nodes(segment: Segment, candidate: Candidate) -> list[tuple[NumberFormat, str]]:
    try:
        graph = candidate.graph(segment)
    except (OpsetError, TuningError):
        return []
    return candidate.lowering.lowered_nodes(graph, segment, candidate.decisions)


def _undoing(causes: Mapping[tuple[str, str], str]) -> Overrides:
    return Overrides(undone=causes)


def _widening(causes: Mapping[tuple[NumberFormat, str], str]) -> Overrides:
    return Overrides(too_narrow=causes)


def _least(
    suspects: Sequence[_Suspect],
    giving_up: Callable[[Mapping[_Suspect, str]], Overrides],
    attempt: Callable[[Overrides], Failure | None],
    most_attempts: float,
) -> Overrides:
    """The fewest suspects to give up, for an engine that passes if all of them are given up.

    Those that it has not cleared within `most_attempts` are given up too.
    """
    causes, attempts = dict.fromkeys(suspects, _NOT_CLEARED), itertools.count()

    def take_back(group: Sequence[_Suspect]) -> None:
        if next(attempts) >= most_attempts:
            return
        members = set(group)
        rest = {name: why for name, why in causes.items() if name not in members}
        failure = attempt(giving_up(rest))
        if not failure:
            for name in group:
                del causes[name]
        elif len(group) == 1:
            causes[group[0]] = failure.message
        elif (
            0
            < len(named := [each for each in group if each[1] in failure.refused_nodes])
            < len(group)
        ):
            take_back([each for each in group if each not in named])
            take_back(named)
        else:
            take_back(group[: len(group) // 2])
            take_back(group[len(group) // 2 :])

    take_back(suspects)
    return giving_up(causes)
