"""Finds few nodes to raise, so that the error comes within the tolerance."""

import bisect
import math
from collections.abc import Callable, Mapping, Sequence

# Tries to lower a raised node again. Each is a full check.
_MOST_SECOND_THOUGHTS = 8
# Each takes two simulated runs.
_MOST_SPLITS = 16


def fewest_to_raise(
    caused: Mapping[str, float], passes: Callable[[frozenset[str]], bool]
) -> frozenset[str]:
    """`caused` is the error that each node causes alone. Raising none fails, and all passes."""
    ranked = sorted(caused, key=lambda name: -caused[name])
    count = 1 + bisect.bisect(
        range(1, len(ranked)), False, key=lambda n: passes(frozenset(ranked[:n]))
    )
    raised = frozenset(ranked[:count])
    # The last node tipped the balance. It may have made some before it unnecessary.
    for name in ranked[: count - 1][::-1][:_MOST_SECOND_THOUGHTS]:
        if passes(raised - {name}):
            raised -= {name}
    return raised


def shares_of_the_error(
    layers: Sequence[str], caused_by: Callable[[Sequence[str]], float]
) -> dict[str, float]:
    """The squared error that each layer causes. Those of a group that was not split share its own.

    A run for each layer would take minutes on a large model. So the group with the largest error
    is halved, again and again, which finds the few layers that cause most of it.
    """
    groups = [(math.inf, layers)]
    for _ in range(_MOST_SPLITS):
        splittable = [each for each in groups if len(each[1]) > 1]
        if not splittable:
            break
        worst = max(splittable, key=lambda each: each[0])
        groups.remove(worst)
        middle = len(worst[1]) // 2
        groups += [(caused_by(half), half) for half in (worst[1][:middle], worst[1][middle:])]
    return {name: error / len(group) for error, group in groups for name in group}
