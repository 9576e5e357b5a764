"""Finds few nodes to raise, so that the error comes within the tolerance."""

import bisect
from collections.abc import Callable, Mapping

# Tries to lower a raised node again. Each is a full check.
_MOST_SECOND_THOUGHTS = 8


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
